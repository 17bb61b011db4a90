"""The probability that each label is wrong, from a classifier's held-out probabilities.

The model: the classifier, at some temperature, gives the true class's distribution, and a label is replaced by a
uniformly drawn other class at some rate. Temperature and rate are fitted together, so that the labels' own errors do
not flatten the probabilities, and so that clean labels give a low rate.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

from harness.runner.probabilities import TopProbabilities

# In units of the mean gap between an image's two largest log-probabilities, since methods differ in scale.
INVERSE_TEMPERATURES = np.geomspace(0.25, 32, 22)
NOISE_RATES = np.geomspace(0.002, 0.3, 20)
# The rate's prior counts as this many wrong and correct labels.
PRIOR_COUNTS = (1, 19)
# A probability of zero counts as this far below the smallest positive one, in log space.
ZERO_PROBABILITY_GAP = 10


class LabelErrors(NamedTuple):
    indices: np.ndarray
    """Each image once, in ascending order."""
    probabilities: np.ndarray
    """That the image's label is wrong."""
    predicted_labels: np.ndarray


def estimate_label_errors(
    indices: np.ndarray, labels: np.ndarray, held_out: TopProbabilities, class_count: int
) -> LabelErrors:
    """The arguments have one row per prediction, so an image may recur. Outputs from `class_count` on are ignored."""
    unique_indices, image_rows, repeat_counts = np.unique(indices, return_inverse=True, return_counts=True)
    logits, weights = _build_logits(held_out, class_count)
    is_label = held_out.outputs == labels[:, None]
    # The last column stands for the classes outside the top, which include the label unless it is in the top.
    is_label = np.c_[is_label, ~is_label.any(1)]
    label_logits, other_weights = logits[is_label], (weights - is_label).clip(min=0)

    def compute_log_odds(inverse_temperature: float) -> np.ndarray:
        """Of each image's label against the other classes, averaged over its predictions."""
        log_odds = inverse_temperature * label_logits - logsumexp(inverse_temperature * logits, 1, other_weights)
        return np.bincount(image_rows, log_odds) / repeat_counts

    log_odds, rate = _fit_noise_model(np.stack([*map(compute_log_odds, INVERSE_TEMPERATURES)]), class_count)
    probabilities = expit(np.log(rate / (1 - rate) / (class_count - 1)) - log_odds)
    predictions = np.where(held_out.outputs < class_count, held_out.log_probabilities, -np.inf).argmax(1)
    outputs = held_out.outputs[np.arange(len(indices)), predictions]
    return LabelErrors(unique_indices, probabilities, _find_modal_outputs(image_rows, outputs))


def _build_logits(held_out: TopProbabilities, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Finite logits of the top outputs and the tail, and the number of classes that each column stands for."""
    is_class = (held_out.outputs >= 0) & (held_out.outputs < class_count)
    weights = np.c_[is_class, class_count - is_class.sum(1)]
    logits = np.c_[held_out.log_probabilities, held_out.tail_log_probability].astype(np.float64)
    logits = logits.clip(min=logits[np.isfinite(logits)].min() - ZERO_PROBABILITY_GAP)
    return logits / ((logits[:, 0] - logits[:, 1]).mean() or 1), weights


def _fit_noise_model(log_odds: np.ndarray, class_count: int) -> tuple[np.ndarray, float]:
    """The row of `log_odds` `[temperatures, images]` and the noise rate with the largest posterior density."""
    agreement, (wrong_count, correct_count) = expit(log_odds), PRIOR_COUNTS
    log_posteriors = [
        np.log((1 - rate) * agreement + rate * (1 - agreement) / (class_count - 1)).sum(1)
        + (wrong_count * np.log(rate) + correct_count * np.log1p(-rate))
        for rate in NOISE_RATES
    ]
    rate_index, row = divmod(int(np.argmax(log_posteriors)), len(log_odds))
    return log_odds[row], NOISE_RATES[rate_index]


def _find_modal_outputs(image_rows: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    pairs, counts = np.unique(np.c_[image_rows, outputs], axis=0, return_counts=True)
    pairs = pairs[np.lexsort((-counts, pairs[:, 0]))]
    return pairs[np.unique(pairs[:, 0], return_index=True)[1], 1]
