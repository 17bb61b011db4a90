"""Grouping comparable records into rows and tables, and ranking the rows."""

import json
import statistics
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from harness.api import registry
from harness.api.benchmark import Benchmark
from harness.results.paired_statistics import compute_difference
from harness.results.record import Record
from harness.results.shared_seeds import choose_shared_seeds
from harness.utils.errors import InputError
from harness.utils.files import DISTRIBUTION_NAME

BUDGET_SETTINGS = ("shots", "share")


@dataclass(eq=False)
class ResultRow:
    """One method, version and set of settings: its first attempt at each seed."""

    records: dict[int, Record] = field(default_factory=dict)
    is_baseline: bool = False
    """From the shipped leaderboard, and not from the user's runs."""

    @property
    def first_record(self) -> Record:
        return self.records[min(self.records)]

    @property
    def has_random_weights(self) -> bool:
        return any(None in record.weights.values() for record in self.records.values())

    @property
    def tuning_trials(self) -> int | None:
        return max(record.tuning_trials or 0 for record in self.records.values()) or None

    def is_lower_better(self, metric: str) -> bool:
        return any(metric in record.lower_is_better for record in self.records.values())

    def list_metric_values(self, metric: str) -> list[float]:
        """By seed. It is shorter than `records` if some of them lack `metric`."""
        return [record.metrics[metric] for _, record in sorted(self.records.items()) if metric in record.metrics]

    def compute_mean(self, attribute: str) -> float:
        return statistics.fmean(getattr(record, attribute) for record in self.records.values())

    @property
    def score(self) -> float:
        return self.compute_mean("score")

    @property
    def mean_tie_count(self) -> float | None:
        counts = [record.ties for record in self.records.values() if record.ties is not None]
        return statistics.fmean(counts) if counts else None

    def is_equivalent(self, other: ResultRow) -> bool:
        """Whether two code revisions of one method version may share a row.

        Tests verify the versions of the shipped methods only. Different results for one seed reveal a local edit.
        """
        first, other_first = self.first_record, other.first_record
        if not (
            first.package == other_first.package == DISTRIBUTION_NAME and first.kit_revision == other_first.kit_revision
        ):
            return False
        shared_seeds = self.records.keys() & other.records.keys()
        return all(self.records[seed].confusions == other.records[seed].confusions for seed in shared_seeds)

    def is_significantly_better(self, other: ResultRow, seeds: Collection[int]) -> bool:
        """By a two-sided paired t-test over `seeds`. Equal differences give no estimate of noise."""
        sign = -1 if any(row.is_lower_better(row.first_record.headline) for row in (self, other)) else 1
        difference = compute_difference(
            *({seed: sign * row.records[seed].score for seed in seeds} for row in (self, other))
        )
        return difference is not None and difference.low is not None and difference.low > 0


@dataclass(eq=False)
class ResultTable:
    """Rows with the same pixels and, for every seed, the same split."""

    has_fixed_seeds: bool = False
    """Whether a row needs exactly the benchmark's seeds to be ranked, as on a published leaderboard."""
    fingerprints: dict[int, str] = field(default_factory=dict)
    _revisions: dict[str, dict[tuple[str, int], ResultRow]] = field(default_factory=dict)
    """By `Record.row_key`, then by source hash and kit revision."""

    def add_record(self, record: Record, *, is_baseline: bool = False) -> None:
        revisions = self._revisions.setdefault(record.row_key, {})
        if all(row.is_baseline == is_baseline for row in revisions.values()):
            self.fingerprints[record.seed] = record.split.fingerprint
            row = revisions.setdefault(_get_code_key(record), ResultRow(is_baseline=is_baseline))
            row.records.setdefault(record.seed, record)

    @cached_property
    def rows(self) -> list[ResultRow]:
        """Best first, with random weights last."""
        return sorted(
            self._unsorted_rows,
            key=lambda row: (row.has_random_weights, -self.compute_signed_score(row), row.first_record.method),
        )

    @cached_property
    def _unsorted_rows(self) -> list[ResultRow]:
        return [row for revisions in self._revisions.values() for row in _merge_revisions(revisions.values())]

    @property
    def first_record(self) -> Record:
        return next(row.first_record for revisions in self._revisions.values() for row in revisions.values())

    @cached_property
    def has_ties(self) -> bool:
        return any(row.mean_tie_count for row in self.rows)

    @cached_property
    def lower_is_better(self) -> set[str]:
        return {
            name for row in self._unsorted_rows for record in row.records.values() for name in record.lower_is_better
        }

    @cached_property
    def ranking_seeds(self) -> frozenset[int]:
        """The seeds on which rows are compared."""
        if self.has_fixed_seeds:
            try:
                return frozenset(find_benchmark(self.first_record).seeds)
            except InputError:
                return frozenset(Benchmark.model_fields["seeds"].default)
        rows = [row for row in self._unsorted_rows if not row.has_random_weights]
        user_rows = [frozenset(row.records) for row in rows if not row.is_baseline]
        baseline_rows = [frozenset(row.records) for row in rows if row.is_baseline]
        return choose_shared_seeds(user_rows, baseline_rows) if user_rows else choose_shared_seeds(baseline_rows)

    def is_ranked(self, row: ResultRow) -> bool:
        if row.has_random_weights or not self.ranking_seeds:
            return False
        return (
            self.ranking_seeds == set(row.records) if self.has_fixed_seeds else self.ranking_seeds <= set(row.records)
        )

    def list_scores(self, row: ResultRow) -> list[float]:
        """The headline metric on `ranking_seeds`, or on all of its seeds if `row` is not ranked."""
        return [row.records[seed].score for seed in sorted(self.ranking_seeds if self.is_ranked(row) else row.records)]

    def compute_signed_score(self, row: ResultRow) -> float:
        """The mean of `list_scores`, negated if a lower value is better."""
        sign = -1 if self.first_record.headline in self.lower_is_better else 1
        return sign * statistics.fmean(self.list_scores(row))

    @cached_property
    def ranks(self) -> dict[ResultRow, int]:
        """Best first. Equal scores share a rank."""
        ranked = list(filter(self.is_ranked, self.rows))
        scores = [round(self.compute_signed_score(row), 6) for row in ranked]
        return {row: scores.index(score) + 1 for row, score in zip(ranked, scores, strict=True)}

    @property
    def leader(self) -> ResultRow | None:
        """The first row, if it is significantly better than every other ranked row."""
        if len(self.ranks) < 2:
            return None
        first, *others = self.ranks
        return first if all(first.is_significantly_better(other, self.ranking_seeds) for other in others) else None


