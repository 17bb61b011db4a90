"""Repeating runs from their records alone."""

import os
import re
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness.api import registry
from harness.api.benchmark import Benchmark
from harness.api.dataset import Dataset
from harness.api.method import Method
from harness.api.protocol import Protocol
from harness.results.package_source import format_install_command, format_reinstall_command, list_requirements
from harness.results.record import REPRODUCTION_TOLERANCE, Identity, Record, list_record_files, read_record
from harness.runner.arguments import build_type_error, check_mapping, list_values
from harness.runner.benchmark_lookup import find_protocol, find_registered_dataset, get_recorded_settings, is_registered
from harness.runner.installed_sources import is_installed, read_source
from harness.utils.errors import InputError
from harness.utils.files import expand_user
from harness.utils.logging import logger
lazy from harness.data.readers.user_data import open_data
lazy from harness.runner.evaluate import RunsFailed, evaluate, report_failure
lazy from harness.runner.isolation import import_method

_FILE_AND_HASH = re.compile(r"#[0-9a-f]{16}\b")
# Version 0.1 stored no layout, and its splits ignored groups and near duplicates.
_VERSION_0_1_LAYOUT = {"group": "none", "exact_copies": True}

type Records = str | Path | Record | Iterable[str | Path | Record]


@dataclass(frozen=True)
class Rerun:
    """The outcome for one record. It has either `repeated` or `error`."""

    file: Path
    """The record's path, or its file name if it was passed as an object."""
    tolerance: float
    original: Record | None = None
    """`None` if the file is not a valid record."""
    repeated: Record | None = None
    error: Exception | None = None

    @property
    def difference(self) -> dict[str, float]:
        """Each metric's new value minus its recorded one."""
        old, new = (self.original.metrics, self.repeated.metrics) if self.original and self.repeated else ({}, {})
        return {name: round(new[name] - old[name], 4) for name in old if name in new}

    @property
    def also_differs(self) -> dict[str, tuple[Any, Any]]:
        return find_differences(self.original, self.repeated) if self.original and self.repeated else {}

    @property
    def is_reproduced(self) -> bool:
        """Whether the run finished on the record's split, with a headline metric within `tolerance` of its value."""
        difference = self.difference.get(self.original.headline) if self.original else None
        return difference is not None and abs(difference) <= self.tolerance and "split" not in self.also_differs


def rerun(
    records: Records,
    *,
    tolerance: float = REPRODUCTION_TOLERANCE,
    method: str | type[Method] | None = None,
    protocol: type[Protocol] | None = None,
    benchmark: Benchmark | None = None,
    data: Any = None,
    names: Mapping[str, str] | None = None,
    layout: Mapping[str, Any] | None = None,
    group: str | None = None,
    skip_unreadable: bool = False,
    settings: Mapping[str, Any] | None = None,
    device: str | None = None,
    results: str | Path | None = None,
) -> list[Rerun]:
    """Repeat each of `records`, which are objects, files or directories. A failure is logged, and the rest continue.

    The caller supplies what a record cannot hold: the user's data, unregistered classes, and files in settings.
    Nothing is installed: the error for a missing plugin gives the command.
    """
    if not (isinstance(tolerance, Real) and tolerance >= 0):
        raise InputError(f"--tolerance must be a number of at least 0, got {tolerance!r}.")
    settings, layout = check_mapping("settings", settings), check_mapping("layout", layout)
    data_options = {"layout": layout, "names": names, "group": group, "skip_unreadable": skip_unreadable}
    supplied = {"method": method, "protocol": protocol, "benchmark": benchmark, "dataset": data}
    supplied_components = {component for component, value in supplied.items() if value is not None}

    def repeat_run(record: Record, directory: str | Path) -> Record:
        _check_installed_sources(record, supplied_components)
        if not (method or is_registered("methods", record.method)):
            raise InputError(f"Unknown method {record.method!r}. Give its class with --method file.py:Class.")
        # An untrusted record may name an installed method, never a file to run.
        cls = import_method(method or record.method, allow_files=bool(method)).cls
        if any(str(earlier.version) == record.method_version for earlier in cls.earlier_versions):
            raise InputError(
                f"It ran version {record.method_version} of {cls.name}, which version {cls.version} has replaced. "
                "To rerun it, install the release that the record's `versions` names."
            )
        protocol_class = find_protocol(protocol or record.protocol)
        task = _get_task_arguments(record, benchmark, data, data_options)
        # A record omits a setting at its default, which the device's default must not replace.
        defaults = {key: cls.Config.model_fields[key].default for key in cls.Config.device_setting_keys}
        [repeated] = evaluate(
            protocol_class,
            method or cls.name,
            **task,
            split=get_recorded_settings(record, protocol_class),
            validate=record.definition.validation,
            tuning_trials=record.tuning_trials,
            seed=record.seed,
            preset=record.preset,
            settings=defaults | _merge_settings(record, settings),
            device=device,
            results=directory,
            again=True,
        )
        if "data" in task and repeated.split.fingerprint != record.split.fingerprint:
            logger.warning("The split differs from the record's: --data must have the same images, labels and groups.")
        return repeated

    reruns = []
    for item in list_records(records):
        file, original = Path(item.file_name) if isinstance(item, Record) else item, None
        try:
            original = item if isinstance(item, Record) else read_record(item)
            with TemporaryDirectory() as temporary_directory:
                reruns.append(Rerun(file, tolerance, original, repeat_run(original, results or temporary_directory)))
        except Exception as error:
            reruns.append(Rerun(file, tolerance, original, error=_report_error(file, error)))
    return reruns


