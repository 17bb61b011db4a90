"""One group of tests per guarantee in docs/fairness.md."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import spearmanr

import harness
from harness.results.ranking import build_tables
from harness.utils import hardware
from harness_methods.fixmatch import FixMatch
from support import NearestMean, record_predictions, write_image_directory

PROTOCOLS = ["ssl", "ossl", "owssl", "ltssl"]
CLASSES = ["ant_hill", "bee", "cow", "doe"]
TINY_SETTINGS = {"steps": 6, "batch_size": 8, "image_size": 8, "threshold": 0.1}


def build_spy(received, **declared):
    class Spy(NearestMean):
        advantages = harness.Advantages(**declared)

        def fit(self, task):
            received.append(task)
            super().fit(task)

        def predict(self, images):
            received.append(images)
            return super().predict(images)

    return Spy


def iterate_reachable(value, visited):
    """Everything that attributes, containers and the buffers behind views lead to."""
    if id(value) in visited or isinstance(value, type):
        return
    visited[id(value)] = value
    yield value
    if isinstance(value, np.ndarray):
        children = [value.base, getattr(value, "filename", None)]
    elif isinstance(value, torch.Tensor):
        children = [value._base]
    elif isinstance(value, dict):
        children = [*value, *value.values()]
    elif isinstance(value, list | tuple | set):
        children = value
    else:
        children = getattr(value, "__dict__", {}).values()
    for child in children:
        yield from iterate_reachable(child, visited)


def infer_classes(images):
    """`write_image_directory` gives every class a distinct brightness."""
    return (images.pixels().float().mean((1, 2, 3)) // 50).long().cpu().numpy()


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_image_directory(tmp_path_factory.mktemp("insects"), CLASSES, 200)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_methods_receive_the_same_labels(protocol, tmp_path):
    received = []
    methods = [build_spy(received), build_spy(received, unlabeled=False, class_names=True)]
    first, second = harness.evaluate(protocol, methods, seed=1, results=tmp_path)
    first_task, second_task = [task for task in received if isinstance(task, harness.Task)]
    assert torch.equal(first_task.labeled.pixels(), second_task.labeled.pixels())
    assert torch.equal(first_task.labels, second_task.labels)
    assert first.split == second.split
    assert first.split.counts["labeled"] == len(first_task.labels)


def test_split_is_independent_of_file_names_and_lossless_formats(run_cli, data_directory, tmp_path):
    for index, file in enumerate(sorted(data_directory.rglob("*.png"), reverse=True)):
        (tmp_path / "copy" / file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(file).save(tmp_path / "copy" / file.parent.name / f"{index}.bmp")
    original, copy = (
        run_cli("split --protocol ssl --json --data", item).json for item in (data_directory, tmp_path / "copy")
    )
    assert original["fingerprint"] == copy["fingerprint"]
    # A release that changes this fingerprint invalidates every stored record.
    assert run_cli("split --protocol ssl --json").json["fingerprint"] == "10d391ae372f960c"


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("resident_bytes", [0, 2**30], ids=["streamed", "resident"])
def test_task_exposes_no_hidden_labels_paths_or_test_pixels(
    protocol, resident_bytes, data_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(hardware, "RESIDENT_CPU_BYTES", resident_bytes)
    received = []
    harness.evaluate(
        protocol, build_spy(received), data=data_directory, shots=20, seed=0, results=tmp_path, device="cpu"
    )
    task, test, *_ = received  # The rest are the batches of the independence check.
    values = list(iterate_reachable([task, task.unlabeled.at(), task.unlabeled.uncropped(), task.labeled.pixels()], {}))

    assert not any(isinstance(item, os.PathLike | np.memmap) for item in values)
    texts = [item for item in values if isinstance(item, str)]
    # Not "bee": the store's key is a hexadecimal hash, which can spell it.
    revealing_words = (os.sep, "insects", "ant", "cow", "doe", ".png")
    assert [text for text in texts if text == "bee" or any(word in text for word in revealing_words)] == []

    arrays = [np.asarray(item) for item in values if isinstance(item, np.ndarray | torch.Tensor)]
    buffers = [item.tobytes() for item in arrays] + [bytes(item) for item in values if isinstance(item, bytes)]
    for image in test.pixels().numpy()[:10]:
        assert not any(layout.tobytes() in item for item in buffers for layout in (image, image.transpose(1, 2, 0)))
    assert max(map(len, arrays)) <= len(task.unlabeled)

    for images in (task.unlabeled, test):
        hidden_labels = infer_classes(images)
        columns = [
            item
            for item in iterate_reachable(images, {})
            if isinstance(item, np.ndarray) and len(item) == len(hidden_labels)
        ]
        for column in [np.arange(len(hidden_labels)), *np.column_stack(columns).T]:
            assert (
                column.min() == column.max()
                or abs(spearmanr(column, hidden_labels).statistic) < 4 / len(hidden_labels) ** 0.5
            )
    assert np.array_equal(infer_classes(task.labeled), task.labels)
    assert (task.labels.diff() < 0).sum() > 3


def test_shuffled_test_labels_change_no_prediction(tmp_path, monkeypatch):
    write_image_directory(tmp_path / "a" / "train", CLASSES, 12)
    write_image_directory(tmp_path / "a" / "test", CLASSES, 6, seed=1)
    shutil.copytree(tmp_path / "a" / "train", tmp_path / "b" / "train")
    for index, file in enumerate(sorted((tmp_path / "a" / "test").rglob("*.png"))):
        (tmp_path / "b" / "test" / CLASSES[index % 4]).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / "b" / "test" / CLASSES[index % 4] / f"{index}.png")
    calls = record_predictions(FixMatch, monkeypatch)
    options = {"seed": 0, "settings": TINY_SETTINGS, "results": tmp_path, "device": "cpu"}
    [original], [shuffled] = (harness.evaluate("ssl", "fixmatch", data=tmp_path / item, **options) for item in "ab")
    assert len(calls) == 2, "one call for each run, after its last step"
    assert torch.equal(calls[0][1], calls[1][1])
    assert original.confusions != shuffled.confusions


@pytest.mark.parametrize(
    ("declared", "names", "output_count", "pool_size", "expected_cell"),
    [
        ({}, (), 4, 592, "class count, unlabeled data"),
        ({"class_count": False, "unlabeled": False}, (), 2, 0, "none"),
        ({"class_names": True, "class_count": False}, ("ant hill", "bee"), 2, 592, "class names, unlabeled data"),
        ({"novel_class_names": True}, ("ant hill", "bee", "cow", "doe"), 4, 592, "class names, novel names"),
    ],
)
def test_task_and_table_match_the_declared_advantages(
    declared, names, output_count, pool_size, expected_cell, data_directory, tmp_path
):
    received = []
    [record] = harness.evaluate("owssl", build_spy(received, **declared), data=data_directory, seed=0, results=tmp_path)
    assert (received[0].class_names, received[0].num_outputs, len(received[0].unlabeled)) == (
        names,
        output_count,
        pool_size,
    )
    assert ("base" in record.metrics) == (len(names) == 4)
    assert f"| {expected_cell}" in (tmp_path / "leaderboard.md").read_text()


def test_open_set_task_hides_the_names_and_count_of_unknown_classes(data_directory, tmp_path):
    received = []
    harness.evaluate("ossl", build_spy(received, novel_class_names=True), data=data_directory, seed=0, results=tmp_path)
    assert (received[0].class_names, received[0].num_outputs) == (("ant hill", "bee"), 2)


def test_undeclared_weights_fail_the_run(tmp_path):
    class UndeclaredWeights(NearestMean):
        def fit(self, task):
            harness.used_weights("some model", "0" * 64)

    with pytest.raises(harness.RunsFailed) as failure:
        harness.evaluate("ssl", UndeclaredWeights, seed=0, results=tmp_path)
    assert "without declaring" in str(failure.value.errors["nearest_mean seed 0"])


def test_only_comparable_records_share_a_table(tmp_path):
    records = harness.evaluate("ssl", NearestMean, seed=[0, 1], results=tmp_path)
    [jpeg] = harness.evaluate("ssl", NearestMean, benchmark="digits@jpeg75", seed=0, results=tmp_path)
    assert (jpeg.split.fingerprint, jpeg.benchmark) == (records[0].split.fingerprint, "digits@jpeg75")
    assert "libjpeg" in jpeg.versions["pixels"]
    other_method = records[0].model_copy(update={"method": "other"})
    other_split = other_method.model_copy(
        update={"split": other_method.split.model_copy(update={"fingerprint": "f" * 16})}
    )

    def list_table_methods(*extra_records):
        return sorted(
            sorted(row.first_record.method for row in table.rows) for table in build_tables([*records, *extra_records])
        )

    assert list_table_methods(other_method) == [["nearest_mean", "other"]]
    assert list_table_methods(other_split) == [["nearest_mean"], ["other"]]
    assert list_table_methods(jpeg) == [["nearest_mean"], ["nearest_mean"]]


KILLED_RUN_SCRIPT = """
import os, signal, sys, harness
from harness.training_loop import loop
from harness.training_loop.loop import steps

