"""A round's files. A table that the user has edited is never written again."""

from collections.abc import Sequence
from pathlib import Path

from harness.data.readers.spreadsheet import write_csv
from harness.data.readers.suggestion_tables import (
    COLUMNS,
    STEM_PREFIX,
    SuggestionTable,
    list_round_files,
    parse_round_number,
)
from harness.utils.output_files import is_replaceable, open_output

OUTPUT_KIND = "suggestions"
# The argument that relocates the files, for error messages.
LOCATION_OPTION = "DIRECTORY"


def get_round_paths(directory: Path, round_number: int) -> tuple[Path, Path]:
    """The table and the contact sheet."""
    return directory / f"{STEM_PREFIX}{round_number}.csv", directory / f"{STEM_PREFIX}{round_number}.html"


def choose_round_number(directory: Path) -> int:
    """The last round's number if its files are still as they were written, and otherwise the next."""
    if not (files := list_round_files(directory)):
        return 1
    last_number = max(files)
    own_paths = get_round_paths(directory, last_number)
    is_unedited = all(path in own_paths and is_replaceable(path, OUTPUT_KIND) for path in files[last_number])
    return last_number if is_unedited else last_number + 1


def list_skipped_files(tables: Sequence[SuggestionTable], unlabeled: Sequence[str]) -> set[str]:
    """The images whose rows were left empty in a round that has labels."""
    filled_rounds = {parse_round_number(table.name) for table in tables if table.rows}
    filled_tables = [table for table in tables if parse_round_number(table.name) in filled_rounds]
    return {file for table in filled_tables for file in table.suggested_files}.intersection(unlabeled)


def write_round(table_path: Path, sheet_path: Path, names: Sequence[str], contact_sheet: str) -> None:
    # Nested, so that the contact sheet is not replaced if the table has been edited in the meantime.
    with (
        open_output(sheet_path, OUTPUT_KIND, LOCATION_OPTION) as sheet_file,
        open_output(table_path, OUTPUT_KIND, LOCATION_OPTION) as table_file,
    ):
        write_csv(table_file, COLUMNS, [(number, name, "") for number, name in enumerate(names, 1)], force_bom=True)
        sheet_file.write(contact_sheet.encode())