def list_records(records: Records) -> list[Path | Record]:
    """Replace each directory with its record files."""
    items: list[Path | Record] = []
    for item in [records] if isinstance(records, Record) else list_values(records):
        if isinstance(item, Record):
            items.append(item)
        elif not isinstance(item, str | os.PathLike):
            raise build_type_error("records", item, "records, their files or directories of them")
        elif paths := [path] if (path := expand_user(os.fspath(item))).is_file() else list(list_record_files(path)):
            items += [path for path in paths if path not in items]
        else:
            raise InputError(f"{path} is neither a file nor a directory that holds records.")
    if not items:
        raise InputError("Give at least one record.")
    return items


def list_shared_requirements(records: Records) -> list[str]:
    """The pip requirements of records that all need the same ones, so that no lab's code runs beside another's."""
    requirements_by_file = {}
    for item in list_records(records):
        record = item if isinstance(item, Record) else read_record(item)
        if packages := [source.package for source in record.sources if not source.requirement]:
            raise InputError(f"{record.file_name} names no public source for {', '.join(packages)}.")
        requirements_by_file[record.file_name] = list_requirements(record.sources)
    (first_name, first_requirements), *others = requirements_by_file.items()
    for name, requirements in others:
        if requirements != first_requirements:
            raise InputError(f"{first_name} and {name} need different plugins or commits. Rerun them separately.")
    return first_requirements


def _report_error(file: Path, error: Exception) -> Exception:
    """Log `error`, unless `evaluate` has. Returns the exception of the run itself."""
    if isinstance(error, InputError):
        logger.error(f"{file.name}: {error}")
    elif isinstance(error, RunsFailed):
        return next(iter(error.errors.values()))
    else:
        report_failure(file.name, error)
    return error


def _check_installed_sources(record: Record, supplied_components: set[str]) -> None:
    missing_sources = []
    for source in record.sources:
        if supplied_components.issuperset(source.provides):
            continue
        if not is_installed(source.package):
            missing_sources.append(source)
        elif source.requirement:
            installed = read_source(source.package, source.provides[0]).requirement
            if installed != source.requirement:
                logger.warning(
                    f"The installed {source.package} is {installed or 'a local or modified copy'}, not the record's. "
                    f"To replace it:\n  {format_reinstall_command(source.package, source.requirement)}"
                )
    if packages := [source.package for source in missing_sources if not source.requirement]:
        raise InputError(f"It needs {', '.join(packages)}, which has no public source. Ask the record's author.")
    if missing_sources:
        raise InputError(
            f"It needs {', '.join(source.package for source in missing_sources)}. If you trust that code, install it:\n"
            f"  {format_install_command(list_requirements(missing_sources))}"
        )


def _merge_settings(record: Record, overrides: Mapping[str, Any]) -> dict[str, Any]:
    settings = record.settings | dict(overrides)
    for key, value in settings.items():
        if _FILE_AND_HASH.search(str(value)):
            raise InputError(f"The run read the file {value}. Give your copy with --set {key}=PATH.")
    return settings


def _get_task_arguments(
    record: Record, benchmark: Benchmark | None, data: Any, data_options: dict[str, Any]
) -> dict[str, Any]:
    """The `benchmark` or the `data` argument of `evaluate`."""
    if not record.benchmark.startswith("data:"):
        if data is not None or any(data_options.values()):
            raise InputError(
                f"The run was on the benchmark {record.benchmark}, "
                "so --data, --names, --layout, --group and --skip-unreadable do not apply."
            )
        return {"benchmark": benchmark or record.benchmark}
    definition = record.definition
    if data is None:
        if record.layout is not None or not is_registered("datasets", definition.data):
            raise InputError(f"The run was on its author's data, {record.benchmark[5:]}. Give your copy with --data.")
        data = registry.find_entry("datasets", definition.data).load()()
    dataset: Dataset | None
    if isinstance(data, Dataset):
        dataset = copy(data)
    elif (dataset := find_registered_dataset(data)) is None:
        layout = _merge_layout(record, data_options["layout"], data_options["group"])
        dataset = open_data(data, **data_options | {"layout": layout})
    dataset.template, dataset.mirror = definition.template, definition.mirror
    dataset.suffix = "" if record.pixels == "original" else f"@{record.pixels}"
    dataset.resize = definition.resize or "center_crop"
    return {"data": dataset}


def _merge_layout(record: Record, overrides: Mapping[str, Any], group: str | None) -> dict[str, Any]:
    """The record's layout options, except those that the caller overrides."""
    layout: dict[str, Any] = dict(_VERSION_0_1_LAYOUT if record.layout is None else record.layout)
    if group is not None:
        layout.pop("group", None)
    layout.update(overrides)
    for key, value in layout.items():
        if value is None or (isinstance(value, list) and None in value):
            raise InputError(f"The run's --layout {key} was outside its data. Give your copy with --layout {key}=PATH.")
    return layout


def find_differences(original: Record, repeated: Record) -> dict[str, tuple[Any, Any]]:
    """The (original, repeated) values of every identity or environment field that differs."""

    def flatten_fields(record: Record) -> dict[str, Any]:
        fields = record.model_dump(
            mode="json", include={*Identity.model_fields, "weights", "versions", "device", "precision"}
        )
        fields["split"] = record.split.fingerprint
        fields["sources"] = {source.package: source.requirement for source in record.sources}
        nested = {
            f"{name}.{key}": item
            for name, value in fields.items()
            if isinstance(value, dict)
            for key, item in value.items()
        }
        return {name: value for name, value in fields.items() if not isinstance(value, dict)} | nested

    old, new = flatten_fields(original), flatten_fields(repeated)
    return {name: (old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}
