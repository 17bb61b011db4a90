"""The methods that train from scratch by default, on a pre-trained backbone."""

import pytest
import torch

import harness
import tiny_clip
from harness.api import registry
from harness.kit.backbones import load_backbone
from harness.runner.configured_method import configure_methods
from harness.training_loop.loop_context import LoopContext
from harness.training_loop.run_metadata import RunMetadata
from shipped_methods import BACKBONE, BUILTIN_METHODS, FINETUNE_CASES, get_backbone_settings
from support import SimulatedInterrupt, interrupt_training, record_predictions, write_image_directory

METHODS = ["supervised", "fixmatch", "freematch", "owmatch", "ccl", "dwd"]
DEPTHS = ["head", "last_block", "all"]


def resolve_method(name, preset="paper", dataset="cifar100", **overrides):
    return configure_methods([name], preset, overrides, harness.Benchmark(name="any", protocol="ssl", data=dataset))[0]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_image_directory(tmp_path_factory.mktemp("images"), ["cat", "dog", "fox"], 8)


@pytest.mark.parametrize(("name", "finetune"), FINETUNE_CASES)
def test_cold_resumed_and_reloaded_runs_agree(name, finetune, image_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    calls = record_predictions(BUILTIN_METHODS[name].load(), monkeypatch)
    options = {"data": image_directory, "shots": 2, "seed": 0, "device": "cpu"}
    options["settings"] = get_backbone_settings(name, finetune)
    [record] = harness.evaluate("ssl", name, results=tmp_path / "cold", save_models=True, **options)
    images, expected = calls[0]
    assert record.advantages.pretrained
    assert len(record.weights) == 1
    assert (tmp_path / "cache" / "views").exists() == (finetune != "all")

    with interrupt_training("train", at=2), pytest.raises(SimulatedInterrupt):
        harness.evaluate("ssl", name, results=tmp_path / "warm", checkpoint_seconds=0, **options)
    with interrupt_training("train", at=0):
        harness.evaluate("ssl", name, results=tmp_path / "warm", **options)
    assert torch.equal(calls[-1][1], expected)

    [path] = (tmp_path / "cold").glob("*.safetensors")
    assert torch.equal(harness.load(path, device="cpu").scores(images), expected)


def fit_method(name, finetune, **overrides):
    method = resolve_method(name, "quick", **get_backbone_settings(name, finetune) | overrides).build()
    task = tiny_clip.create_task(labels=(0, 1, 2, 1), names=("cat", "dog", "fox"), size=8)
    torch.manual_seed(0)
    with RunMetadata().activate(), LoopContext().activate():
        method.fit(harness.Task(**vars(task) | {"unlabeled": tiny_clip.generate_images(12, seed=1, size=8)}))
    return method, task


@pytest.mark.parametrize("name", ["fixmatch", "owmatch", "ccl"])
@pytest.mark.parametrize("finetune", ["last_block", "all"])
def test_pretrained_layers_move_by_the_backbone_learning_rate(name, finetune):
    """Adam moves a weight by about its learning rate in each step, and the heads' rate is far larger."""
    method, _ = fit_method(name, finetune, steps=2, backbone_learning_rate=1e-5)
    pretrained = load_backbone(BACKBONE, "cpu").build_trainable(finetune)
    pairs = zip(method.network.body.parameters(), pretrained.parameters(), strict=True)
    assert 1e-6 < max(float((tuned - original.detach()).abs().max()) for tuned, original in pairs) < 3e-5


def test_every_depth_fits_the_labels():
    for finetune in DEPTHS:
        method, task = fit_method("supervised", finetune, steps=12, learning_rate=0.03)
        assert torch.equal(method.predict(task.labeled).argmax(1), task.labels), finetune


@pytest.mark.parametrize(("name", "finetune"), [("fixmatch", "head"), ("supervised", "last_block")])
def test_step_on_cached_views_compiles_to_one_graph(name, finetune, monkeypatch):
    graphs, compile_function = [], torch.compile

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setenv("HARNESS_COMPILE", "always")
    monkeypatch.setattr(
        torch, "compile", lambda step, **_: compile_function(step, backend=record_graph, fullgraph=True, dynamic=False)
    )
    fit_method(name, finetune, steps=4)
    assert len(graphs) == 1


def test_methods_share_cached_views(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path))
    fit_method("fixmatch", "head", steps=1)
    paths = set(tmp_path.glob("views/*/*"))
    fit_method("supervised", "head", steps=1)
    fit_method("owmatch", "head", steps=1, small_crops=0)
    assert paths
    assert set(tmp_path.glob("views/*/*")) == paths