def find_benchmark(record: Record) -> Benchmark:
    return registry.find_entry("benchmarks", record.benchmark.partition("@")[0], record.protocol).item


def get_custom_settings(record: Record) -> dict[str, Any]:
    """The protocol's settings, `shots` first, that the name of the record's benchmark does not imply."""
    if record.pinned:
        return {}
    settings = record.definition.settings
    try:
        config_class = registry.find_entry("protocols", record.protocol).load().Config
        base = config_class.model_validate(find_benchmark(record).settings).model_dump(mode="json")
        # A record omits the settings that have their default value.
        settings = config_class.model_construct().model_dump(mode="json") | settings
    except InputError, ValidationError:
        base = {}
    keys = sorted((key for key in settings if settings[key] != base.get(key)), key=lambda key: (key != "shots", key))
    # Setting one kind of budget clears the other.
    return {key: settings[key] for key in keys if settings[key] is not None or key not in BUDGET_SETTINGS}


def build_tables(
    records: Iterable[Record], baselines: Iterable[Record] = (), *, has_fixed_seeds: bool = False
) -> list[ResultTable]:
    """The same records give the same tables, in any order.

    A baseline joins a comparable table, unless the table has a row of that method, version and settings.
    """
    groups: dict[str, list[ResultTable]] = {}
    for record in sorted(records, key=_get_sort_key):
        candidates = groups.setdefault(_get_table_key(record), [])
        if (table := _find_table(candidates, record)) is None:
            candidates.append(table := ResultTable(has_fixed_seeds))
        table.add_record(record)
    for record in sorted(baselines, key=_get_sort_key):
        if table := _find_table(groups.get(_get_table_key(record), []), record):
            table.add_record(record, is_baseline=True)
    return [table for candidates in groups.values() for table in candidates]


def _find_table(candidates: list[ResultTable], record: Record) -> ResultTable | None:
    fingerprint = record.split.fingerprint
    return next((table for table in candidates if table.fingerprints.get(record.seed) in (None, fingerprint)), None)


def _get_sort_key(record: Record) -> tuple[object, ...]:
    method = record.method, record.origin or "", record.method_version, json.dumps(record.settings, sort_keys=True)
    return _get_table_key(record), method, _get_code_key(record), record.seed, record.attempt, record.split.fingerprint


def _get_code_key(record: Record) -> tuple[str, int]:
    return record.source_hash, record.kit_revision


def _get_table_key(record: Record) -> str:
    fields = [record.protocol, record.benchmark, record.pixels, vars(record.definition), record.split.data_fingerprint]
    return json.dumps(fields, sort_keys=True)


def _merge_revisions(revisions: Iterable[ResultRow]) -> list[ResultRow]:
    """The rows of one method, version and settings, from one row for each revision of its code."""
    rows: list[ResultRow] = []
    for revision in revisions:
        if row := next((row for row in rows if row.is_equivalent(revision)), None):
            row.records = revision.records | row.records
        else:
            rows.append(revision)
    return rows
