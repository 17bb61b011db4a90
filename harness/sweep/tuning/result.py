"""The trials of a search, the best of them, and the command that scores it on the test part."""

import shlex
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tabulate import tabulate

from harness.results.markdown import escape_control_characters
from harness.results.record import Record
from harness.results.rendering import (
    choose_decimal_count,
    format_mean_std,
    format_metric_name,
    format_seeds,
    format_trial_count,
    format_value,
)
from harness.runner.configured_method import format_override
from harness.sweep.tuning.search_space import SearchSpace
from harness.utils.errors import HarnessError


@dataclass(frozen=True)
class Trial:
    number: int
    settings: dict[str, Any]
    """The varied settings."""
    records: list[Record] = field(default_factory=list, repr=False)
    error: str | None = None
    """Why a seed failed. Such a trial has no score."""
    log_path: Path | None = None

    @property
    def score(self) -> float | None:
        """The mean headline metric on the validation images."""
        return None if self.error else statistics.fmean(record.score for record in self.records)

    @property
    def loss(self) -> float:
        """The score with the sign for which lower is better."""
        if (score := self.score) is None:
            return float("inf")
        return score if self.records[0].headline in self.records[0].lower_is_better else -score

    def describe_failure(self) -> str:
        log_line = f"\n  log: {self.log_path}" if self.log_path else ""
        return f"Trial {self.number} failed: {escape_control_characters(self.error or '')}{log_line}"

    def to_json(self) -> dict[str, Any]:
        fields = {"number": self.number, "settings": self.settings, "score": self.score, "error": self.error}
        return fields | {"records": [record.file_name for record in self.records]}


@dataclass(frozen=True)
class Tuning:
    """What `harness.tune` returns. At least one of `trials` has a score."""

    trials: list[Trial]
    sampler: str
    seeds: list[int]
    space: SearchSpace = field(repr=False)
    fixed_settings: dict[str, Any] = field(repr=False)
    arguments: list[str] | None = field(repr=False)
    """The options of `evaluate` other than the data and the settings. `None` if an argument exists only in Python."""
    data_arguments: list[str] | None = field(repr=False)

    def __post_init__(self) -> None:
        if all(trial.error for trial in self.trials):
            raise HarnessError("\n".join(["Every trial failed.", *map(Trial.describe_failure, self.trials)]))

    @property
    def best(self) -> Trial:
        """The first of the trials with the best score."""
        return min(self.trials, key=lambda trial: round(trial.loss, 9))

    @property
    def settings(self) -> dict[str, Any]:
        """The fixed settings and the best trial's, as `evaluate` takes them."""
        return self.fixed_settings | self.best.settings

    @property
    def edges(self) -> dict[str, str]:
        """`lower` or `upper`, for each setting whose best value is at that end of its range."""
        return {key: edge for key, axis in self.space.items() if (edge := axis.find_edge(self.best.settings[key]))}

    @property
    def command(self) -> str | None:
        if self.arguments is None or self.data_arguments is None:
            return None
        options = [word for pair in format_assignments(self.settings) for word in ("--set", pair)]
        options += ["--tuning-trials", str(len(self.trials))]
        return shlex.join(["harness", "evaluate", *self.arguments, *self.data_arguments, *options])

    def to_json(self) -> dict[str, Any]:
        record = self.best.records[0]
        return {
            "sampler": self.sampler,
            "seeds": self.seeds,
            "metric": record.headline,
            "lower_is_better": record.headline in record.lower_is_better,
            "trials": [trial.to_json() for trial in self.trials],
            "best": self.best.to_json(),
            "settings": self.settings,
            "edges": self.edges,
            "command": self.command,
        }

    def __str__(self) -> str:
        best, record = self.best, self.best.records[0]
        metric = format_metric_name(record.headline, record.headline in record.lower_is_better)
        decimal_count = choose_decimal_count(record.score for trial in self.trials for record in trial.records)
        rows = [
            [
                str(trial.number),
                *map(format_value, trial.settings.values()),
                "failed" if trial.error else format_mean_std([record.score for record in trial.records], decimal_count),
                "best" if trial is best else "tied" if round(trial.loss, 9) == round(best.loss, 9) else "",
            ]
            for trial in self.trials
        ]
        header, *rows = (
            list(map(escape_control_characters, row)) for row in [["Trial", *self.space, metric, ""], *rows]
        )
        heading = (
            f"{record.method} on {record.protocol}: {record.benchmark}, {record.split.counts['test']:,} validation "
            f"images, {format_seeds(self.seeds)}; {format_trial_count(len(self.trials))} ({self.sampler})"
        )
        best_settings = ", ".join(format_assignments(best.settings))
        summary = [f"Best: {best_settings} ({record.headline} {best.score:.{decimal_count}f})"]
        summary += [
            f"The best {key} is at the {edge} edge of the searched values, so a better one may lie beyond it."
            for key, edge in self.edges.items()
        ]
        blocks = [
            escape_control_characters(heading),
            tabulate(rows, header, disable_numparse=True),
            "\n".join(trial.describe_failure() for trial in self.trials if trial.error),
            "\n".join(map(escape_control_characters, summary)),
            self.command and f"To score these settings on the test images:\n{self.command}",
        ]
        return "\n\n".join(filter(None, blocks))


def format_assignments(values: Mapping[str, Any]) -> list[str]:
    """`KEY=VALUE` texts in the syntax of `--set`."""
    return [format_override(key, value) for key, value in values.items()]
