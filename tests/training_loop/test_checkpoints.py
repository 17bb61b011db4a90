import copy
import json
import random
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.training_loop import loop
from support import NearestMean, SimulatedInterrupt, interrupt_training, record_predictions

CPU = torch.device("cpu")


class Config(harness.Config):
    omitted: str = ""
    learning_rate: float = 0.1


class CustomLoop(harness.Method):
    """Samples from every global generator, and changes every kind of state."""

    name = "custom_loop"
    Config = Config

    def fit(self, task):
        pixels = task.labeled.pixels().flatten(1) / 255
        self.network = nn.Sequential(nn.Linear(192, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 10))
        self.offset, self.history = 0.0, []
        for stage in ("first", "second"):
            optimizer = torch.optim.Adam(self.network.parameters(), self.config.learning_rate)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
            queue, counts = torch.zeros(10) + torch.rand(1), np.zeros(1)
            self.latest = anchor = torch.ones(10)
            state = {"optimizer": optimizer, "scheduler": schedule, "queue": queue, "counts": counts}
            for step in harness.steps(
                5, stage=stage, keep=[item for name, item in state.items() if name != self.config.omitted]
            ):
                logits = self.network(pixels + random.random() + np.random.rand()) + queue
                loss = nn.functional.cross_entropy(logits, task.labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                queue += logits.detach().mean(0)
                counts += 1
                self.latest = anchor + self.latest / 2
                self.offset += loss.item() + counts[0] + self.latest.sum().item()
                if step.index == 1:
                    self.teacher = copy.deepcopy(self.network)
                if step.index == 4:
                    self.offset += self.teacher(pixels).sum().item()
                self.history.append(step.index)
                step.log(loss=loss, accepted=float(self.config.learning_rate > 0))
        self.network.eval()

    def predict(self, images):
        return self.network(images.pixels().flatten(1) / 255).detach() + self.offset + len(self.history)


def evaluate(results, **options):
    return harness.evaluate("ssl", CustomLoop, seed=0, results=results, checkpoint_seconds=0, device="cpu", **options)[
        0
    ]


@pytest.mark.parametrize("stage", ["first", "second"])
@pytest.mark.parametrize("fault", [None, "damaged", "optimizer", "scheduler"])
def test_resumed_run_gives_the_scores_of_an_uninterrupted_run(stage, fault, tmp_path, monkeypatch, capsys):
    calls, settings = record_predictions(CustomLoop, monkeypatch), {"omitted": fault or ""}
    uninterrupted = evaluate(tmp_path / "whole", settings=settings)
    with interrupt_training(stage, at=3), pytest.raises(SimulatedInterrupt):
        evaluate(tmp_path, settings=settings)
    if fault == "damaged":
        for file in tmp_path.glob(".partial/*/*.safetensors"):
            file.write_bytes(file.read_bytes()[:-9] + b"123456789")
    capsys.readouterr()
    resumed = evaluate(tmp_path, settings=settings)
    expected = {None: f"{stage}: resuming at step 3", "damaged": "is damaged"}
    assert expected.get(fault, "cannot be resumed") in capsys.readouterr().err
    assert torch.equal(calls[0][1], calls[1][1])
    assert resumed.curves == uninterrupted.curves
    assert not list(tmp_path.glob(".partial/*/*"))


def test_unchanged_weights_and_no_accepted_pseudo_labels_warn(tmp_path):
    assert not [warning for warning in evaluate(tmp_path).warnings if "stage" in warning.lower()]
    warnings = evaluate(tmp_path, settings={"learning_rate": 0}).warnings
    assert "Stage 'first' left every weight unchanged." in warnings
    assert "No pseudo-label was ever accepted in stage 'second'." in warnings


def test_curves_are_means_over_windows_and_divergence_stops_the_run(tmp_path):
    class Logger(NearestMean):
        last = 99

        def fit(self, task):
            super().fit(task)
            for step in harness.steps(100):
                step.log(value=torch.tensor(step.index if step.index < 99 else self.last))

    assert harness.evaluate("ssl", Logger, seed=0, results=tmp_path)[0].curves == {
        "train": {"value": [index + 0.5 for index in range(0, 100, 2)]}
    }
    Logger.last = torch.nan
    with pytest.raises(harness.RunsFailed) as failure:
        harness.evaluate("ssl", Logger, seed=1, results=tmp_path)
    reason, _, curves_path = str(failure.value.__cause__).partition(". Its curves are in ")
    assert reason == "training diverged: value is nan by step 100"
    assert json.loads(Path(curves_path).read_text()) == {
        "curves": {"train": {"value": [*(index + 0.5 for index in range(0, 98, 2)), "nan"]}},
        "initial_values": {"train": {"value": [*range(99), "nan"]}},
    }


def test_time_estimate_suggests_a_shorter_preset(run_cli, monkeypatch, capsys):
    monkeypatch.setattr(loop, "ESTIMATE_AFTER_SECONDS", 0)
    monkeypatch.setenv("HARNESS_COMPILE", "never")
    with interrupt_training("train", at=4), pytest.raises(SimulatedInterrupt):
        run_cli("evaluate --protocol ssl --method supervised --preset paper --set batch_size=2")
    assert "left at this rate. --preset short is shorter." in capsys.readouterr().err


def test_saved_model_gives_the_same_scores(tmp_path, monkeypatch):
    calls = record_predictions(CustomLoop, monkeypatch)
    record = evaluate(tmp_path, save_models=True, settings={"learning_rate": 0.05})
    images, expected = calls[-1]
    file = (tmp_path / record.file_name).with_suffix(".safetensors")
    model = harness.load(file, method=CustomLoop, device="cpu")
    assert (model.classes, model.method.config.learning_rate) == (list("0123456789"), 0.05)
    assert torch.equal(model.scores(images), expected)
    with pytest.raises(harness.InputError, match="Unknown method 'custom_loop'"):
        harness.load(file)
    with pytest.raises(harness.InputError, match="not version 1 of nearest_mean"):
        harness.load(file, method=NearestMean)


def test_breaking_out_of_a_stage_preserves_the_next_stage_checkpoint(tmp_path, capsys):
    class StopsEarly(NearestMean):
        def fit(self, task):
            super().fit(task)
            for _ in harness.steps(9, stage="converges"):
                break
            for step in harness.steps(5):
                harness.note(reached=torch.tensor(step.index))

    with interrupt_training("train", at=3), pytest.raises(SimulatedInterrupt):
        harness.evaluate("ssl", StopsEarly, seed=0, results=tmp_path, checkpoint_seconds=0)
    assert harness.evaluate("ssl", StopsEarly, seed=0, results=tmp_path)[0].notes == {"reached": 4}
    assert "resuming at step 3" in capsys.readouterr().err


def test_named_tuples_resume_with_their_fields_and_in_place(tmp_path, capsys):
    Pair = namedtuple("Pair", "total increment")

    class Counting(NearestMean):
        def fit(self, task):
            super().fit(task)
            state, self.pair = Pair(torch.zeros(()), torch.tensor(2)), Pair(0, 3)
            for _ in harness.steps(5, keep=[state]):
                state.total.add_(state.increment)
                self.pair = self.pair._replace(total=self.pair.total + self.pair.increment)
            harness.note(totals=[state.total, self.pair.total])

    with interrupt_training("train", at=3), pytest.raises(SimulatedInterrupt):
        harness.evaluate("ssl", Counting, seed=0, results=tmp_path, checkpoint_seconds=0)
    assert harness.evaluate("ssl", Counting, seed=0, results=tmp_path)[0].notes == {"totals": [10, 15]}
    assert "resuming at step 3" in capsys.readouterr().err


def test_keep_rejects_immutable_values():
    with pytest.raises(harness.HarnessError, match="keep= holds a float"):
        next(harness.steps(3, keep=[0.5]))
