"""From a suite and the command's options to a list of runs. No data is read."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.api.benchmark import Benchmark
from harness.api.dataset import Dataset
from harness.api.method import Method
from harness.api.protocol import Protocol
from harness.api.settings import describe_preset
from harness.api.tracker import Tracker
from harness.results.markdown import escape_control_characters
from harness.runner.configured_method import ConfiguredMethod, check_setting_keys, configure_methods
from harness.runner.isolation import import_method
from harness.runner.splits import LoadedBenchmark, check_seed
from harness.runner.tracking import resolve_trackers
from harness.sweep.axes import build_axes, list_combinations
from harness.sweep.suite import Group, read_suite
from harness.utils.errors import InputError
from harness.utils.files import expand_user, hash_json
from harness.utils.patterns import match_patterns

WORKLOAD_FIELDS = ("protocol", "benchmark", "method", "settings")


def compute_workload_key(identity: Mapping[str, Any]) -> str:
    return hash_json([identity[name] for name in WORKLOAD_FIELDS])


@dataclass(frozen=True)
class PlanOptions:
    """Command-line filters (names or patterns), and values that override the suite's."""

    protocols: Sequence[str] = ()
    benchmarks: Sequence[str] = ()
    methods: Sequence[str] = ()
    preset: str | None = None
    seeds: Sequence[int] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    shots: Sequence[int] = ()
    validate: bool = False
    log: Sequence[str] = ()


@dataclass(frozen=True)
class BenchmarkRequest:
    """The arguments of `LoadedBenchmark.resolve`, from which a worker process loads the same benchmark."""

    protocol: str | type[Protocol]
    benchmark: str | Benchmark | None = None
    data: Dataset | None = None
    shots: int | None = None
    split: Mapping[str, Any] | None = None
    validate: bool = False

    def resolve(self) -> LoadedBenchmark:
        # A data set keeps its listing once it is read. The copy keeps that out of the pickled request.
        data = copy.copy(self.data)
        return LoadedBenchmark.resolve(self.protocol, self.benchmark, data, self.shots, self.split, self.validate)


@dataclass(frozen=True, eq=False)
class Experiment:
    """A method with its settings on a benchmark: one row of a table."""

    request: BenchmarkRequest
    loaded_benchmark: LoadedBenchmark
    configured_method: ConfiguredMethod
    method: str | type[Method]
    """As `evaluate` takes it. A worker process needs a name, or a file and class."""
    overrides: dict[str, Any]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The fields of a record's `Identity` that are known without the data."""
        return self.loaded_benchmark.identity | self.configured_method.identity

    @cached_property
    def key(self) -> str:
        return hash_json(self.identity)

    @cached_property
    def workload_key(self) -> str:
        return compute_workload_key(self.identity)

    @property
    def benchmark_title(self) -> str:
        """With the settings that differ from its definition."""
        details = [f"{key}={value}" for key, value in self.loaded_benchmark.changed_settings.items()]
        details += ["validation"] * self.loaded_benchmark.validation
        return escape_control_characters(self.loaded_benchmark.name + (f" ({', '.join(details)})" if details else ""))

    @property
    def preset(self) -> str:
        """With the settings that differ from it."""
        return escape_control_characters(describe_preset(self.configured_method.preset, self.configured_method.changed))

    @property
    def title(self) -> str:
        return escape_control_characters(
            f"{self.loaded_benchmark.protocol.name} {self.benchmark_title} "
            f"{self.configured_method.name} ({self.preset})"
        )


@dataclass(frozen=True, eq=False)
class PlannedRun:
    experiment: Experiment
    seed: int
    trackers: tuple[type[Tracker], ...] = ()

    @property
    def key(self) -> str:
        return f"{self.experiment.key}-{self.seed}"

    @property
    def title(self) -> str:
        return f"{self.experiment.title} seed {self.seed}"

    def describe(self) -> dict[str, Any]:
        names = {name: self.experiment.identity[name] for name in ("protocol", "benchmark", "method")}
        return names | {
            "preset": self.experiment.configured_method.preset,
            "changed": self.experiment.configured_method.changed,
            "seed": self.seed,
            "shots": self.experiment.identity["definition"]["settings"].get("shots"),
            "validation": self.experiment.loaded_benchmark.validation,
        }


