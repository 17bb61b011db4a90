"""Tables of file names and labels: dialects, label spellings and errors."""

import csv
import shutil
import unicodedata

import openpyxl
import pytest

from data_copies import load_test_dataset, make_photo, save_image
from harness.data.readers import csv_reader, directory
from harness.data.readers.user_data import open_data
from support import write_image_directory

SPLIT = "split --protocol ssl --shots 2 --json --data"
HEADER = ["file", "label"]


@pytest.fixture
def rows(tmp_path):
    """Copies the images of the class directories in tree/ to numbered files in pets/images/."""
    write_image_directory(tmp_path / "tree", ["cat", "dog", "unlabeled"], 4)
    (tmp_path / "pets/images").mkdir(parents=True)
    table_rows = []
    for number, file in enumerate(sorted((tmp_path / "tree").glob("*/*"))):
        shutil.copy(file, tmp_path / "pets" / f"images/{number}.png")
        table_rows.append([f"images/{number}.png", file.parent.name.replace("unlabeled", "")])
    return table_rows


def write_table(path, table, encoding="utf-8", **dialect):
    if path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for row in table:
            workbook.active.append(row)
        for cell in (cell for row in workbook.active for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
        workbook.save(path)
    else:
        with path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows(table)
    return path


def add_header(rows):
    return [HEADER, *rows]


TABLE_VARIANTS = {
    "commas": ("a.csv", add_header, {}),
    "semicolons": ("a.csv", add_header, {"delimiter": ";"}),
    "tabs": ("a.TSV", add_header, {"delimiter": "\t"}),
    "quoted": ("a.csv", add_header, {"delimiter": ";", "quoting": csv.QUOTE_ALL}),
    "BOM and CRLF": ("a.csv", add_header, {"encoding": "utf-8-sig", "lineterminator": "\r\n", "delimiter": ";"}),
    "header case": ("a.csv", lambda rows: [["File Name", "CLASS"], *rows], {"delimiter": ";"}),
    "one known header": ("a.csv", lambda rows: [["image_path", "species"], *rows], {}),
    "other columns": ("a.csv", lambda rows: [["", "label", "by", "file"]] + [[0, b, "x", a] for a, b in rows], {}),
    "spaces": ("a.csv", lambda rows: [[f" {cell} " for cell in row] for row in add_header(rows)], {}),
    "empty rows": ("a.csv", lambda rows: [HEADER, [], *rows[:3], ["", ""], *rows[3:], [], [" "]], {}),
    "short rows": ("a.csv", lambda rows: [list(filter(None, row)) for row in add_header(rows)], {}),
    "exported title": ("a.csv", lambda rows: [["My pets", ""], ["", ""], *add_header(rows)], {}),
    "bare title": ("a.csv", lambda rows: [["My pets"], *add_header(rows)], {"delimiter": ";"}),
    "bare title with tabs": ("a.tsv", lambda rows: [["Pets"], [], *add_header(rows)], {"delimiter": "\t"}),
    "separator line": ("a.csv", lambda rows: [["sep=", ""], *add_header(rows)], {"delimiter": ";"}),
    "empty first line": ("a.csv", lambda rows: [[], *add_header(rows)], {}),
    "backslashes": ("a.csv", lambda rows: add_header([".\\" + a.replace("/", "\\"), b] for a, b in rows), {}),
    "no header": ("a.csv", list, {}),
    "no header, label first": ("a.xlsx", lambda rows: [row[::-1] for row in rows], {}),
    "no header, stems": ("a.csv", lambda rows: [[a[7:-4], b] for a, b in rows], {"delimiter": ";"}),
    "excel": ("a.xlsx", add_header, {}),
    "excel with a title": (
        "a.xlsx",
        lambda rows: [[], ["My pets"], [], *([None, *row] for row in add_header(rows))],
        {},
    ),
}


@pytest.mark.parametrize(("name", "build_table", "options"), TABLE_VARIANTS.values(), ids=TABLE_VARIANTS)
def test_table_variant_equals_class_directories(run_cli, tmp_path, rows, name, build_table, options):
    outcome = run_cli(SPLIT, write_table(tmp_path / "pets" / name, build_table(rows), **options))
    expected = run_cli(SPLIT, "tree").json
    assert outcome.json | {"benchmark": ""} == expected | {"benchmark": ""}
    assert "Warning" not in outcome.err


@pytest.mark.parametrize(
    ("name", "content", "expected_text"),
    [
        ("a.csv", "Pets; 2024\nfile,label\nimages/0.png,cat\n", "title"),
        ("a.csv", "Pets\n\nfile,label\nimages/0.png,cat\n,dog\n", "row 5: the label 'dog' has no file name"),
        ("a.csv", "gone.png,cat\nimages/1.png,dog\n", "gone.png (row 1 of a.csv) does not exist"),
        ("a.csv", "x,cat\ny,dog\n", "needs a header"),
        ("a.csv", "file,label\nimages/0.png,cat, big\n", "needs quotes"),
        ("a.csv", "file,label\nimages/0.png,crème\n".encode("cp1252"), "not UTF-8"),
        ("a.tsv", "file\tlabel\nimages/0.png\tcat\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", "file;label;weight, kg\nimages/0.png;cat;4\n", "must hold no comma"),
        ("a.csv", "file;label;weight, kg;length\nimages/0.png;cat;4,5;0,4\n", "must hold no comma"),
        ("a.csv", "", "empty"),
        ("a.csv", "file,label\nimages/0.png,\n", "No row"),
        ("a.csv", "file,label\nimages/0.png,cat\n,dog\n", "row 3: the label 'dog' has no file name"),
        ("a.csv", "file,label,split\nimages/0.png,cat,later\n", "row 2: the split is 'later'"),
        ("a.csv", "file,label,split\nimages/0.png,cat,\nimages/4.png,dog,test\n", "'dog' (1 images)"),
        ("a.csv", "file,label\nimages/0.png,cat\nimages/1.png,cat\n", "only 'cat', with 2 images"),
        ("a.xlsx", "file,label\n", "not a .xlsx file"),
        ("a.xls", "", "Save it as .xlsx"),
    ],
)
def test_malformed_table_error_names_the_cause(run_cli, tmp_path, rows, name, content, expected_text):
    (tmp_path / "pets" / name).write_bytes(content.encode() if isinstance(content, str) else content)
    outcome = run_cli(SPLIT, f"pets/{name}")
    assert outcome.code == 2
    assert expected_text in outcome.err


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize(
    "labels",
    [
        ["007", "7"],
        ["-1", "1"],
        ["-2", "-1", "0", "1"],
        ["0.0", "1.0"],
        ["1.1", "1.10"],
        ["A", "B", "a", "b"],
        ["NA", "None", "null", "nan", "1.0", "=1+1", "a, b", "猫", "crème"],
    ],
)
def test_distinct_labels_are_preserved(tmp_path, name, labels):
    table_rows = [
        [save_image(make_photo(8, 8, seed), tmp_path / f"{seed}.png").name, unicodedata.normalize("NFD", label)]
        for seed, label in enumerate(labels * 2)
    ]
    data = load_test_dataset(open_data(write_table(tmp_path / name, add_header(table_rows))))
    assert data.catalog.classes == tuple(sorted(labels))
    class_by_path = {
        path: data.catalog.classes[label] for path, label in zip(data.paths, data.catalog.labels, strict=True)
    }
    assert class_by_path == {str(tmp_path / f"{seed}.png"): label for seed, label in enumerate(labels * 2)}


def test_integer_labels_in_workbook_do_not_become_floats(tmp_path, rows):
    numeric_rows = [[file, {"cat": 1, "dog": 2}.get(label)] for file, label in rows]
    assert load_test_dataset(
        open_data(write_table(tmp_path / "pets/a.xlsx", add_header(numeric_rows)))
    ).catalog.classes == ("1", "2")


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_missing_files_are_named_with_their_rows_and_can_be_skipped(run_cli, tmp_path, rows, name):
    table = write_table(tmp_path / "pets" / name, [HEADER, [], ["gone.png", "cat"], *rows, ["images/lost.png", ""]])
    refused, skipped_outcome = run_cli(SPLIT, table), run_cli(SPLIT, table, "--skip-unreadable")
    assert refused.code == 2
    assert skipped_outcome.json["fingerprint"] == run_cli(SPLIT, "tree").json["fingerprint"]
    for outcome in (refused, skipped_outcome):
        assert f"gone.png (row 3 of {name})" in outcome.err
        assert f"lost.png (row 16 of {name})" in outcome.err


@pytest.mark.parametrize("parts", [("train", "Test"), ("", "val"), ("val", "test")])
def test_split_column_equals_part_directories(run_cli, tmp_path, parts):
    files = [
        (file, part)
        for seed, (name, part) in enumerate(zip(["train", "test"], parts, strict=True))
        for file in write_image_directory(tmp_path / "tree" / name, ["cat", "dog"], 3, seed=seed).glob("*/*")
    ]
    table = write_table(
        tmp_path / "a.csv", [[*HEADER, "Split"], *([file, file.parent.name, part] for file, part in files)]
    )
    assert run_cli(SPLIT, table).json["fingerprint"] == run_cli(SPLIT, "tree").json["fingerprint"]


@pytest.mark.parametrize("is_flat", [False, True])
def test_images_without_a_row_are_unlabeled_in_directory(run_cli, tmp_path, rows, is_flat):
    root = tmp_path / "pets" / ("images" if is_flat else "")
    table = write_table(root / "a.csv", add_header([a.removeprefix("images/" * is_flat), b] for a, b in rows if b))
    (root / "~$a.xlsx").touch()
    (root / "predictions.csv").write_text("file,class,confidence\r\n")
    assert run_cli(SPLIT, root).json["fingerprint"] == run_cli(SPLIT, "tree").json["fingerprint"]
    table_outcome = run_cli(SPLIT, table)
    assert sum(table_outcome.json["counts"].values()) == 8
    assert "4 images, such as" in table_outcome.err
    write_table(root / "b.csv", add_header(rows))
    refused = run_cli(SPLIT, root)
    assert (refused.code, "several tables: a.csv, b.csv" in refused.err) == (2, True)


@pytest.mark.parametrize("train_directory_name", ["", "train"])
def test_class_directories_take_precedence_over_unrelated_table(run_cli, tmp_path, train_directory_name):
    write_image_directory(tmp_path / "tree" / train_directory_name, ["bus", "train"], 4)
    write_table(tmp_path / "tree/notes.csv", [["anything"]])
    outcome = run_cli(SPLIT, "tree")
    assert outcome.json["classes"] == ["bus", "train"]
    assert "To use notes.csv instead" in outcome.err


def test_edited_labels_invalidate_cache_and_conflicts_are_reported(run_cli, tmp_path, rows):
    assert run_cli(SPLIT, write_table(tmp_path / "pets/a.csv", add_header(rows))).json["classes"] == ["cat", "dog"]
    edited = [[file, label or "emu"] for file, label in rows] + [["images/0.png", "dog"]]
    outcome = run_cli(SPLIT, write_table(tmp_path / "pets/a.csv", add_header(edited)))
    assert outcome.json["classes"] == ["cat", "dog", "emu"]
    assert "labeled both 'cat' and 'dog'" in outcome.err


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("0 1 -1", "0 1 _"),
        ("0.0 1.0 nan -1.0", "0 1 _ _"),
        ("0 0.0 1.0", "0 0 1"),
        ("1 2 NA ? -", "1 2 _ _ _"),
        ("x-ray x-ray X-ray ct", "x-ray x-ray x-ray ct"),
        ("-1 1 NaN", "-1 1 _"),
        ("cat dog nan -1 Unlabeled <NA>", "cat dog _ _ _ _"),
        ("cat cat. ｃａｔ cat\u200b cat\0 dog", "cat cat cat cat cat dog"),
        ("cat Cat DOG Dog Dog", "cat cat Dog Dog Dog"),
    ],
)
def test_label_spellings_are_merged_and_missing_markers_are_unlabeled(tmp_path, labels, expected):
    files = [save_image(make_photo(8, 8, seed), tmp_path / f"{seed}.png") for seed in range(2 * len(labels.split()))]
    table = write_table(tmp_path / "a.csv", add_header(zip(files, labels.split() * 2, strict=True)))
    data = load_test_dataset(open_data(table))
    actual = {
        path: [*data.catalog.classes, "_"][label] for path, label in zip(data.paths, data.catalog.labels, strict=True)
    }
    assert [actual[str(file)] for file in files] == expected.split() * 2
    assert open_data(table, layout={"exact_labels": True}).read().classes == sorted(set(labels.split()))


