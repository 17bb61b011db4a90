"""First pseudo-labels for classes that have neither labels nor names, from Ward's hierarchical clustering."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
lazy from scipy.cluster.hierarchy import fcluster, linkage
lazy from scipy.optimize import linear_sum_assignment
lazy from sklearn.metrics import adjusted_rand_score

MIN_COMPONENT_COUNT = 100
# Ward's method takes quadratic time and memory, so it runs on a sample. Both grow beyond 100 known classes.
LABEL_SAMPLE_SIZE, POOL_SAMPLE_SIZE = 1000, 3000
# The class counts that are tried: a geometric sequence from the number of known classes to this multiple of it.
CANDIDATE_COUNT, MAX_CLASS_COUNT_RATIO = 40, 10
# A class count whose adjusted Rand index is this much below the best one's has 1/e of its weight.
RAND_INDEX_TOLERANCE = 0.02


def cluster_pool(features: Tensor, labels: Tensor, known_count: int, class_count: int | None) -> tuple[Tensor, int]:
    """A class for each pool image, and the class count, which is estimated if it is `None`.

    `features` holds the labeled images, followed by the pool. Each known class takes the cluster with most of its
    labels, and the other clusters become the novel classes.
    """
    label_count, size_factor = len(labels), max(1, known_count // 100)
    label_rows = _sample_rows(label_count, size_factor * LABEL_SAMPLE_SIZE)
    rows = np.r_[label_rows, label_count + _sample_rows(len(features) - label_count, size_factor * POOL_SAMPLE_SIZE)]
    points = _project_features(features, max(MIN_COMPONENT_COUNT, class_count or known_count)).cpu()
    tree, labels = linkage(points[rows].numpy(), "ward"), labels.cpu()
    class_count = class_count or estimate_class_count(tree, labels[label_rows].numpy(), known_count)

    membership = F.one_hot(torch.from_numpy(fcluster(tree, class_count, "maxclust")).long() - 1, class_count)
    clusters = (points @ F.normalize(membership.T.float() @ points[rows], dim=1).T).argmax(1)
    overlap = F.one_hot(labels, class_count).T.float() @ F.one_hot(clusters[:label_count], class_count).float()
    _, cluster_by_class = linear_sum_assignment(F.normalize(overlap, p=1, dim=1).numpy(), maximize=True)
    return torch.from_numpy(cluster_by_class.argsort())[clusters[label_count:]].to(features.device), class_count


def estimate_class_count(tree: np.ndarray, labels: np.ndarray, known_count: int) -> int:
    """The cluster count at which the tree's first leaves agree best with `labels`, as in GCD (Vaze et al., 2022).

    Labels cannot tell apart counts that differ only in novel classes. So the result is a geometric mean, which is
    weighted by agreement and by the range of heights at which a cut gives each count.
    """
    max_count = max(known_count, min(MAX_CLASS_COUNT_RATIO * known_count, len(tree) // 3))
    counts = np.unique(np.geomspace(known_count, max_count, CANDIDATE_COUNT).round().astype(int))
    scores = np.array([adjusted_rand_score(labels, fcluster(tree, n, "maxclust")[: len(labels)]) for n in counts])
    # Going down from the root, `heights[n - 1]` splits n clusters into n + 1.
    heights = np.r_[tree[::-1, 2], np.zeros(max_count)]
    height_ranges = -np.diff(heights[np.r_[max(0, known_count - 2), counts - 1]]) + 1e-12
    weights = height_ranges * np.exp((scores - scores.max()) / RAND_INDEX_TOLERANCE)
    return round(np.exp(np.average(np.log(counts), weights=weights)))


def _sample_rows(row_count: int, max_count: int) -> np.ndarray:
    return np.linspace(0, row_count, min(row_count, max_count), endpoint=False).astype(int)


def _project_features(features: Tensor, component_count: int) -> Tensor:
    """Unit vectors in the space of the first principal components."""
    centered = features - features.mean(0)
    return F.normalize(centered @ torch.linalg.eigh(centered.T @ centered).eigenvectors[:, -component_count:], dim=1)
