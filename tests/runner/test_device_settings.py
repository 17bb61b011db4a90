"""The default `quantization`, which depends on the device, in every command."""

import pytest
import torch

import harness
from harness.comparison.image_sampler import list_encoders
from harness.results.bundled_records import read_bundled_records
from harness.runner.configured_method import configure_methods
from harness.runner.rerun import rerun
from harness.sweep.executor import get_settings_device
from harness.sweep.plan import PlanOptions, plan_runs
from harness.sweep.sbatch import parse_target
from harness.sweep.suite import find_suite
from harness.sweep.worker import Job
from harness.utils import hardware
from support import write_image_directory
from sweep_support import write_suite
from tiny_clip import generate_images

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
BENCHMARK = harness.Benchmark(name="any", protocol="ssl", data="digits")
PLUGIN = """
import harness

@harness.hookimpl
def harness_backbones():
    return [harness.BackboneSpec(name="tiny", model="tiny-clip:random", has_text_encoder=True, int8_by_default=True)]
"""
OPTIONS = {"seed": 0, "shots": 2, "device": "cpu", "settings": {"backbone": "tiny"}}


@pytest.fixture(autouse=True)
def fast_int8(monkeypatch, install_plugin):
    monkeypatch.setattr(hardware, "is_int8_faster", lambda device: device.type == "cpu")
    install_plugin("tiny_backbone", PLUGIN)


@pytest.fixture
def photos(tmp_path):
    write_image_directory(tmp_path / "photos", ["cat", "dog"], 12)
    return tmp_path / "photos"


@pytest.mark.parametrize(
    ("method", "preset", "settings", "device", "expected"),
    [
        ("zsclip", "quick", {}, CPU, "int8"),
        ("zsclip", "paper", {}, CPU, None),
        ("zsclip", "paper", {"quantization": "int8"}, CPU, "int8"),
        ("zsclip", "quick", {}, CUDA, None),
        ("zsclip", "quick", {"zsclip.quantization": "none"}, CPU, None),
        ("hybrid", "short", {"backbone": "dinov2-base@112", "text_backbone": "siglip2-base"}, CPU, "int8"),
        ("gda", "quick", {"backbone": "tiny-clip-resnet:random"}, CPU, None),
        ("fixmatch", "quick", {}, CPU, None),
        ("fixmatch", "quick", {"backbone": "tiny"}, CPU, "int8"),
        ("fixmatch", "quick", {"backbone": "tiny", "finetune": "last_block"}, CPU, None),
        ("coop", "quick", {}, CPU, None),
    ],
)
def test_default_quantization(method, preset, settings, device, expected):
    [configured_method] = configure_methods([method], preset, settings, BENCHMARK, device)
    assert configured_method.settings.get("quantization") == configured_method.changed.get("quantization") == expected
    assert not (expected and configured_method.is_paper)


def test_int8_alone_does_not_count_as_a_shorter_preset():
    zero_shot, gda = configure_methods(["zsclip", "gda"], "quick", {}, BENCHMARK, CPU)
    assert (zero_shot.is_shortened, gda.is_shortened) == (False, True)


def test_int8_needs_a_frozen_backbone():
    with pytest.raises(harness.InputError, match="needs a backbone with finetune=head"):
        configure_methods(["fixmatch"], "quick", {"quantization": "int8"}, BENCHMARK, CPU)


@pytest.mark.parametrize("method", ["zsclip", "linear_probe", "gda", "transclip", "hybrid", "supervised"])
def test_saved_model_keeps_its_quantization_on_other_hardware(method, photos, tmp_path, monkeypatch):
    settings = {"backbone": "tiny"} | ({"steps": 2} if method == "supervised" else {})
    options = OPTIONS | {"settings": settings, "data": photos, "results": tmp_path / "results", "save_models": True}
    [record] = harness.evaluate("ssl", method, **options)
    assert record.settings["quantization"] == "int8"

    monkeypatch.setattr(hardware, "is_int8_faster", lambda device: False)
    model = harness.load((tmp_path / "results" / record.file_name).with_suffix(".safetensors"), device="cpu")
    int8_scores = model.scores(generate_images(4))
    model.method.config = model.method.config.model_copy(update={"quantization": "none"})
    assert not torch.equal(model.scores(generate_images(4)), int8_scores)


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_rerun_keeps_the_recorded_quantization(quantization, photos, tmp_path, monkeypatch):
    settings = {"backbone": "tiny", "quantization": quantization}
    [record] = harness.evaluate(
        "ssl", "zsclip", data=photos, results=tmp_path / "a", **OPTIONS | {"settings": settings}
    )
    monkeypatch.setattr(hardware, "is_int8_faster", lambda device: quantization == "none")
    repeated = rerun(record, data=str(photos), device="cpu")[0].repeated
    assert (repeated.key, repeated.changed) == (record.key, record.changed)


def test_tables_tune_and_compare_show_the_default(run_cli, photos):
    options = "--data", photos, "--method linear_probe --set backbone=tiny --device cpu"
    assert "quantization=int8" in run_cli("evaluate --protocol ssl --shots 2 --seed 0", *options).out
    tuning = harness.tune("ssl", "linear_probe", vary={"regularization": [0.1, 0.2]}, data=photos, **OPTIONS)
    assert [record.settings["quantization"] for record in tuning.trials[0].records] == ["int8"]
    outcome = run_cli("compare", *options[1:], "--json")
    assert "quantization=int8" in outcome.json["methods"][0]["preset"]


@pytest.mark.parametrize(("slurm_device", "expected"), [("cpu", "int8"), ("cuda", None)])
def test_sweep_worker_keeps_the_controllers_choice(slurm_device, expected, tmp_path, monkeypatch):
    suite = write_suite(tmp_path, 'settings.backbone = "tiny"', methods='"zsclip"')
    device = get_settings_device(parse_target([slurm_device], True, None, None, None, []))
    [run] = plan_runs(suite, PlanOptions(), device)
    monkeypatch.setattr(hardware, "is_int8_faster", lambda device: expected is None)
    Job.from_run(run, "cpu", tmp_path / "results")()
    [record] = harness.read_records(tmp_path / "results")
    assert record.settings == run.experiment.identity["settings"]
    assert record.settings.get("quantization") == expected


@pytest.mark.parametrize("suite", ["frozen", "digits"])
def test_shipped_suites_keep_the_leaderboards_settings(suite):
    runs = plan_runs(find_suite(suite), PlanOptions(methods=["zsclip"], benchmarks=["digits"]), CPU)
    [expected] = {
        str(record.settings)
        for record in read_bundled_records()
        if record.benchmark == "digits" and record.method == "zsclip"
    }
    assert {str(run.experiment.identity["settings"]) for run in runs} == {expected}


def test_compare_encodes_all_images_once_for_each_backbone():
    methods = configure_methods(["coop", "zsclip", "linear_probe"], "quick", {}, BENCHMARK, CPU)
    assert list_encoders(methods) == [("ViT-B-16-quickgelu:openai", "int8")]
    assert list_encoders(methods[:1]) == [("ViT-B-16-quickgelu:openai", "none")]
