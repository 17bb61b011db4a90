import json
import os
import re
import shutil
from datetime import timedelta
from pathlib import Path
from xml.etree import ElementTree

import pytest
from scipy.stats import ttest_rel

import harness
from harness.results.bundled_records import read_bundled_records
from harness.results.ranking import build_tables
from support import NearestMean, add_source, write_image_directory

ROOT = Path(__file__).parents[2]
CLIP_ADVANTAGES = harness.Advantages(pretrained=True, unlabeled=False)
NO_ANSWER = "None from small or changed presets"


@pytest.fixture(scope="module")
def records_by_protocol(tmp_path_factory):
    directory = tmp_path_factory.mktemp("measured")
    return {
        protocol: list(map(add_source, harness.evaluate(protocol, NearestMean, results=directory)))
        for protocol in ("ssl", "owssl")
    }


@pytest.fixture
def leaderboard(records_by_protocol, tmp_path):
    for record in [*records_by_protocol["ssl"], *records_by_protocol["owssl"]]:
        record.write(tmp_path / "leaderboard" / "results")
    return tmp_path / "leaderboard"


def copy_records(records, method, scores, **fields):
    """Copies of `records` with the given method name, scores and fields."""
    return [
        record.model_copy(update={"method": method, "metrics": {record.headline: score}, **fields})
        for record, score in zip(records, scores, strict=False)
    ]


def render_pages(run_cli, leaderboard, *rows):
    for record in (record for row in rows for record in row):
        record.write(leaderboard / "results")
    assert run_cli("leaderboard").code == 0
    return {
        path.relative_to(leaderboard).as_posix(): path.read_text()
        for path in [*leaderboard.glob("*.md"), *leaderboard.glob("*/*.svg")]
    }


def find_row_cells(page, text):
    [row] = [page_line for page_line in page.splitlines() if text in page_line and page_line.startswith("|")]
    return [cell.strip() for cell in row.strip("|").split("|")]


def test_pages_link_to_existing_files_and_render_deterministically(run_cli, leaderboard):
    shutil.copy(ROOT / "leaderboard" / "published.toml", leaderboard)
    pages = render_pages(run_cli, leaderboard)
    assert {"README.md", "ssl.md", "owssl.md", "plots/ssl-digits-original-pixels.svg"} <= set(pages)
    links = [link for name, page in pages.items() if name.endswith(".md") for link in re.findall(r"\]\((.*?)\)", page)]
    assert len(links) > 10
    assert {link for link in links if not (leaderboard / link).is_file()} == {
        f"https://github.com/lab/plugin/tree/{'a' * 40}"
    }
    assert "nearest_mean from github.com/lab/plugin (quick)" in "".join(
        ElementTree.parse(leaderboard / "plots/ssl-digits-original-pixels.svg").getroot().itertext()
    )
    measured_section, quoted_section = pages["ssl.md"].split("## Quoted from papers")
    assert "86.19" in quoted_section
    assert "86.19" not in measured_section + pages["README.md"]
    assert render_pages(run_cli, leaderboard) == pages


def test_rendering_removes_obsolete_pages_and_preserves_user_files(run_cli, leaderboard, records_by_protocol):
    render_pages(run_cli, leaderboard)
    (leaderboard / "notes.md").write_text("user content")
    for record in records_by_protocol["owssl"]:
        (leaderboard / "results" / record.file_name).unlink()
    assert set(render_pages(run_cli, leaderboard)) == {
        "README.md",
        "notes.md",
        "ssl.md",
        "plots/ssl-digits-original-pixels.svg",
    }
    (leaderboard / "README.md").write_text("user content")
    assert run_cli("leaderboard").code == 2
    assert (leaderboard / "README.md").read_text() == "user content"


@pytest.mark.parametrize("scores", [(95, 96, 98), (91, 99, 93), (90.5, 91.9, 92.6), (90.5, 91.6, 92.4), (80, 81, 83)])
def test_leader_requires_significant_paired_t_test(records_by_protocol, scores):
    [table] = build_tables(
        copy_records(records_by_protocol["ssl"], "a", scores)
        + copy_records(records_by_protocol["ssl"], "b", (90, 91, 92))
    )
    test = ttest_rel(scores, (90, 91, 92))
    assert (table.leader and table.leader.first_record.method) == (
        ("a" if test.statistic > 0 else "b") if test.pvalue < 0.05 else None
    )


def test_row_with_missing_seed_is_shown_but_not_ranked(run_cli, leaderboard, records_by_protocol):
    pages = render_pages(
        run_cli,
        leaderboard,
        copy_records(records_by_protocol["ssl"], "partial", (99, 99)),
        copy_records(records_by_protocol["ssl"], "complete", (95, 96, 97)),
    )
    assert [find_row_cells(pages["ssl.md"], name)[0] for name in ("partial", "complete", "nearest_mean")] == [
        "",
        "1 ▲",
        "2",
    ]
    assert "partial" not in pages["README.md"]
    overall = pages["README.md"].split("## Overall")[1]
    assert find_row_cells(overall, "nearest_mean")[-1] == "1.00"
    assert "complete" not in overall, "it has no owssl row"


