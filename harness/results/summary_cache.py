"""The verified records of a results directory, without their large fields, cached so that each is parsed once."""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json

from harness.api import registry
from harness.results.record import FILE_NAME, Confusion, Record
from harness.results.record_checks import read_verified_record
from harness.utils.errors import InputError, WriteError
from harness.utils.files import DISTRIBUTION_NAME, hash_json, write_atomically
from harness.utils.logging import logger

CACHE_PATH = Path(".partial", "summaries.json")
FORMAT = 1
TIMESTAMP_RESOLUTION_SECONDS = 2
"""A file that changed more recently could change again with the same timestamps, so it is parsed again next time."""
_OMITTED_FIELDS: dict[str, Any] = {
    "notes": {},
    "curves": {},
    "curve_steps": {},
    "calibration": None,
    "outlier_detection": None,
}
_FIELD_NAMES = [name for name in Record.model_fields if name not in _OMITTED_FIELDS]
_EMPTY_CONFUSION = Confusion(shape=(1, 1), cells=[])


class _Cache(BaseModel):
    layout: str = ""
    protocol_versions: dict[str, str | None] = {}
    """Of the installed protocols that verified the records."""
    values: list[str] = []
    """Each distinct field value as JSON. Records share most of theirs."""
    files: dict[str, tuple[str, list[int] | str]] = {}
    """By file name: its stat signature, and either an index into `values` for each field, or why it is ignored."""

    def find_value_indices(self, file_name: str, signature: str) -> list[int] | None:
        cached_signature, entry = self.files.get(file_name, ("", ""))
        return entry if signature and signature == cached_signature and isinstance(entry, list) else None


def read_record_summaries(directory: Path) -> list[Record]:
    """The intact records, for tables. An edited one is skipped with a warning.

    They lack curves, notes and bins, and their `confusions` can only be compared with those of other summaries.
    """
    summaries = update_summary_cache(directory)
    annotations: dict[str, Any] = {name: Record.model_fields[name].annotation for name in _FIELD_NAMES}
    adapters = {name: TypeAdapter(annotation) for name, annotation in annotations.items()}
    parse_value = cache(lambda name, index: adapters[name].validate_json(summaries.values[index]))
    shared_state = Record.model_construct().__getstate__()
    records = []
    for _, entry in summaries.files.values():
        if isinstance(entry, str):
            logger.warning(entry)
        else:
            fields = {name: parse_value(name, index) for name, index in zip(_FIELD_NAMES, entry, strict=True)}
            # As in unpickling, which is several times faster than `model_construct`.
            records.append(record := Record.__new__(Record))
            record.__setstate__(shared_state | {"__dict__": fields | _OMITTED_FIELDS})
    return records


def read_cached_fields(directory: Path, field_names: Iterable[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name of each record file that is unchanged since it was cached, with the JSON values of `field_names`."""
    cached, columns = _read_cache(directory), {name: _FIELD_NAMES.index(name) for name in field_names}
    parse_value = cache(lambda index: json.loads(cached.values[index]))
    for file_name, signature in _list_signatures(directory) if cached.files else ():
        if indices := cached.find_value_indices(file_name, signature):
            yield file_name, {name: parse_value(indices[column]) for name, column in columns.items()}


def update_summary_cache(directory: Path) -> _Cache:
    """Parse and verify the files that are new or have changed."""
    cached = _read_cache(directory)
    updated = _Cache(layout=_compute_layout(), protocol_versions=cached.protocol_versions)
    value_indices: dict[str, int] = {}
    for name, signature in _list_signatures(directory):
        try:
            if indices := cached.find_value_indices(name, signature):
                values = [cached.values[index] for index in indices]
            else:
                record = read_verified_record(directory / name)
                values = _serialize_fields(record)
                if record.protocol not in updated.protocol_versions:
                    updated.protocol_versions[record.protocol] = _find_protocol_version(record.protocol)
        except InputError as error:
            updated.files[name] = "", str(error)
        else:
            updated.files[name] = signature, [value_indices.setdefault(value, len(value_indices)) for value in values]
    updated.values = list(value_indices)
    if updated.files != cached.files or updated.values != cached.values:
        with suppress(WriteError), write_atomically(directory / CACHE_PATH) as temporary_path:
            temporary_path.write_bytes(to_json(updated))
    return updated


def _read_cache(directory: Path) -> _Cache:
    with suppress(OSError, ValueError):
        cached = _Cache.model_validate_json((directory / CACHE_PATH).read_bytes())
        protocol_versions = {name: _find_protocol_version(name) for name in cached.protocol_versions}
        if (cached.layout, cached.protocol_versions) == (_compute_layout(), protocol_versions):
            return cached
    return _Cache()


def _compute_layout() -> str:
    return hash_json([FORMAT, version(DISTRIBUTION_NAME), _FIELD_NAMES])


def _find_protocol_version(name: str) -> str | None:
    try:
        return str(registry.find_entry("protocols", name).load().version)
    except InputError:
        return None


def _list_signatures(directory: Path) -> Iterator[tuple[str, str]]:
    """Each record's file name and stat signature, which is empty for a file that has just changed."""
    for name in sorted(filter(FILE_NAME.fullmatch, os.listdir(directory))):
        with suppress(FileNotFoundError):
            stat = os.stat(os.path.join(directory, name))
            is_recent = time.time() - stat.st_ctime < TIMESTAMP_RESOLUTION_SECONDS
            yield name, "" if is_recent else f"{stat.st_size} {stat.st_ino} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _serialize_fields(record: Record) -> list[str]:
    digest = hashlib.sha256(to_json(sorted(record.confusions.items()))).hexdigest()[:32]
    fields = vars(record) | {"confusions": {digest: _EMPTY_CONFUSION}}
    return [to_json(fields[name]).decode() for name in _FIELD_NAMES]
