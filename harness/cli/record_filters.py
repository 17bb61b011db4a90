"""The options with which `table` and `plot` select records."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Results = Annotated[Path, Argument(metavar="RESULTS", help="A directory of records.")]
Names = Annotated[list[str] | None, Option(metavar="NAME", help="Only these; * is a wildcard. Repeat for several.")]
Integers = Annotated[list[int] | None, Option(metavar="N", help="Only these. Repeat for several.")]
Validation = Annotated[bool, Option("--validation", help="Show validation scores in place of test scores.")]
