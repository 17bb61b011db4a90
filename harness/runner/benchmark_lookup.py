"""From the user's `protocol`, `benchmark`, `data`, `shots` and `split` to the objects that they name."""

from collections.abc import Mapping
from functools import cache
from os.path import lexists
from typing import Any

from harness.api import registry
from harness.api.benchmark import Benchmark
from harness.api.dataset import Dataset
from harness.api.protocol import Protocol
from harness.api.settings import Config, validate_settings
from harness.data.readers.user_data import open_data
from harness.results.record import Record
from harness.runner.arguments import build_type_error, check_integer, check_mapping
from harness.runner.method_loading import MethodSource, compute_source_hash
from harness.utils.errors import InputError
from harness.utils.files import expand_user, hash_json

_BUDGET_KEYS = {"shots", "share"}


def find_protocol(protocol: str | type[Protocol]) -> type[Protocol]:
    if isinstance(protocol, str):
        return registry.find_entry("protocols", protocol).load()
    if not (isinstance(protocol, type) and issubclass(protocol, Protocol)):
        raise build_type_error("protocol", protocol, "a name or a subclass of harness.Protocol")
    has_name = isinstance(getattr(protocol, "name", None), str)
    if missing_names := sorted(protocol.__abstractmethods__) + ([] if has_name else ["name"]):
        raise InputError(f"{protocol.__name__} must define {' and '.join(missing_names)}.")
    if not (isinstance(protocol.Config, type) and issubclass(protocol.Config, Config)):
        raise InputError(f"{protocol.__name__}.Config must be a subclass of harness.Config.")
    if is_registered("protocols", protocol.name) and find_protocol(protocol.name) is not protocol:
        raise InputError(f"{protocol.name!r} is a registered protocol. Give {protocol.__name__} another `name`.")
    return protocol


def is_registered(kind: registry.Kind, name: str) -> bool:
    return any(entry.name == name for entry in registry.list_entries(kind))


def get_protocol_version(cls: type[Protocol]) -> str:
    """An unregistered class's version includes a hash of its code, so that an edit invalidates its records."""
    if is_registered("protocols", cls.name):
        return str(cls.version)
    attributes = repr([item for item in vars(cls).items() if not item[0].startswith("_")])
    return f"{cls.version}+{_hash_protocol_code(cls, attributes)[:12]}"


@cache
def _hash_protocol_code(cls: type, attributes: str) -> str:
    """Cached, because a class without a source file, as in a notebook, gets a new random hash from each call."""
    return compute_source_hash(MethodSource(cls))


def find_benchmark(benchmark: str | Benchmark | None, protocol_class: type[Protocol]) -> tuple[Benchmark, str]:
    """The benchmark, and the pixel variant that follows its name."""
    if isinstance(benchmark, Benchmark):
        return _check_benchmark(benchmark, protocol_class.name), ""
    if not isinstance(benchmark, str | None):
        raise build_type_error("benchmark", benchmark, "a name or a harness.Benchmark")
    if not is_registered("protocols", protocol_class.name):
        raise InputError(
            f"The protocol {protocol_class.name} is not registered, so it has no named benchmarks. "
            'Pass data, such as data="digits", or a harness.Benchmark.'
        )
    name, separator, suffix = (benchmark or "").partition("@")
    entry = registry.find_entry("benchmarks", name or protocol_class.default_benchmark, protocol_class.name)
    return entry.item, separator + suffix


def _check_benchmark(benchmark: Benchmark, protocol_name: str) -> Benchmark:
    if benchmark.protocol != protocol_name:
        raise InputError(
            f"The benchmark {benchmark.name!r} has protocol={benchmark.protocol!r}, not {protocol_name!r}."
        )
    namesakes = [
        entry.item
        for entry in registry.list_entries("benchmarks")
        if (entry.name, entry.item.protocol) == (benchmark.name, protocol_name)
    ]
    if benchmark in namesakes:
        return benchmark
    if namesakes:
        raise InputError(
            f"{benchmark.name!r} is a registered benchmark with another definition. Give yours another `name`, "
            "or pass the name and change its settings with `shots` and `split`."
        )
    if "@" in benchmark.name or ":" in benchmark.name:
        raise InputError(f"A benchmark's name cannot contain '@' or ':', got {benchmark.name!r}.")
    # These fields change a record, and are not in its key.
    if scoring_fields := benchmark.model_dump(include={"headline", "pool_data_is_foreign"}, exclude_defaults=True):
        return benchmark.model_copy(update={"version": f"{benchmark.version}+{hash_json(scoring_fields)[:12]}"})
    return benchmark


def find_registered_dataset(data: object) -> Dataset | None:
    """The data set that `data` names, with an optional pixel variant. An existing path takes precedence."""
    if not isinstance(data, str):
        return None
    name, separator, suffix = data.partition("@")
    if not is_registered("datasets", name) or lexists(expand_user(data)) or lexists(expand_user(name)):
        return None
    dataset: Dataset = registry.find_entry("datasets", name).load()()
    dataset.suffix = separator + suffix
    return dataset


def open_dataset(data: Any) -> Dataset:
    return data if isinstance(data, Dataset) else find_registered_dataset(data) or open_data(data)


def get_recorded_settings(record: Record, protocol_class: type[Protocol]) -> dict[str, Any]:
    """All settings of a record's protocol, including those that it omits because they have their default."""
    return dict(validate_settings(protocol_class.Config, record.definition.settings, f"the protocol {record.protocol}"))


def override_settings(
    settings: Mapping[str, Any], shots: int | None, split: Mapping[str, Any] | None
) -> dict[str, Any]:
    """A protocol's `settings` with the user's values. `shots` and `share` are alternatives: each replaces both."""
    overrides = check_mapping("split", split)
    if shots is not None:
        shots = check_integer("shots", shots)
        if str(overrides.get("shots", shots)) != str(shots):
            raise InputError(f"--shots {shots} contradicts --split shots={overrides['shots']}. Give one of them.")
        overrides["shots"] = shots
    replaced_keys = _BUDGET_KEYS if _BUDGET_KEYS & overrides.keys() else set()
    return {key: value for key, value in settings.items() if key not in replaced_keys} | overrides
