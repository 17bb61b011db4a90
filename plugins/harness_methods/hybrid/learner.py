"""Self-training with a weighted sum of three linear experts: the names, the labels and the pool."""

import torch
import torch.nn.functional as F
from torch import Tensor

from harness_methods.hybrid.clustering import cluster_pool
from harness_methods.hybrid.experts import Expert, RidgeRegression, fit_expert_weights, sum_experts

# The median of the prior on each expert's weight. With one label a class, nothing can be left out, and these are used.
PRIOR_WEIGHTS = {"names": 0.4, "labels": 3.0, "pool": 12.0}
# The number of pool images that a labeled image counts as in the pool's expert.
LABEL_WEIGHT = 2.0
# The pool images per class at which the pool's expert is halved. With fewer, it mostly repeats the labels' expert.
HALF_WEIGHT_POOL_SIZE = 10
SINKHORN_STEPS = 15


def balance_targets(probabilities: Tensor, class_sizes: Tensor) -> Tensor:
    """Rescale the columns until their sums are proportional to `class_sizes`, by Sinkhorn's iteration."""
    # The floor lets a class grow that no image favors.
    probabilities = probabilities.clamp(min=1e-20)
    for _ in range(SINKHORN_STEPS):
        probabilities = F.normalize(probabilities * (class_sizes / probabilities.sum(0)), p=1, dim=1)
    return probabilities