def test_merged_label_cell_labels_all_its_rows(run_cli, tmp_path, rows):
    path = write_table(tmp_path / "pets/a.xlsx", [["My pets"], [], *add_header(rows)])
    workbook = openpyxl.load_workbook(path)
    for cell_range in ("A1:B1", "B4:B7", "B8:C11", "B12:B20"):
        workbook.active.merge_cells(cell_range)
    workbook.save(path)
    assert run_cli(SPLIT, path).json["fingerprint"] == run_cli(SPLIT, "tree").json["fingerprint"]


def test_workbook_with_a_sheet_for_each_part_is_refused(run_cli, tmp_path, rows):
    workbook = openpyxl.load_workbook(write_table(tmp_path / "pets/a.xlsx", add_header(rows)))
    workbook.active.title = "Train"
    workbook.copy_worksheet(workbook.active).title = "test set"
    workbook.save(tmp_path / "pets/a.xlsx")
    outcome = run_cli(SPLIT, "pets")
    assert (outcome.code, "a sheet for each part (Train, test set)" in outcome.err) == (2, True)


def test_limits_are_checked_before_image_lookup(run_cli, tmp_path, monkeypatch):
    table = add_header([f"{number}.png", number] for number in range(directory.MAX_CLASSES + 1))
    outcome = run_cli(SPLIT, write_table(tmp_path / "many.csv", table))
    assert (outcome.code, "10,001 classes; the limit is 10,000" in outcome.err) == (2, True)
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(csv_reader.MAX_TABLE_BYTES + 1)
    assert "limit of 256 MiB" in run_cli(SPLIT, "large.csv").err
    workbook_path = write_table(tmp_path / "packed.xlsx", add_header([["a" * 30_000, "b"]]))
    monkeypatch.setattr(csv_reader, "MAX_TABLE_BYTES", workbook_path.stat().st_size)
    assert "more than the limit" in run_cli(SPLIT, workbook_path).err
