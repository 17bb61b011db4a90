"""The contract of every shipped method, checked with tiny settings."""

import json

import pytest
import torch

import harness
from harness.api import registry
from harness.kit import augment
from harness.training_loop.loop_context import get_loop_context
from shipped_methods import BUILTIN_METHODS, load_tiny_settings, parametrize_methods
from support import SimulatedInterrupt, generate_noise, has_static_shapes, interrupt_training, record_predictions


def assert_record_is_complete(record, results):
    assert {record.headline, "ece"} <= record.metrics.keys()
    assert ("auroc" in record.metrics) == (record.protocol == "ossl")
    assert record.confusions["test"].to_dense().sum() == record.split.counts["test"]
    assert harness.read_records(results) == [record]


@parametrize_methods
@pytest.mark.parametrize("protocol", ["ossl", "ltssl"])
def test_runs_with_outliers_and_with_imbalance(name, protocol, tmp_path):
    """The tests below cover `ssl` and `owssl`, and test_predict.py covers photos of mixed shapes."""
    [record] = harness.evaluate(protocol, name, seed=0, settings=load_tiny_settings(name), results=tmp_path)
    assert_record_is_complete(record, tmp_path)


@parametrize_methods
def test_resumes_in_every_stage_and_reloads_to_the_same_scores(name, tmp_path, monkeypatch):
    calls = record_predictions(BUILTIN_METHODS[name].load(), monkeypatch)
    options = {"seed": 0, "settings": load_tiny_settings(name), "device": "cpu"}
    [uninterrupted] = harness.evaluate("ssl", name, results=tmp_path / "uninterrupted", save_models=True, **options)
    assert_record_is_complete(uninterrupted, tmp_path / "uninterrupted")
    images, expected = calls[0]

    for stage in uninterrupted.curves:
        with interrupt_training(stage, at=2), pytest.raises(SimulatedInterrupt):
            harness.evaluate("ssl", name, results=tmp_path / "resumed", checkpoint_seconds=0, **options)
    # A run that restarted instead of resuming would be interrupted at step 0.
    with interrupt_training(*uninterrupted.curves, at=0):
        [resumed] = harness.evaluate("ssl", name, results=tmp_path / "resumed", **options)
    assert torch.equal(calls[-1][1], expected)
    assert (resumed.curves, resumed.notes, resumed.weights) == (
        uninterrupted.curves,
        uninterrupted.notes,
        uninterrupted.weights,
    )

    [model_path] = (tmp_path / "uninterrupted").glob("*.safetensors")
    model = harness.load(model_path, device="cpu")
    assert torch.equal(model.scores(images), expected)
    mixed_batch_scores = model.scores(images[:3] + harness.Images.from_tensor(generate_noise(5, images.size)))[:3]
    torch.testing.assert_close(mixed_batch_scores, expected[:3], atol=0.03 * float(expected.abs().max()), rtol=0)


@parametrize_methods
def test_listing_shows_the_advantages_of_the_defaults(name):
    assert BUILTIN_METHODS[name].item.advantages == BUILTIN_METHODS[name].load()().advantages


@parametrize_methods
@pytest.mark.parametrize("preset", ["quick", "short", "paper"])
def test_presets_are_valid_on_every_benchmark(name, preset):
    cls = BUILTIN_METHODS[name].load()
    assert preset in cls.presets or not cls.presets
    for entry in registry.list_entries("benchmarks"):
        cls.Config(**cls.preset_settings(preset, entry.item.protocol, entry.item.data))


@parametrize_methods
def test_passes_harness_check(name, run_cli):
    set_options = [
        f"--set {key}={value if isinstance(value, str) else json.dumps(value, separators=',:')}"
        for key, value in load_tiny_settings(name).items()
    ]
    outcome = run_cli("check --small --method", name, *set_options)
    assert outcome.code == 0, outcome.out
    assert "only with" not in outcome.out, "a shipped method runs with and without novel classes"


@parametrize_methods
def test_each_step_compiles_to_one_graph_with_static_shapes(name, tmp_path, monkeypatch):
    graphs, compile_function = [], torch.compile

    def record_graph(graph, inputs):
        graphs.append((get_loop_context().step.index, graph))
        return graph

    # These take seconds to trace, so test_augment.py traces them once for all methods.
    for function_name in ("rand_augment", "jitter"):
        monkeypatch.setattr(augment, function_name, lambda pixels, **_: pixels.clone())
    monkeypatch.setenv("HARNESS_COMPILE", "always")
    monkeypatch.setattr(
        torch, "compile", lambda step, **_: compile_function(step, backend=record_graph, fullgraph=True, dynamic=False)
    )
    [record] = harness.evaluate(
        "owssl", name, seed=0, settings=load_tiny_settings(name), results=tmp_path, device="cpu"
    )
    assert_record_is_complete(record, tmp_path)
    trained_stages = [stage for stage, curves in record.curves.items() if "loss" in curves]
    assert [index for index, _ in graphs] == [1] * len(trained_stages), "expected exactly one graph per stage"
    assert all(has_static_shapes(graph) for _, graph in graphs)
