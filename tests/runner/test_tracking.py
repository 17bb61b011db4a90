"""Watching a run: the progress display, TensorBoard and a plugin's tracker."""

import json
import random
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import harness
from harness.training_loop import step as step_module
from harness.training_loop import value_stream
from harness.training_loop.checkpoints import Checkpoints
from harness.utils import logging
from support import NearestMean, SimulatedInterrupt, interrupt_training


class Logs(NearestMean):
    name = "logs"

    def fit(self, task):
        super().fit(task)
        total = torch.zeros(())
        for step in harness.steps(8, keep=[total]):
            total += 1
            self.means += 20 * torch.randn_like(self.means) * (random.random() + np.random.rand())
            step.log(loss=total, accepted=0.25, random=torch.rand(()))
        for step in harness.steps(9, stage="epochs"):
            for batch_index in range(3):
                step.log(loss=3 * step.index + batch_index)
            if step.index == 1:
                break


def read_events(results_directory):
    [directory] = (results_directory / "logs" / "tensorboard").iterdir()
    events = EventAccumulator(str(directory)).Reload()
    return directory.name, {
        tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


@pytest.mark.parametrize("checkpoint_count", [0, 2, 5])
def test_tensorboard_has_every_step_once_after_resuming(checkpoint_count, tmp_path, monkeypatch):
    due_flags = iter([True] * checkpoint_count)
    monkeypatch.setattr(Checkpoints, "is_due", property(lambda _: next(due_flags, False)))
    with interrupt_training("train", at=5), pytest.raises(SimulatedInterrupt):
        harness.evaluate("ssl", Logs, seed=0, results=tmp_path, log="tensorboard")
    [record] = harness.evaluate("ssl", Logs, seed=0, results=tmp_path, log="tensorboard")
    name, series = read_events(tmp_path)
    assert name == f"ssl-digits-logs-seed0-{record.key[:8]}"
    assert series["train/loss"] == [(index, index + 1) for index in range(8)]
    assert series["epochs/loss"] == [(index, index) for index in range(6)]
    assert series["metrics/accuracy"] == [(0, pytest.approx(record.score))]


PLUGIN = """
import json, random, sys, numpy, torch, harness

class JsonLines(harness.Tracker):
    '''One line per step.'''
    name = "jsonl"

    def log(self, stage, step, values):
        random.random(), numpy.random.rand(), torch.rand(1), torch.set_default_dtype(torch.float64)
        harness.note(labels_used=1)
        with open(self.run.directory / "values.jsonl", "a") as file:
            print(json.dumps([stage, step, values["loss"]]), file=file)

def fail(*_):
    sys.exit("no connection")

@harness.hookimpl
def harness_trackers():
    members = ["__init__", "log", "flush", "log_metrics", "close"]
    return [JsonLines, *(type("Failing", (JsonLines,), {"name": name, name: fail}) for name in members)]
"""


def test_trackers_do_not_change_the_record_even_if_they_fail(install_plugin, run_cli, tmp_path, monkeypatch):
    install_plugin("trackers", PLUGIN)
    monkeypatch.setattr(value_stream, "FLUSH_INTERVAL_SECONDS", 0)
    (tmp_path / "method.py").write_text(f"from {__name__} import Logs\nclass Method(Logs): pass")
    names = [row["name"] for row in run_cli("list trackers --json").json if row["package"] == "trackers"]
    command = "evaluate --protocol ssl --seed 0 --json --method method.py:Method"
    [expected] = run_cli(command, "--results untracked").json
    outcome = run_cli(command, *(f"--log {name}" for name in names))
    assert outcome.err.count("no connection") == 5
    for key in expected.keys() - {"seconds", "finished", "peak_memory_mb"}:
        assert outcome.json[0][key] == expected[key]
    [path] = tmp_path.glob("results/logs/jsonl/*/values.jsonl")
    assert list(map(json.loads, path.read_text().splitlines()))[:8] == [["train", i, i + 1] for i in range(8)]


def test_documented_tracker_writes_every_step(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "tracking.md").read_text("utf-8")
    exec(page.split("```python")[1].split("```")[0], namespace := {})
    harness.evaluate("ssl", Logs, seed=0, results=tmp_path, log=namespace["JsonLines"])
    [path] = tmp_path.glob("logs/jsonl/*/values.jsonl")
    assert len(path.read_text().splitlines()) == 8 + 6


def test_unusable_tracker_is_rejected_before_any_run(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(import_module("harness_methods.tensorboard_tracker"), "find_spec", lambda _: None)
    for name, message in {"tensorboard": "pip install tensorboard", "tensorbord": "Did you mean"}.items():
        outcome = run_cli("evaluate --protocol ssl --method supervised --log", name)
        assert (outcome.code, message in outcome.err) == (2, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_terminal", [False, True])
def test_progress_shows_the_latest_values(has_terminal, capsys, monkeypatch):
    monkeypatch.setattr(logging, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(logging, "STATUS_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: has_terminal)
    monkeypatch.setenv("TERM", "xterm")
    for step in harness.steps(3):
        step.log({"[bold]loss": torch.tensor(step.index / 8), "accepted": 0.25})
    assert "[bold]loss=0.25 accepted=25%" in capsys.readouterr().err


def test_values_are_not_read_before_they_are_due(monkeypatch):
    batches = []
    monkeypatch.setattr(step_module, "read_scalars", batches.append)
    monkeypatch.setattr(logging, "LOG_INTERVAL_SECONDS", float("inf"))
    monkeypatch.setattr(value_stream, "FLUSH_INTERVAL_SECONDS", float("inf"))
    with value_stream.ValueStream(batches.append).activate():
        for step in harness.steps(200):
            step.log(loss=torch.ones(()))
    assert list(map(len, batches)) == [200]
