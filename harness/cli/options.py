"""Options that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from harness.utils.errors import InputError
lazy from harness.api.dataset import Dataset
lazy from harness.data.readers.class_names import read_class_names
lazy from harness.data.readers.user_data import open_data
lazy from harness.runner.benchmark_lookup import find_registered_dataset

_FILE_OPTIONS = "--names, --template, --layout, --group, --mirror, --no-mirror and --skip-unreadable"

Protocol = Annotated[str, Option(metavar="NAME", help="ssl, ossl, owssl or ltssl; see `harness list protocols`.")]
Benchmark = Annotated[
    str | None, Option(metavar="NAME", help="See `harness list benchmarks`; may end in @jpeg75. Default: digits.")
]
Data = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="Your class directories, table of labels, Parquet files or hf:OWNER/NAME; or, if no path has that name, "
        "a data set from `harness list datasets`.",
    ),
]
Shots = Annotated[int | None, Option(metavar="K", help="Labels per class. Default: the benchmark's, or 4 with --data.")]
RepeatedShots = Annotated[
    list[int] | None,
    Option(metavar="K", help="Labels per class. Repeat for several. Default: the benchmark's, or 4 with --data."),
]
Split = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="Change a setting of the protocol, such as known=5.")
]
Validate = Annotated[
    bool, Option("--validate", help="Score on images held out of the training part, in place of the test part.")
]
Names = Annotated[
    Path | None,
    Option(exists=True, dir_okay=False, help="For your images: words for prompts, in lines of `directory = words`."),
]
Template = Annotated[str | None, Option(help="For your images: the prompt. Default: 'a photo of a {}.'")]
Mirror = Annotated[
    bool | None,
    Option(
        "--mirror/--no-mirror",
        help="For your images: whether methods may flip them left to right. Default: no.",
        show_default=False,
    ),
]
Group = Annotated[
    str | None,
    Option(
        metavar="COLUMN",
        help="For your images: the groups that a split never divides, as a column, `subdirectories` or "
        "`none`. Default: a column such as patient_id.",
    ),
]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="For your images: leave out damaged or missing files.")
]
Layout = Annotated[
    list[str] | None,
    Option(
        metavar="KEY=VALUE",
        help="For your tables: override what is inferred, with table=FILE, file=COLUMN, label=COLUMN, "
        "part=COLUMN, images=DIRECTORY, exact_labels=true or exact_copies=true. Repeat for several.",
    ),
]
Seeds = Annotated[list[int] | None, Option(metavar="N", help="Repeat for several. Default: the benchmark's, 0 1 2.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting; METHOD.KEY=VALUE changes one method's alone."),
]
Log = Annotated[
    list[str] | None,
    Option(metavar="TRACKER", help="Stream logged values and metrics to tensorboard, or see `harness list trackers`."),
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: CUDA when present.")]
ModelMethod = Annotated[str | None, Option(metavar="FILE.py:CLASS", help="The model's method, if it is not installed.")]
AllowChangedCode = Annotated[
    bool, Option("--allow-changed-code", help="Open the model although its method's code has been edited.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]


def open_user_data(
    data: str | None,
    names: Path | None,
    template: str | None,
    mirror: bool | None,
    skip_unreadable: bool,
    layout: list[str] | None = None,
    group: str | None = None,
) -> Dataset | None:
    has_file_options = names or template or mirror is not None or skip_unreadable or layout or group
    if data is None:
        if has_file_options:
            raise InputError(f"{_FILE_OPTIONS} go with --data.")
        return None
    if dataset := find_registered_dataset(data):
        if has_file_options:
            raise InputError(f"{_FILE_OPTIONS} apply to your own files, and {data} is a registered data set.")
        return dataset
    options: dict[str, Any] = {"template": template} if template else {}
    return open_data(
        data,
        layout=parse_layout_options(layout),
        names=names and read_class_names(names),
        group=group,
        mirror=bool(mirror),
        skip_unreadable=skip_unreadable,
        **options,
    )


def parse_layout_options(assignments: list[str] | None) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for assignment in assignments or []:
        key, _, value = assignment.partition("=")
        if not value:
            raise InputError(f"--layout takes KEY=VALUE, such as label=breed; got {assignment!r}.")
        values.setdefault(key, []).append(value)
    return values


def print_json(value: object) -> None:
    print(json.dumps(value))