@pytest.mark.parametrize(
    ("scores", "fields", "answer"),
    [
        ((95, 96, 97), {}, "**Pre-trained model leads**"),
        ((10, 12, 11), {}, "**Unlabeled data leads**"),
        ((60, 99, 80), {}, "**Too close to call**"),
        ((95, 96, 97), {"paper_settings": False}, NO_ANSWER),
        ((95, 96, 97), {"paper_settings": False, "preset": "short"}, NO_ANSWER),
        ((95, 96, 97), {"paper_settings": False, "preset": "paper", "changed": {"steps": 5}}, NO_ANSWER),
        ((95, 96), {}, "None yet: it takes a ranked row of each kind"),
    ],
)
def test_overview_names_leading_approach(run_cli, leaderboard, records_by_protocol, scores, fields, answer):
    pages = render_pages(
        run_cli,
        leaderboard,
        copy_records(records_by_protocol["ssl"], "clip", scores, advantages=CLIP_ADVANTAGES, **fields),
    )
    assert find_row_cells(pages["README.md"].split("## [owssl]")[0], "digits")[1] == answer


def test_overview_distinguishes_not_run_from_not_ranked(run_cli, leaderboard, records_by_protocol):
    pages = render_pages(
        run_cli, leaderboard, copy_records(records_by_protocol["ssl"], "clip", (95,), advantages=CLIP_ADVANTAGES)
    )
    labels_only, pool, pretrained, both = find_row_cells(pages["README.md"].split("## [owssl]")[0], "digits")[2:]
    assert (labels_only, pretrained, both) == ("not run", "not ranked", "not run")
    assert "nearest_mean" in pool


def test_overall_ranks_merge_default_presets_and_exclude_variants_and_zero_shot_tables(
    run_cli, leaderboard, records_by_protocol
):
    pages = render_pages(
        run_cli,
        leaderboard,
        copy_records(records_by_protocol["ssl"], "other_method", (99, 99, 99)),
        copy_records(records_by_protocol["owssl"], "other_method", (1, 1, 1)),
        copy_records(records_by_protocol["ssl"], "other_method", (1, 1, 1), benchmark="cifar10-250", preset="short"),
        copy_records(records_by_protocol["ssl"], "nearest_mean", (9, 9, 9), benchmark="cifar10-250", preset="short"),
        copy_records(records_by_protocol["ssl"], "other", (50, 50, 50), benchmark="digits@jpeg75", pixels="jpeg75"),
        copy_records(records_by_protocol["ssl"], "zero", (50, 50, 50), benchmark="cifar10-40", labels_used=0),
    )
    overall = pages["README.md"].split("## Overall")[1]
    assert [find_row_cells(overall, name)[1:] for name in ("nearest_mean", "other_method")] == [
        ["default", "1.33"],
        ["default", "1.67"],
    ]
    assert "Over ssl: cifar10-250, ssl: digits, owssl: digits." in overall


def test_reproduced_status_requires_reruns_in_reproduced_directory(run_cli, leaderboard, records_by_protocol):
    def get_status():
        return find_row_cells(render_pages(run_cli, leaderboard)["ssl.md"], "nearest_mean")[-3]

    for record in records_by_protocol["ssl"]:
        assert get_status() == "self-reported"
        record.write(leaderboard / "reproduced")
    assert get_status() == "reproduced"
    for record in copy_records(records_by_protocol["ssl"], "nearest_mean", (10, 10, 10)):
        record.write(leaderboard / "reproduced")
    assert get_status() == "not reproduced: 10.00"


def edit_fields(**fields):
    def apply(leaderboard, record):
        (leaderboard / "results" / record.file_name).unlink()
        edited_record = record.model_copy(
            update={key: value(record) if callable(value) else value for key, value in fields.items()}
        )
        edited_record.write(leaderboard / "results")
        return edited_record.file_name

    return apply


def edit_text(transform):
    def apply(leaderboard, record):
        (path := leaderboard / "results" / record.file_name).write_text(transform(path.read_text()))
        return path.name

    return apply


def drop_seed_1(leaderboard, record):
    [dropped] = [
        other for other in harness.read_records(leaderboard / "results") if (other.protocol, other.seed) == ("ssl", 1)
    ]
    (leaderboard / "results" / dropped.file_name).unlink()
    return record.file_name


