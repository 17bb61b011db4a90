"""`compare` lists the labels that are probably wrong."""

import csv
import html
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from compare_support import write_dataset
from harness.comparison import folds
from harness.comparison.label_noise import estimate_label_errors
from harness.comparison.text_report import render_comparison
from harness.runner.probabilities import TopProbabilities
from support import NearestMean, write_image_directory

CLASSES = ["<b>", "=1+1", "c"]


class CachedNearestMean(NearestMean):
    uses_cached_features = True


@pytest.fixture(autouse=True)
def use_one_repeat_and_empty_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(folds, "MAX_REPEAT_COUNT", 1)
    monkeypatch.chdir(tmp_path)


def read_rows(path):
    return list(csv.reader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("has_test_set", [False, True])
def test_wrong_label_is_listed_until_it_is_corrected(tmp_path, has_test_set):
    data = tmp_path / "data"
    train = write_image_directory(data / "train" if has_test_set else data, CLASSES, 9)
    if has_test_set:
        write_image_directory(data / "test", CLASSES, 2, seed=1)
    moved_file = (train / "=1+1" / "0.png").rename(train / "<b>" / "moved.png")
    label_count = 27 + 6 * has_test_set

    result = harness.compare(data, CachedNearestMean)
    [suspect] = result.suspect_labels
    assert (Path(suspect.file), suspect.given_label, suspect.suggested_label) == (moved_file, "<b>", "=1+1")
    assert read_rows(result.suspect_labels_csv) == [
        ["file", "given_label", "suggested_label", "error_probability"],
        [suspect.file, "<b>", "'=1+1", str(suspect.error_probability)],
    ]
    assert f"1 of the {label_count} labels is probably wrong" in render_comparison(result)
    section = result.report.read_text("utf-8").split('id="suspects"')[1].split("</div>")[0]
    assert section.count("data:image/jpeg") == 1
    assert f"Labeled <strong>{html.escape('<b>')}</strong><br>Suggested: <strong>=1+1</strong>" in section

    result.suspect_labels_csv.write_text("my notes")
    assert harness.compare(data, CachedNearestMean).suspect_labels_csv.name == "suspect-labels-2.csv"
    assert result.suspect_labels_csv.read_text() == "my notes"

    moved_file.rename(train / "=1+1" / "0.png")
    result = harness.compare(data, CachedNearestMean)
    assert (result.suspect_labels, len(read_rows(result.suspect_labels_csv))) == ([], 1)
    assert f"None of the {label_count} labels stands out as wrong" in render_comparison(result)


def test_answer_says_if_only_test_labels_were_checked(tmp_path):
    result = harness.compare(write_dataset(tmp_path / "data", {"a": 3, "b": 3}, test=2), NearestMean)
    assert "the 4 labels that were checked" in render_comparison(result)


@pytest.mark.parametrize("scale", [0.01, 100])
@pytest.mark.parametrize(("class_count", "separation"), [(2, 2.2), (10, 3.5), (100, 4.5)])
def test_flipped_labels_are_found_at_any_logit_scale(class_count, separation, scale):
    generator = np.random.default_rng(0)
    classes = generator.integers(class_count, size=1000)
    logits = scale * (separation * np.eye(class_count)[classes] + generator.standard_normal((1000, class_count)))
    held_out = TopProbabilities.from_log_probabilities(torch.tensor(logits).log_softmax(1))
    labels = classes.copy()
    labels[:50] = (labels[:50] + generator.integers(1, class_count, 50)) % class_count

    noisy, clean = (estimate_label_errors(np.arange(1000), given, held_out, class_count) for given in (labels, classes))
    is_listed = noisy.probabilities > 0.5
    assert is_listed[:50].sum() > max(25, is_listed[50:].sum())
    assert (clean.probabilities > 0.5).sum() <= 5 < (logits.argmax(1) != classes).sum()


def test_zero_probabilities_repeats_and_new_classes():
    labels = np.tile(np.arange(20) % 3, 3)
    outputs = labels.copy()
    outputs[[0, 20, 40]] = 2, 1, 2
    outputs[[1, 21, 41]] = 3  # A new class.
    outputs[2] = 0  # In one repeat only.
    held_out = TopProbabilities.from_log_probabilities(torch.eye(4)[outputs].log())
    errors = estimate_label_errors(np.tile(np.arange(20), 3), labels, held_out, 3)
    assert np.flatnonzero(errors.probabilities > 0.5).tolist() == [0]
    assert errors.predicted_labels[[0, 2]].tolist() == [2, 2]
