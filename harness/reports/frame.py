"""Records as a tidy pandas data frame."""

from typing import Any

lazy import pandas as pd

from harness.reports.selection import Results, load_verified_records
from harness.results.record import Record

COLUMN_TYPES = {
    **dict.fromkeys(["protocol", "benchmark", "pixels"], "str"),
    "shots": "Int64",
    "validation": "bool",
    **dict.fromkeys(["method", "method_version", "preset"], "str"),
    **dict.fromkeys(["seed", "attempt"], "int64"),
    "headline": "str",
    "score": "float64",
    "tuning_trials": "Int64",
    "has_random_weights": "bool",
    "labels_used": "int64",
    "seconds": "float64",
    "device": "str",
    "finished": "datetime64[us, UTC]",
    **dict.fromkeys(["fingerprint", "source_hash", "file_name"], "str"),
}
SORT_COLUMNS = ["protocol", "benchmark", "shots", "validation", "method", "seed", "attempt", "file_name"]


def load_results_frame(results_directory: Results) -> pd.DataFrame:
    """One row for each run, with the columns of `COLUMN_TYPES`, then `metrics.*`, `settings.*` and `split.*`.

    It includes validation runs and repeated attempts. A record that was edited is skipped with a warning.
    """
    rows = list(map(_flatten_record, load_verified_records(results_directory)))
    other_columns = sorted({name for row in rows for name in row} - COLUMN_TYPES.keys())
    frame = pd.DataFrame(rows, columns=[*COLUMN_TYPES, *other_columns]).astype(COLUMN_TYPES)
    return frame.sort_values(SORT_COLUMNS, ignore_index=True)


def _flatten_record(record: Record) -> dict[str, Any]:
    row: dict[str, Any] = {
        "shots": record.definition.settings.get("shots"),
        "validation": record.definition.validation,
        "has_random_weights": None in record.weights.values(),
        "fingerprint": record.split.fingerprint,
    }
    row |= {name: getattr(record, name) for name in COLUMN_TYPES if name not in row}
    split_settings = {name: value for name, value in record.definition.settings.items() if name != "shots"}
    for prefix, values in {"metrics": record.metrics, "settings": record.settings, "split": split_settings}.items():
        row |= {f"{prefix}.{name}": value for name, value in values.items()}
    return row
