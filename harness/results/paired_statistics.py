"""The standard deviation of scores over seeds, and the paired t interval of a difference."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

lazy from scipy.special import stdtrit

SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Difference:
    """The mean of per-seed differences, and its 95% t interval unless they give no estimate of noise."""

    mean: float
    low: float | None
    high: float | None
    seeds: list[int]


def compute_std(values: Sequence[float]) -> float | None:
    """The sample standard deviation. `statistics.stdev` is exact, and far slower."""
    if len(values) < 2:
        return None
    mean = statistics.fmean(values)
    return math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1))


def compute_difference(scores: Mapping[int, float], baseline: Mapping[int, float]) -> Difference | None:
    """`scores` minus `baseline`, on the seeds that are keys of both."""
    if not (seeds := sorted(scores.keys() & baseline.keys())):
        return None
    differences = [scores[seed] - baseline[seed] for seed in seeds]
    mean, std = statistics.fmean(differences), compute_std(differences)
    if std is None or std < 1e-9:
        return Difference(mean, None, None, seeds)
    margin = float(stdtrit(len(seeds) - 1, 1 - SIGNIFICANCE_LEVEL / 2)) * std / math.sqrt(len(seeds))
    return Difference(mean, mean - margin, mean + margin, seeds)