def kill_at_step_4(total, **options):
    for step in steps(total, **options):
        if step.index == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        yield step

loop.steps = kill_at_step_4
options = {"settings": eval(sys.argv[2]), "results": sys.argv[1], "device": "cpu"}
harness.evaluate("ssl", "fixmatch", seed=0, checkpoint_seconds=0, **options)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_killed_run_resumes_to_the_same_scores(tmp_path, monkeypatch, capsys):
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_RUN_SCRIPT, tmp_path / "killed", repr(TINY_SETTINGS)], capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert not harness.read_records(tmp_path / "killed")
    calls = record_predictions(FixMatch, monkeypatch)
    for results in ("killed", "uninterrupted"):
        harness.evaluate("ssl", "fixmatch", seed=0, settings=TINY_SETTINGS, results=tmp_path / results, device="cpu")
    assert capsys.readouterr().err.count("resuming at step 4 of 6") == 1
    assert torch.equal(calls[0][1], calls[1][1])


def test_full_disk_leaves_no_partial_record(run_cli, tmp_path, monkeypatch):
    command = "evaluate --protocol ssl --method", (Path(__file__).parents[1] / "support.py:NearestMean"), "--seed"
    assert run_cli(*command, "0").code == 0
    before = sorted(path.name for path in (tmp_path / "results").iterdir())

    def write_partially(path, text, *options, **keywords):
        path.write_bytes(text[:50].encode())
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", write_partially)
    outcome = run_cli(*command, "1")
    assert outcome.code == 1
    assert "No space left on device" in outcome.err
    assert "Traceback" not in outcome.err
    assert sorted(path.name for path in (tmp_path / "results").iterdir()) == before


def test_mutating_a_task_does_not_affect_the_next_method(tmp_path):
    class MutatesTask(NearestMean):
        name = "mutates_task"

        def fit(self, task):
            super().fit(task)
            task.labels.zero_()
            task.labeled.pixels().zero_()

    mutating, reference = harness.evaluate("ssl", [MutatesTask, NearestMean], seed=0, results=tmp_path)
    assert mutating.metrics == reference.metrics
