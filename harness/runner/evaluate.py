"""Several methods and seeds on one benchmark: what `harness evaluate` does."""

import re
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.api.benchmark import Benchmark
from harness.api.dataset import Dataset
from harness.api.method import Method
from harness.api.protocol import Protocol
from harness.data.readers.user_data import Folder, Table
from harness.results import rendering
from harness.results.record import Record
from harness.results.record_list import RecordList
from harness.runner.arguments import (
    check_integer,
    check_mapping,
    list_integers,
    list_methods,
)
from harness.runner.benchmark_lookup import open_dataset
from harness.runner.configured_method import ConfiguredMethod, configure_methods
from harness.runner.run import Run
from harness.runner.splits import LoadedBenchmark, SeedSplit
from harness.runner.tracking import TrackerArgument, resolve_trackers
from harness.utils import hardware
from harness.utils.errors import DISK_FULL_ERRNOS, HarnessError, InputError, describe_error
from harness.utils.files import expand_user
from harness.utils.logging import logger

DEFAULT_RESULTS_DIRECTORY = "results"
CHECKPOINT_SECONDS = 10.0
_UNINFORMATIVE_NAME = re.compile(r"[\W\d_]*|(n|c|id|class|label)[ -]?\d+", re.IGNORECASE)


class RunsFailed(HarnessError):
    """Some runs failed. `records` holds the others, and `errors` the exception of every failed run."""

    def __init__(self, errors: dict[str, Exception], records: list[Record]) -> None:
        super().__init__(f"{len(errors)} of {len(errors) + len(records)} runs failed: {'; '.join(errors)}")
        self.errors = errors
        self.records = records
        self.exit_code = 2 if all(isinstance(error, InputError) for error in errors.values()) else 1


def evaluate(
    protocol: str | type[Protocol],
    method: str | type[Method] | Iterable[str | type[Method]],
    *,
    benchmark: str | Benchmark | None = None,
    data: Any = None,
    shots: int | Iterable[int] | None = None,
    split: Mapping[str, Any] | None = None,
    validate: bool = False,
    tuning_trials: int | None = None,
    seed: int | Iterable[int] | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str | None = None,
    results: str | Path | None = None,
    again: bool = False,
    save_models: bool = False,
    log: TrackerArgument = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
) -> list[Record]:
    """Run each method on each budget and seed, and return their records.

    The arguments are the options of `harness evaluate`. `protocol` and `method` may also be classes, and `benchmark`
    an object. Finished runs are skipped and interrupted ones resume. Bad input raises `InputError` before anything
    runs. If some runs fail, the others still finish, and `RunsFailed` is raised at the end.
    """
    methods, settings = list_methods(method), check_mapping("settings", settings)
    tuning_trials = _check_tuning_trials(tuning_trials, validate, len(methods))
    trackers = resolve_trackers(log)
    budgets = [None] if shots is None else list_integers("shots", shots)
    if not budgets:
        raise InputError("Give at least one value for `shots`, or None for the default.")
    data = None if data is None else open_dataset(data)
    loaded_benchmark, *other_benchmarks = (
        LoadedBenchmark.resolve(protocol, benchmark, data, budget, split, validate) for budget in budgets
    )
    torch_device = hardware.choose_device(device)
    is_user_data_on_cpu = data is not None and torch_device.type == "cpu"
    preset = preset or ("quick" if is_user_data_on_cpu else loaded_benchmark.benchmark.preset)
    configured_methods = configure_methods(methods, preset, settings, loaded_benchmark.benchmark, torch_device)
    seeds = list_integers("seed", loaded_benchmark.benchmark.seeds if seed is None else seed)
    directory = resolve_results_directory(results, loaded_benchmark.dataset)
    if not (configured_methods and seeds):
        raise InputError("Give at least one method and one seed.")
    rendering.check_results_directory(directory)
    log_setting_scopes(settings, configured_methods)

    seed_splits = list(map(loaded_benchmark.create_split, seeds))
    for other_benchmark in other_benchmarks:
        seed_splits += map(replace(other_benchmark, preloaded_data=loaded_benchmark.data).create_split, seeds)
    advantages = [configured_method.advantages for configured_method in configured_methods]
    if data is not None and any(declared.class_names or declared.novel_class_names for declared in advantages):
        warn_about_uninformative_names(loaded_benchmark.data.names)
    if data is not None and not validate and (excluded_count := seed_splits[0].summary.left_out):
        logger.info(f"The split leaves out {excluded_count} images; `harness split` shows the counts.")

    records = RecordList()
    errors: dict[str, Exception] = {}
    try:
        for configured_method in configured_methods:
            for seed_split in seed_splits:
                run = Run(
                    seed_split,
                    configured_method,
                    torch_device,
                    directory,
                    checkpoint_seconds,
                    save_models,
                    tuning_trials=tuning_trials,
                    trackers=trackers,
                    description=_describe_split(seed_split, with_shots=len(budgets) > 1),
                )
                try:
                    records.append(run.get_or_create_record(again))
                except Exception as error:
                    report_failure(run.title, error)
                    traceback.clear_frames(error.__traceback__)  # Frees the failed run's tensors for the next one.
                    errors[run.title] = error
    finally:
        if records:
            rendering.write_results_page(directory)
    if errors:
        raise RunsFailed(errors, records) from next(iter(errors.values()))
    return records