def remove_off_diagonal_cells(record):
    confusion = record.confusions["test"]
    return {"test": confusion.model_copy(update={"cells": [cell for cell in confusion.cells if cell[0] == cell[1]]})}


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (edit_fields(metrics={"accuracy": 99.0}), "accuracy is 99.0, but its confusion matrices give"),
        (
            edit_fields(metrics={"accuracy": 100.0}, confusions=remove_off_diagonal_cells),
            "does not count each of the split's images",
        ),
        (drop_seed_1, "seed 1 is missing"),
        (edit_fields(seed=7), "seed 7 is not among"),
        (edit_fields(attempt=2), "attempt 1 is missing"),
        (
            edit_fields(source_hash="0" * 32, finished=lambda record: record.finished + timedelta(days=1)),
            "other code needs a new version",
        ),
        (edit_fields(weights={"ViT": None}, advantages=CLIP_ADVANTAGES), "random weights in ViT"),
        (edit_fields(weights={"ViT": "0" * 64}), "without declaring them"),
        (
            edit_fields(split=lambda record: record.split.model_copy(update={"fingerprint": "0" * 16})),
            "not the pinned one",
        ),
        (
            edit_fields(definition=lambda record: record.definition.model_copy(update={"settings": {"shots": 9}})),
            "does not describe digits",
        ),
        (edit_fields(benchmark="data:mine"), "it was run on --data"),
        (edit_fields(benchmark="mine"), "Unknown ssl benchmark"),
        (edit_fields(sources=[], origin=None), "no public source for the method nearest_mean"),
        (edit_fields(sources=[], origin=None, package="fewshot-ssl-harness"), "which has no such method"),
        (edit_fields(method="fixmatch"), "the name of a shipped method"),
        (edit_fields(origin="github.com/another/lab"), "origin does not follow from sources"),
        (edit_text(lambda text: text.replace('"nearest_mean"', '"other"')), "one of them was edited"),
        (
            edit_text(lambda text: text.replace('"attempt"', '"reproduced": true, "attempt"')),
            "reproduced: Extra inputs",
        ),
        (edit_text(lambda text: text.replace('"schema_version": 1', '"schema_version": 9')), "schema version"),
        (edit_text(lambda text: text[:200]), "not a valid record"),
        (edit_text(lambda text: text + " " * 2**23), "larger than a record's limit"),
    ],
)
def test_check_rejects_invalid_record_and_names_its_file(run_cli, leaderboard, records_by_protocol, corrupt, message):
    assert run_cli("leaderboard --check").out == "6 records are valid.\n"
    name = corrupt(leaderboard, records_by_protocol["ssl"][2])
    outcome = run_cli("leaderboard --check")
    assert outcome.code == 2
    assert any(name in error_line and message in error_line for error_line in outcome.err.splitlines())
    assert not list(leaderboard.glob("*.md"))


def test_submission_may_only_add_records(run_cli, leaderboard, records_by_protocol, tmp_path):
    shutil.copytree(leaderboard, tmp_path / "base")
    first, second, third = records_by_protocol["ssl"]
    (tmp_path / "base" / "results" / third.file_name).unlink()
    assert run_cli("leaderboard --check --against base").code == 0

    first.write(leaderboard / "reproduced")
    second.model_copy(update={"seconds": 1e-9}).write(leaderboard / "results")
    (leaderboard / "results" / records_by_protocol["owssl"][2].file_name).unlink()
    errors = run_cli("leaderboard --check --against base").err
    assert f"reproduced/{first.file_name}: added" in errors
    assert f"{second.file_name}: changed" in errors
    assert f"{records_by_protocol['owssl'][2].file_name}: removed" in errors


def test_bundled_leaderboard_is_valid(run_cli):
    assert (
        run_cli("leaderboard --check --results", ROOT / "leaderboard").out
        == f"{len(read_bundled_records())} records are valid.\n"
    )


def test_rerun_repeats_run_from_record(run_cli, tmp_path):
    photos = write_image_directory(tmp_path / "photos", "abc", 12)
    options = "--protocol ossl --method supervised --seed 1 --set steps=3 --set image_size=8 --device cpu"
    [record] = run_cli("evaluate --json --data photos@jpeg75 --shots 2 --no-mirror", options).json
    [file] = (tmp_path / "results").glob("*.json")
    assert "--data" in run_cli("rerun", file).err
    output = run_cli("rerun --json --device cpu --data", photos, file).json
    assert (output["difference"], output["also_differs"], output["record"]["curves"]) == (
        {"accuracy": 0, "ece": 0, "auroc": 0},
        {},
        record["curves"],
    )

    file.write_text(
        json.dumps(record | {"metrics": {"accuracy": record["metrics"]["accuracy"] / 2}, "source_hash": "old"})
    )
    text = run_cli("rerun --device cpu --data", photos, file).out
    assert f"+{record['metrics']['accuracy'] / 2:.2f}" in text
    assert "source_hash differs: old in the record" in text


def test_rerun_does_not_execute_file_named_in_record(run_cli, records_by_protocol, tmp_path):
    (tmp_path / "untrusted.py").write_text("open('executed', 'w')")
    fields = {"method": "untrusted.py:Untrusted", "sources": [], "origin": None}
    (record := records_by_protocol["ssl"][0].model_copy(update=fields)).write(tmp_path)
    outcome = run_cli("rerun", record.file_name)
    assert (outcome.code, "Unknown method" in outcome.err) == (2, True)
    assert not os.path.exists("executed")