class Learner:
    """`features` holds the labeled images, followed by the pool."""

    def __init__(self, features: Tensor, labels: Tensor, known_count: int, ridge: float) -> None:
        self.features, self.labels, self.known_count, self.ridge = features, labels, known_count, ridge
        self.pool_size = len(features) - len(labels)
        """After `fit`, without the outliers."""
        class_sizes = labels.bincount(minlength=known_count).to(features)
        # Every class has the total weight of the median one.
        self.label_weights = class_sizes.masked_fill(class_sizes == 0, torch.nan).nanmedian() / class_sizes[labels]
        self.can_hold_out = class_sizes[labels] > 1
        self.experts: dict[str, Expert] = {}
        self.weights: dict[str, float] = {}
        """Each expert's weight in the latest sum."""

    def add_names(self, weight: Tensor, features: Tensor) -> None:
        """Add the zero-shot classifier `weight`, whose inputs for the training images are `features`."""
        label_count, output_count = len(self.labels), weight.shape[1]
        # Subtracting an average image's logits removes the bias of a name that matches every image.
        if label_count and output_count == self.known_count:
            center = self.label_weights @ features[:label_count] / self.label_weights.sum()
        elif self.pool_size >= output_count:
            center = features[label_count:].mean(0)
        else:
            center = weight.new_zeros(len(weight))
        self.experts["names"] = Expert(weight, -center @ weight, (features - center) @ weight)

    def fit(self, output_count: int | None, round_count: int) -> Expert:
        """Without names, `output_count` may be `None`, and is then estimated."""
        pool_targets, label_count = None, len(self.labels)
        if "names" not in self.experts and output_count != self.known_count and self.pool_size:
            classes, output_count = cluster_pool(self.features, self.labels, self.known_count, output_count)
            pool_targets = F.one_hot(classes, output_count).to(self.features)
        output_count = output_count or self.known_count
        if label_count:
            self.experts["labels"] = self._fit_label_expert(output_count)
        classifier = self._sum_experts()
        # With novel classes, an outlier may belong to one of them.
        if output_count == self.known_count and self.pool_size and self.can_hold_out.any():
            self._drop_outliers(classifier.held_out)
            classifier = self._sum_experts()
        if not self.pool_size:
            return classifier

        sample_weights = F.pad(torch.full_like(self.label_weights, LABEL_WEIGHT), (0, self.pool_size), value=1)
        regression = RidgeRegression(self.features, sample_weights, self.ridge)
        label_targets = F.one_hot(self.labels, output_count).to(self.features)
        pool_factor = self.pool_size / (self.pool_size + HALF_WEIGHT_POOL_SIZE * output_count)
        # A class without labels could lose its images to another, so some first rounds hold the class sizes equal.
        balanced_round_count = round_count if output_count > self.known_count else 0
        balanced_sizes = (len(self.features) / output_count - label_targets.sum(0)).clamp(min=1)
        for round_index in range(balanced_round_count + round_count):
            if round_index or pool_targets is None:
                # Leave-one-out logits keep an image from confirming its own pseudo-label.
                pool_targets = classifier.held_out[label_count:].softmax(1)
                if round_index < balanced_round_count:
                    pool_targets = balance_targets(pool_targets, balanced_sizes)
            targets = torch.cat([label_targets, pool_targets])
            # A regression's outputs are proportional to the class prior. Dividing by it removes that bias.
            relative_prior = output_count * regression.average(targets).clamp(min=1e-3 / len(targets))
            self.experts["pool"] = regression.fit(targets).scale_outputs(pool_factor / relative_prior)
            classifier = self._sum_experts()
        return classifier

    def _drop_outliers(self, logits: Tensor) -> None:
        """Keep the pool's most confident images, as many as seem to be of a known class.

        Half of such images exceed the left-out labels' median confidence, and outliers seldom do. So there are about
        twice as many as exceed it.
        """
        label_count = len(self.labels)
        labeled, pool = (logits.amax(1) - logits.mean(1)).split([label_count, self.pool_size])
        labeled = labeled[self.can_hold_out]
        # One standard error less than a half, so that few labels seldom cut a clean pool.
        expected_fraction = (1 - len(labeled) ** -0.5) / 2
        self.pool_size = min(self.pool_size, round(int((pool >= labeled.quantile(0.5)).sum()) / expected_fraction))
        pool_rows = label_count + pool.topk(self.pool_size).indices.sort().values
        rows = torch.cat([torch.arange(label_count, device=logits.device), pool_rows])
        self.features = self.features[rows]
        self.experts = {name: expert._replace(held_out=expert.held_out[rows]) for name, expert in self.experts.items()}

    def _fit_label_expert(self, output_count: int) -> Expert:
        """Class-balanced ridge regression on the labels alone."""
        labeled, pool = self.features.split([len(self.labels), self.pool_size])
        regression = RidgeRegression(labeled, self.label_weights, self.ridge)
        weight, bias, held_out = regression.fit(F.one_hot(self.labels, self.known_count).to(labeled))
        expert = Expert(weight, bias, torch.cat([held_out, pool @ weight + bias]))
        if output_count == self.known_count:
            return expert
        # A known class's image typically reaches the top logit. A novel one reaches only that of a runner-up.
        return expert.pad_outputs(output_count, level=held_out.topk(min(2, self.known_count)).values.mean())

    def _sum_experts(self) -> Expert:
        """Weight the experts by how well they predict the left-out labels."""
        experts, rows = list(self.experts.values()), self.can_hold_out.nonzero()[:, 0]
        logits = torch.stack([expert.held_out[rows] for expert in experts], 2)
        labels, sample_weights = self.labels[rows], self.label_weights[rows]
        if logits.shape[1] > self.known_count and list(self.experts) == ["names", "labels"]:
            # Known classes alone would overrate the labels' expert. So each image also stands in for a novel one,
            # to whose class that expert gives a logit of 0.
            novel_logits = logits.clone()
            novel_logits[:, :, 1].scatter_(1, labels[:, None], 0)
            logits, labels, sample_weights = (
                torch.cat([logits, novel_logits]),
                labels.repeat(2),
                sample_weights.repeat(2) / 2,
            )
        prior = self.features.new_tensor([PRIOR_WEIGHTS[name] for name in self.experts])
        weights = fit_expert_weights(logits, labels, sample_weights, prior)
        self.weights = dict(zip(self.experts, weights.tolist(), strict=True))
        return sum_experts(experts, weights)