class _Entry(NamedTuple):
    group_index: int
    request: BenchmarkRequest
    loaded_benchmark: LoadedBenchmark
    method: str


def plan_runs(path: Path, options: PlanOptions, device: torch.device) -> list[PlannedRun]:
    """Each distinct run once, seed by seed, so that a whole table arrives early. Bad input raises `InputError`."""
    suite, trackers = read_suite(path), resolve_trackers(options.log)
    groups = [_resolve_method_paths(path, group) for group in suite.groups]
    classes = {method: import_method(method).cls for group in groups for method in group.methods or ()}
    suite_axes = build_axes(suite, list(classes.values()))
    group_axes = [build_axes(group, [classes[method] for method in group.methods or ()]) for group in groups]
    entries = _filter_entries(
        [
            _Entry(group_index, request, loaded_benchmark, method)
            for group_index, group in enumerate(groups)
            for request in _list_benchmark_requests(group, options)
            for loaded_benchmark, method in product([request.resolve()], group.methods or ())
        ],
        classes,
        options,
    )
    check_setting_keys(options.settings, [classes[entry.method] for entry in entries])
    override_axes = {key: [value] for key, value in options.settings.items()}

    runs: dict[str, PlannedRun] = {}
    for group_index, base_request, base_benchmark, method in entries:
        group, benchmark = groups[group_index], base_benchmark.benchmark
        # Applied after the filters, since a benchmark that they exclude may not take `shots`.
        requests = [replace(base_request, shots=shots) for shots in options.shots or group.shots or ()]
        budgets = [(request, request.resolve()) for request in requests] or [(base_request, base_benchmark)]
        presets = [options.preset] if options.preset else group.presets or [benchmark.preset]
        for preset, overrides in product(
            presets, list_combinations(classes[method], [suite_axes, group_axes[group_index], override_axes])
        ):
            [configured_method] = configure_methods([method], preset, overrides, benchmark, device)
            experiments = [Experiment(*budget, configured_method, method, overrides) for budget in budgets]
            for experiment, seed in product(experiments, options.seeds or group.seeds or benchmark.seeds):
                check_seed(seed)
                run = PlannedRun(experiment, seed, trackers)
                runs.setdefault(run.key, run)
    return sorted(runs.values(), key=lambda run: run.seed)


def _resolve_method_paths(suite: Path, group: Group) -> Group:
    """A method's file is relative to the suite's directory."""
    methods = [
        str(suite.absolute().parent / expand_user(method)) if ".py:" in f"{method}:" else method
        for method in group.methods or ()
    ]
    return group.model_copy(update={"methods": methods})


def _list_benchmark_requests(group: Group, options: PlanOptions) -> Iterator[BenchmarkRequest]:
    for protocol, benchmark, variant in product(group.protocols or (), group.benchmarks or (), group.variants or [""]):
        if variant and not variant.startswith("@"):
            raise InputError(f"A variant starts with @, as @jpeg75 and @32px do, and {variant!r} does not.")
        yield BenchmarkRequest(protocol, benchmark + variant, validate=options.validate or bool(group.validation))


def _filter_entries(entries: list[_Entry], classes: Mapping[str, type[Method]], options: PlanOptions) -> list[_Entry]:
    filters = {"protocol": options.protocols, "benchmark": options.benchmarks, "method": options.methods}
    names = [
        (loaded_benchmark.protocol.name, loaded_benchmark.name, classes[method].name)
        for _, _, loaded_benchmark, method in entries
    ]
    selected_rows = set(range(len(entries)))
    for (kind, patterns), column in zip(filters.items(), zip(*names, strict=True), strict=True):
        selected_names = match_patterns(f"{kind} in this suite", patterns or ["*"], set(column))
        selected_rows &= {row for row, name in enumerate(column) if name in selected_names}
    if not selected_rows:
        raise InputError("The suite has no run that passes all the filters together. --dry-run alone lists its runs.")
    return [entries[row] for row in sorted(selected_rows)]