@pytest.mark.parametrize("name", METHODS)
def test_backbone_is_recorded_and_never_counts_as_paper_settings(name):
    scratch, pretrained = resolve_method(name), resolve_method(name, backbone=BACKBONE)
    assert (scratch.is_paper, scratch.advantages.pretrained) == (True, False)
    assert not {"backbone", "finetune", "cached_view_count", "backbone_learning_rate"} & scratch.settings.keys()
    assert (pretrained.is_paper, pretrained.advantages.pretrained) == (False, True)
    assert pretrained.settings["cached_view_count"] == 2
    assert pretrained.settings == resolve_method(name, backbone=BACKBONE, finetune="head").settings
    assert resolve_method(name, backbone=BACKBONE, finetune="all").changed == {"backbone": BACKBONE, "finetune": "all"}


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("preset", ["quick", "short", "paper"])
def test_backbone_replaces_the_presets_size_and_length_on_every_dataset(name, preset):
    cls = BUILTIN_METHODS[name].load()
    for finetune in DEPTHS:
        overrides = {"backbone": BACKBONE, "finetune": finetune}
        for dataset in [entry.name for entry in registry.list_entries("datasets")] + ["folder"]:
            config = cls.Config(**cls.resolve_preset(preset, "ssl", dataset, overrides) | overrides)
            assert config.image_size is None
            assert config.steps <= 10_000
            assert config.learning_rate <= 0.01


def test_backbone_leaves_dwds_diffusion_size_unchanged():
    assert resolve_method("dwd", "short", backbone=BACKBONE).config.diffusion_size == 32
    assert resolve_method("dwd", "quick", backbone=BACKBONE).config.diffusion_size == 16


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("fixmatch", {"finetune": "head"}, "finetune=head has no effect without a backbone"),
        ("fixmatch", {"backbone": BACKBONE, "finetune": ["top"]}, "last_block"),
        ("fixmatch", {"backbone": BACKBONE, "network": "resnet-18"}, "METHOD.backbone="),
        ("fixmatch", {"backbone": "dinov2-smal"}, "dinov2-small"),
        ("ccl", {"backbone": BACKBONE, "backbone_learning_rate": 0.1}, "no effect with finetune=head"),
        ("ccl", {"backbone": BACKBONE, "finetune": "all", "cached_view_count": 3}, "no effect with finetune=all"),
        ("owmatch", {"backbone": BACKBONE, "simclr_steps": 5}, "replaces SimCLR"),
    ],
)
def test_invalid_setting_is_rejected_before_the_run(name, overrides, message):
    with pytest.raises(harness.InputError, match=message):
        resolve_method(name, **overrides)


def test_evaluate_prints_which_methods_an_unscoped_setting_applies_to(run_cli, image_directory):
    outcome = run_cli(
        "evaluate --protocol ssl --shots 2 --seed 0 --method supervised --method fixmatch --method linear_probe",
        f"--set steps=1 --set backbone={BACKBONE} --set supervised.backbone=null --data",
        image_directory,
    )
    assert outcome.code == 0, outcome.err
    assert "The setting backbone applies to fixmatch, linear_probe." in outcome.err
    assert "The setting steps applies to supervised, fixmatch." in outcome.err
