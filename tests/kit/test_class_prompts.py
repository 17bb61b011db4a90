"""Class names that a text encoder cannot distinguish or represent."""

from pathlib import Path

import pytest

import harness
from support import NearestMean, write_image_directory

EVALUATE = "evaluate --protocol ssl --seed 0 --json --data pets --names names.txt --set backbone=tiny-clip:random"


class NameReader(NearestMean):
    name = "name_reader"
    advantages = harness.Advantages(class_names=True)


@pytest.fixture
def evaluate(run_cli, tmp_path):
    write_image_directory(tmp_path / "pets", "ab", 8)

    def evaluate(method, first_name, second_name):
        Path("names.txt").write_text(f"a = {first_name}\nb = {second_name}", "utf-8")
        return run_cli(EVALUATE, "--method", method)

    return evaluate


@pytest.mark.parametrize(
    ("method", "first_name", "second_name"),
    [
        ("zsclip", "crane", "crane"),
        ("zsclip", "Crane", "crane"),
        ("zsclip", "very " * 75 + "cat", "very " * 75 + "dog"),
        ("coop", "very " * 65 + "cat", "very " * 65 + "dog"),
    ],
    ids=["equal", "case", "truncated", "truncated_behind_context"],
)
def test_two_classes_with_one_prompt_exit_2(evaluate, method, first_name, second_name):
    outcome = evaluate(method, first_name, second_name)
    assert (outcome.code, outcome.json, "have the same prompt" in outcome.err) == (2, [], True)


def test_long_names_that_differ_before_truncation_are_accepted(evaluate):
    assert evaluate("zsclip", "cat" + " very" * 80, "dog" + " very" * 80).code == 0


def test_comparison_excludes_only_the_methods_that_use_duplicate_names(tmp_path):
    data = harness.Folder(write_image_directory(tmp_path / "pets", "ab", 2), names={"a": "crane", "b": "crane"})
    result = harness.compare(data, [NameReader, NearestMean], results=tmp_path / "results")
    assert (result.winner, list(result.left_out)) == ("nearest_mean", ["name_reader"])
    assert "have the same prompt" in result.left_out["name_reader"]


@pytest.mark.parametrize(
    ("name", "expected"), [("고양이", True), ("แมว", True), ("猫", True), ("crème brûlée", False), ("β cell", False)]
)
def test_names_in_a_non_latin_script_are_reported_in_the_record(evaluate, name, expected):
    [record] = evaluate("zsclip", name, "dog").json
    assert any("English-only" in warning and "siglip2-base" in warning for warning in record["warnings"]) == expected
