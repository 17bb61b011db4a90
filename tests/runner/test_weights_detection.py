"""Weights that a method loads without the kit are recorded with their hash, or rejected."""

import huggingface_hub
import open_clip
import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file, save_file

import harness
from harness.utils.files import hash_file
from support import NearestMean, SimulatedInterrupt, interrupt_training, write_image_directory


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    data = write_image_directory(tmp_path / "data", ["a", "b"], 6)
    return lambda method, **options: harness.evaluate(
        "ssl", method, data=data, shots=2, seed=0, device="cpu", **options
    )[0]


def write_hub_file(directory, repository, name, module):
    root, revision = directory / "hub" / f"models--{repository.replace('/', '--')}", 40 * "a"
    for subdirectory in ("refs", f"snapshots/{revision}"):
        (root / subdirectory).mkdir(parents=True, exist_ok=True)
    (root / "refs/main").write_text(revision)
    save_file(module.state_dict(), path := root / "snapshots" / revision / name)
    return path


def prepare_timm(directory):
    name = "test_resnet.r160_in1k"
    path = write_hub_file(directory, f"timm/{name}", "model.safetensors", timm.create_model(name))
    return path, lambda: timm.create_model(name, pretrained=True)


def prepare_hub(directory):
    path = write_hub_file(directory, "author/model", "model.safetensors", torch.nn.Linear(1, 1))
    return path, lambda: load_file(huggingface_hub.hf_hub_download("author/model", "model.safetensors"))


def prepare_open_clip(directory):
    save_file(open_clip.create_model("tiny-clip").state_dict(), path := directory / "clip.safetensors")
    return path, lambda: open_clip.create_model("tiny-clip", pretrained=str(path))


def prepare_torchvision(directory):
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    (path := directory / "torch/hub/checkpoints" / weights.url.rpartition("/")[2]).parent.mkdir(parents=True)
    torch.save(torchvision.models.squeezenet1_1().state_dict(), path)
    return path, lambda: torchvision.models.squeezenet1_1(weights=weights)


def prepare_cold_torch_hub(directory):
    torch.save({"weight": torch.ones(1)}, path := directory / "source.pt")
    return path, lambda: torch.hub.load_state_dict_from_url(
        path.as_uri(), model_dir=directory / "cache", progress=False
    )


def build_method(load_weights, phase="fit", pretrained=False):
    class Loading(NearestMean):
        advantages = harness.Advantages(pretrained=pretrained)

        def __init__(self, config):
            super().__init__(config)
            if phase == "__init__":
                load_weights()

        def fit(self, task):
            super().fit(task)
            if phase == "fit":
                load_weights()

        def predict(self, images):
            if phase == "predict":
                load_weights()
            return super().predict(images)

    return Loading


@pytest.mark.parametrize(
    ("prepare", "phase"),
    [
        (prepare_timm, "fit"),
        (prepare_hub, "__init__"),
        (prepare_hub, "predict"),
        (prepare_open_clip, "fit"),
        (prepare_torchvision, "fit"),
        (prepare_cold_torch_hub, "fit"),
    ],
)
def test_weights_are_rejected_if_undeclared_and_otherwise_recorded(prepare, phase, evaluate, tmp_path):
    path, load_weights = prepare(tmp_path)
    with pytest.raises(harness.RunsFailed) as failure:
        evaluate(build_method(load_weights, phase))
    assert f"{path.name} without declaring" in str(failure.value.__cause__)
    record = evaluate(build_method(load_weights, phase, pretrained=True))
    assert list(record.weights.values()) == [hash_file(path)]
    assert not record.warnings


def test_caught_rejection_still_fails_the_run(evaluate, tmp_path):
    _, load_weights = prepare_hub(tmp_path)

    def load_or_continue():
        with pytest.raises(harness.HarnessError):
            load_weights()

    with pytest.raises(harness.RunsFailed):
        evaluate(build_method(load_or_continue))


def test_weights_loaded_on_import_are_recorded(evaluate, tmp_path):
    torch.save(torch.ones(1), path := tmp_path / "weights.pt")
    (tmp_path / "eager.py").write_text("""
import harness, torch, support
WEIGHTS = torch.load("weights.pt")

class Eager(support.NearestMean):
    advantages = harness.Advantages(pretrained=True)
""")
    assert evaluate("eager.py:Eager").weights == {"weights.pt": hash_file(path)}


def test_reported_weights_keep_their_name(evaluate, tmp_path):
    path, load_weights = prepare_hub(tmp_path)

    def load_and_report():
        load_weights()
        harness.used_weights("my model", hash_file(path))

    assert evaluate(build_method(load_and_report, pretrained=True)).weights == {"my model": hash_file(path)}


class SavesBest(NearestMean):
    def fit(self, task):
        super().fit(task)
        for step in harness.steps(4):
            if step.index == 0:
                torch.save(self.means, "best.pt")
        self.means = torch.load("best.pt")


def test_files_written_by_the_run_are_not_weights_even_after_resuming(evaluate, capsys):
    with interrupt_training("train", at=2), pytest.raises(SimulatedInterrupt):
        evaluate(SavesBest, checkpoint_seconds=0)
    assert evaluate(SavesBest).weights == {}
    assert "resuming at step 2" in capsys.readouterr().err
    assert evaluate(SavesBest, again=True).weights == {}
