"""Running the trials that a sampler proposes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from harness.api.benchmark import Benchmark
from harness.api.method import Method
from harness.api.protocol import Protocol
from harness.results import rendering
from harness.runner.arguments import build_type_error, check_integer, check_mapping, list_integers
from harness.runner.benchmark_lookup import open_dataset
from harness.runner.configured_method import configure_methods
from harness.runner.evaluate import resolve_results_directory
from harness.runner.isolation import import_method
from harness.runner.splits import LoadedBenchmark, check_seed
from harness.sweep.controller import Names, list_names
from harness.sweep.executor import Executor, get_settings_device
from harness.sweep.local import run_in_process
from harness.sweep.plan import BenchmarkRequest, Experiment, PlannedRun
from harness.sweep.record_index import RecordIndex
from harness.sweep.sbatch import parse_target
from harness.sweep.status import SweepStatus
from harness.sweep.tuning import command_line, samplers
from harness.sweep.tuning.result import Trial, Tuning
from harness.sweep.tuning.search_space import SearchSpace, parse_search_space, remove_method_prefixes
from harness.utils.errors import InputError
from harness.utils.logging import logger

MAX_CHECKED_COMBINATIONS = 32


def tune(
    protocol: str | type[Protocol],
    method: str | type[Method],
    *,
    vary: Mapping[str, Any],
    sampler: str | None = None,
    trials: int | None = None,
    round_size: int = samplers.DEFAULT_ROUND_SIZE,
    benchmark: str | Benchmark | None = None,
    data: Any = None,
    shots: int | None = None,
    split: Mapping[str, Any] | None = None,
    seed: int | Iterable[int] | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    device: Names = None,
    results: str | Path | None = None,
    timeout: float | None = None,
    slurm: bool = False,
    partition: str | None = None,
    minutes: int | None = None,
    parallel: int | None = None,
    sbatch: Names = None,
) -> Tuning:
    """Search a method's settings on validation images. The arguments are the options of `harness tune`.

    `vary` maps a setting to a list of values, or to a range such as `"1e-3..1e-1:log"`. Finished trials are not run
    again. Bad input raises `InputError` before anything runs. A failed trial is skipped, and if all fail,
    `HarnessError` is raised.
    """
    if not isinstance(method, str | type):
        raise build_type_error("method", method, "one name, 'file.py:Class' or subclass of harness.Method")
    cls = import_method(method).cls
    space = parse_search_space(check_mapping("vary", vary), cls)
    fixed_settings = remove_method_prefixes(check_mapping("settings", settings), cls)
    if shared_keys := sorted(space.keys() & fixed_settings.keys()):
        raise InputError(f"{shared_keys[0]} is in both --set and --vary. Keep one.")
    sampler = samplers.choose_sampler(sampler, space)
    trial_count = None if trials is None else _check_positive("trials", trials)
    rounds = samplers.propose_rounds(space, sampler, trial_count, _check_positive("round_size", round_size))

    shots = None if shots is None else check_integer("shots", shots)
    dataset = None if data is None else open_dataset(data)
    request = BenchmarkRequest(protocol, benchmark, dataset, shots, split, validate=True)
    loaded_benchmark = request.resolve()
    seeds = list_integers("seed", loaded_benchmark.benchmark.seeds[:1] if seed is None else seed)
    if not seeds:
        raise InputError("Give at least one seed.")
    for item in seeds:
        check_seed(item)
    directory, device_names = resolve_results_directory(results, loaded_benchmark.dataset), list_names(device)
    target = parse_target(device_names, slurm, partition, minutes, parallel, list_names(sbatch))
    executor = Executor(directory, target, timeout)
    preset = preset or ("quick" if data is not None and not executor.uses_gpu else loaded_benchmark.benchmark.preset)
    reference = command_line.find_method_reference(method)
    is_in_process = not slurm and timeout is None and executor.worker_count == 1
    if not is_in_process:
        command_line.check_worker_arguments(reference, request)
        method = reference or method

    search = _Search(
        request,
        loaded_benchmark,
        method,
        preset,
        fixed_settings,
        seeds,
        RecordIndex(directory),
        get_settings_device(target),
    )
    search.check_space(space)
    proposals = next(rounds)
    if sampler == "grid":
        for proposal in proposals:
            search.get_experiment(proposal)
        if len(proposals) < (grid_size := samplers.count_combinations(space)):
            logger.warning(f"--trials {trials} covers only the start of the grid of {grid_size}; see --sampler random.")
    # A split that cannot be made would fail every trial. A login node does not decode data for that check.
    if not slurm:
        for item in seeds:
            loaded_benchmark.create_split(item)
    finished_trials: list[Trial] = []
    try:
        with suppress(StopIteration):
            while True:
                status = search.plan_round(proposals)
                logger.info(f"Up to trial {len(finished_trials) + len(proposals)}. {status.describe_counts()}")
                run_in_process(status, executor.devices[0]) if is_in_process else executor.run_missing(status)
                round_trials = search.collect_trials(proposals, status, len(finished_trials) + 1)
                finished_trials += round_trials
                proposals = rounds.send([trial.loss for trial in round_trials])
    finally:
        if any(trial.records for trial in finished_trials):
            rendering.write_results_page(directory)
    if trial_count and len(finished_trials) < trial_count:
        logger.info(f"The search ends after {len(finished_trials)} trials: the sampler proposes no other settings.")

    options = {"method": reference or method, "preset": preset, "results": results}
    if not slurm and len(set(device_names)) == 1:
        options["device"] = device_names[0]
    arguments = command_line.build_evaluate_arguments(request, options)
    data_arguments = [] if data is None else ["--data", str(data)] if isinstance(data, str | Path) else None
    return Tuning(finished_trials, sampler, seeds, space, search.convert_fixed_settings(), arguments, data_arguments)


def _check_positive(name: str, value: Any) -> int:
    if (count := check_integer(name, value)) < 1:
        raise InputError(f"--{name.replace('_', '-')} must be at least 1, got {count}.")
    return count


@dataclass
class _Search:
    """What all trials share."""

    request: BenchmarkRequest
    loaded_benchmark: LoadedBenchmark
    method: str | type[Method]
    preset: str
    fixed_settings: dict[str, Any]
    seeds: list[int]
    record_index: RecordIndex
    device: torch.device
    _experiments: dict[str, Experiment] = field(default_factory=dict)

    def get_experiment(self, proposal: Mapping[str, Any]) -> Experiment:
        """Raises `InputError` if the method refuses the settings."""
        if (key := repr(proposal)) not in self._experiments:
            overrides, benchmark = self.fixed_settings | dict(proposal), self.loaded_benchmark.benchmark
            [configured_method] = configure_methods([self.method], self.preset, overrides, benchmark, self.device)
            self._experiments[key] = Experiment(
                self.request, self.loaded_benchmark, configured_method, self.method, overrides
            )
        return self._experiments[key]

    def find_error(self, proposal: Mapping[str, Any]) -> str | None:
        try:
            self.get_experiment(proposal)
        except InputError as error:
            return str(error)
        return None

    def check_space(self, space: SearchSpace) -> None:
        """Each choice and bound must be valid with some values of the other settings, which may constrain it."""
        for key, axis in space.items():
            for value in axis.values:
                columns = [[value] if name == key else other_axis.values for name, other_axis in space.items()]
                combinations = islice(product(*columns), MAX_CHECKED_COMBINATIONS)
                proposals = [dict(zip(space, values, strict=True)) for values in combinations]
                if all(map(self.find_error, proposals)):
                    self.get_experiment(proposals[0])

    def plan_round(self, proposals: Sequence[Mapping[str, Any]]) -> SweepStatus:
        experiments = [self.get_experiment(proposal) for proposal in proposals if not self.find_error(proposal)]
        runs = [PlannedRun(experiment, seed) for experiment, seed in product(experiments, self.seeds)]
        self.record_index.refresh()
        return SweepStatus(list({run.key: run for run in runs}.values()), self.record_index)

    def collect_trials(
        self, proposals: Sequence[dict[str, Any]], status: SweepStatus, first_number: int
    ) -> list[Trial]:
        trials, runs_by_key = [], {run.key: run for run in status.runs}
        for number, proposal in enumerate(proposals, first_number):
            if error := self.find_error(proposal):
                trials.append(Trial(number, proposal, error=error))
                continue
            runs = [runs_by_key[PlannedRun(self.get_experiment(proposal), seed).key] for seed in self.seeds]
            records = list(filter(None, map(self.record_index.find_record, runs)))
            trial = Trial(number, self.convert_settings(proposal), records)
            if failed_run := next((run for run in runs if not self.record_index.find_record(run)), None):
                reason = f"seed {failed_run.seed}: {status.failure_reasons[failed_run]}"
                trial = replace(trial, error=reason, log_path=status.log_paths[failed_run])
            trials.append(trial)
        return trials

    def convert_settings(self, proposal: Mapping[str, Any]) -> dict[str, Any]:
        """The values as JSON. A text that the setting's type reads as a number or a Boolean becomes one."""
        config = self.get_experiment(proposal).configured_method.config
        return {key: _convert_value(value, getattr(config, key)) for key, value in proposal.items()}

    def convert_fixed_settings(self) -> dict[str, Any]:
        config = next(iter(self._experiments.values())).configured_method.config
        return {key: _convert_value(value, getattr(config, key)) for key, value in self.fixed_settings.items()}


def _convert_value(value: Any, validated_value: Any) -> Any:
    # Otherwise the given value is kept, since a validator that transforms it would be applied twice.
    if isinstance(value, str) and type(validated_value) in (bool, int, float):
        with suppress(ValidationError):
            return TypeAdapter(type(validated_value)).validate_python(value)
    return to_jsonable_python(value, fallback=lambda item: item.tolist())
