"""The statistics in one cell of a table."""

import statistics
from dataclasses import dataclass

from harness.results.paired_statistics import compute_std
from harness.results.ranking import ResultRow, ResultTable


@dataclass(frozen=True)
class Scores:
    """One metric of one row."""

    by_seed: dict[int, float]
    is_comparable: bool
    """Whether it has real weights, and exactly the seeds on which its table compares rows."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.by_seed.values())

    @property
    def std(self) -> float | None:
        return compute_std(list(self.by_seed.values()))


def list_compared_seeds(table: ResultTable, row: ResultRow) -> list[int]:
    """The table's shared seeds, or all of the seeds of a row that is not ranked."""
    return sorted(table.ranking_seeds if table.is_ranked(row) else row.records)


def collect_scores(table: ResultTable, row: ResultRow, metric: str) -> Scores | None:
    seeds = list_compared_seeds(table, row)
    by_seed = {seed: row.records[seed].metrics[metric] for seed in seeds if metric in row.records[seed].metrics}
    return Scores(by_seed, table.is_ranked(row) and len(by_seed) == len(seeds)) if by_seed else None