def _check_tuning_trials(trial_count: int | None, validate: bool, method_count: int) -> int | None:
    if trial_count is None:
        return None
    if (trial_count := check_integer("tuning_trials", trial_count)) < 1:
        raise InputError(f"--tuning-trials must be at least 1, got {trial_count}.")
    if validate:
        raise InputError("--tuning-trials describes a test run, so it cannot be combined with --validate.")
    if method_count > 1:
        raise InputError(f"--tuning-trials describes one method, got {method_count}. Run one command for each.")
    return trial_count


def _describe_split(seed_split: SeedSplit, with_shots: bool) -> str:
    loaded_benchmark = seed_split.loaded_benchmark
    settings = {"shots": loaded_benchmark.protocol.config.shots} if with_shots else {}
    settings |= loaded_benchmark.changed_settings
    parts = [f"{key}={value}" for key, value in settings.items() if value is not None]
    return ", ".join(parts + ["validation"] * loaded_benchmark.validation)


def log_setting_scopes(overrides: Mapping[str, Any], configured_methods: Sequence[ConfiguredMethod]) -> None:
    """With several methods, name those that each setting without a `METHOD.` prefix applies to."""
    for key in overrides if len(configured_methods) > 1 else ():
        if names := [
            method.name
            for method in configured_methods
            if key in type(method.config).model_fields and f"{method.name}.{key}" not in overrides
        ]:
            logger.info(f"The setting {key} applies to {', '.join(names)}.")


def resolve_results_directory(results: str | Path | None, dataset: Dataset) -> Path:
    """Among class directories, a visible results directory would be read as a class. A label table is not affected."""
    requested_path = expand_user(DEFAULT_RESULTS_DIRECTORY if results is None else results)
    rendering.check_is_directory(directory := requested_path.resolve())
    if not isinstance(dataset, Folder) or isinstance(dataset, Table) or not directory.is_relative_to(dataset.path):
        return requested_path
    if any(part.startswith(".") for part in directory.relative_to(dataset.path).parts):
        return requested_path
    if results is not None:
        raise InputError(
            f"{directory} is inside the image directory, where it would be read as a class. Choose another --results."
        )
    hidden_name = f".{DEFAULT_RESULTS_DIRECTORY}"
    logger.info(f"The results go to {hidden_name}/, since {DEFAULT_RESULTS_DIRECTORY}/ would be read as a class.")
    return Path(hidden_name)


def warn_about_uninformative_names(names: Iterable[str]) -> None:
    if uninformative_names := [name for name in names if _UNINFORMATIVE_NAME.fullmatch(name)]:
        logger.warning(
            f"Class names such as {', '.join(map(repr, uninformative_names[:3]))} carry no information for a "
            "text-based method. Supply words with --names FILE, one `directory = words` per line, or for in-memory "
            "data with harness.Arrays(..., classes=[...])."
        )


def report_failure(title: str, error: Exception) -> str:
    """Log why a run failed, and return the reason."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        reason = "out of memory. Try a smaller batch with --set, or a smaller --preset"
    elif isinstance(error, HarnessError) or (isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS):
        reason = describe_error(error)
    else:
        # An unexpected exception is a bug in the method, whose author needs the traceback.
        logger.error("".join(traceback.format_exception(error)).rstrip())
        reason = f"{type(error).__name__}: {error}"
    logger.error(f"{title} failed: {reason}")
    return reason
