"""Every shipped method on CUDA. `HARNESS_TEST_DEVICE=cpu` runs these tests on a machine without CUDA."""

import copy
import os
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
lazy from torch._inductor import config as inductor_config

import harness
from harness.kit import training
from harness.training_loop import loop
from harness.training_loop.loop import steps
from harness.training_loop.loop_context import LoopContext
from harness.training_loop.run_metadata import RunMetadata
from harness.utils import hardware
from shipped_methods import (
    BUILTIN_METHODS,
    FINETUNE_CASES,
    get_backbone_settings,
    load_tiny_settings,
    parametrize_methods,
)
from support import SimulatedInterrupt, interrupt_training, patch_steps, record_predictions

DEVICE = os.environ.get("HARNESS_TEST_DEVICE", "cuda")
pytestmark = [] if DEVICE == "cpu" else pytest.mark.gpu
WITHOUT_TRAINING_LOOP = {"zsclip", "linear_probe", "gda", "transclip", "hybrid"}
TRAINED_METHODS = [name for name in BUILTIN_METHODS if name not in WITHOUT_TRAINING_LOOP]
# Their tiny settings train on cached views, where `paper` augments in each step. The cache is filled in chunks
# whose size depends on the device, so two devices assign the same random numbers to different views.
UNCACHED_VIEW_SETTINGS = {"coop": {"cached_views": None}} | dict.fromkeys(
    ["simgcd", "cscowssl", "textgcd"], {"view_bank": None}
)
DWD_PIXEL_SPACE_SETTINGS = {"autoencoder_steps": 0}
BACKBONE_CASES = [
    pytest.param(name, get_backbone_settings(name, depth), id=f"{name}-{depth}") for name, depth in FINETUNE_CASES
]
RANDOM_FUNCTIONS = {getattr(torch, name + suffix) for name in ("rand", "randn", "randint") for suffix in ("", "_like")}
RANDOM_FUNCTIONS |= {torch.randperm, torch.multinomial}
IN_PLACE_RANDOM_FUNCTIONS = {torch.Tensor.normal_, torch.Tensor.uniform_}


@pytest.fixture(autouse=True)
def eager_mode(monkeypatch):
    monkeypatch.setenv("HARNESS_COMPILE", "never")


@pytest.fixture
def float32(monkeypatch):
    monkeypatch.setattr(hardware, "compute_dtype", lambda device: torch.float32)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture
def float16(monkeypatch):
    """The precision of a T4 or V100, on any device."""
    monkeypatch.setattr(hardware, "compute_dtype", lambda device: torch.float16)


@pytest.fixture
def streamed(monkeypatch):
    """Force streaming: no pixel tensor fits on the device."""
    monkeypatch.setattr(hardware, "fits_on", lambda device, size_in_bytes: False)
    torch.zeros(1, device=DEVICE)
    if not torch.cuda.is_initialized():  # Pinning needs a CUDA driver, which a simulated device lacks.
        monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)


@pytest.fixture
def evaluate(name, tmp_path, monkeypatch):
    """A function that runs the method, and returns its record and its scores for the test images."""
    calls = record_predictions(BUILTIN_METHODS[name].load(), monkeypatch)

    def evaluate(directory, device=DEVICE, overrides=None, **options):
        settings = load_tiny_settings(name) | (overrides or {})
        [record] = harness.evaluate(
            "ssl", name, seed=0, settings=settings, device=device, results=tmp_path / directory, **options
        )
        return record, calls[-1][1].cpu()

    return evaluate


class CpuRandomMode(TorchFunctionMode):
    """Samples all random numbers from the CPU's generator, so that every device gets the same values."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if function in IN_PLACE_RANDOM_FUNCTIONS:  # CCL initializes layers that are already on the device.
            tensor, *parameters = arguments
            return tensor.copy_(function(tensor.cpu(), *parameters, **options))
        if function not in RANDOM_FUNCTIONS:
            return function(*arguments, **options)
        device = options.pop("device", None)
        if isinstance(template := arguments[0] if arguments else None, torch.Tensor):
            device, arguments = device or template.device, (template.cpu().contiguous(), *arguments[1:])
        return function(*arguments, **options).to(device or "cpu")


@contextmanager
def set_sync_debug_mode(mode):
    """With mode="error", a host-device synchronization raises. No-op on a CPU."""
    if DEVICE == "cpu":
        yield
        return
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@contextmanager
def record_gradients():
    """Yield a list to which each optimizer step appends its flattened gradients."""
    gradients = []

    def append_gradient(optimizer, *_):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        gradients.append([weight.grad.flatten().clone() for weight in parameters if weight.grad is not None])

    with register_optimizer_step_pre_hook(append_gradient):
        yield gradients


def get_losses(record):
    return [value for curves in record.curves.values() for value in curves.get("loss", [])]


def assert_same_run(actual, expected, tolerance):
    """Rounding errors accumulate over steps, so the first loss has a tenth of `tolerance`."""
    (record, scores), (expected_record, expected_scores) = actual, expected
    assert record.curves.keys() == expected_record.curves.keys()
    losses, expected_losses = get_losses(record), get_losses(expected_record)
    assert losses[:1] == pytest.approx(expected_losses[:1], rel=tolerance / 10)
    assert losses == pytest.approx(expected_losses, rel=tolerance)
    assert (scores - expected_scores).norm() <= tolerance * expected_scores.norm()


@parametrize_methods
def test_device_run_matches_cpu_run(name, evaluate, float32):
    with CpuRandomMode():
        runs = [
            evaluate(f"run {index}", device, UNCACHED_VIEW_SETTINGS.get(name))
            for index, device in enumerate([DEVICE, "cpu"])
        ]
    assert runs[0][0].device == hardware.get_device_name(torch.device(DEVICE))
    assert bool(runs[0][0].curves) == (name in TRAINED_METHODS)
    assert_same_run(*runs, tolerance=0.03)


@pytest.mark.parametrize(("name", "overrides"), BACKBONE_CASES)
def test_backbone_run_matches_cpu_run(name, overrides, evaluate, float32):
    with CpuRandomMode():
        runs = [evaluate(f"run {index}", device, overrides) for index, device in enumerate([DEVICE, "cpu"])]
    assert_same_run(*runs, tolerance=0.03)


@pytest.mark.parametrize("name", TRAINED_METHODS)
def test_first_mixed_precision_loss_is_close_to_float32(name, evaluate, request):
    mixed, _ = evaluate("mixed")
    request.getfixturevalue("float32")
    full, _ = evaluate("full")
    stage = next(iter(full.curves))
    assert mixed.curves[stage]["loss"][0] == pytest.approx(full.curves[stage]["loss"][0], rel=0.05)


@parametrize_methods
def test_float16_matches_float32(name, evaluate, float16, request):
    """In the first step: later steps of these tiny runs amplify rounding, and flip pseudo-labels."""
    with record_gradients() as half_gradients:
        half, half_scores = evaluate("half")
    request.getfixturevalue("float32")
    with record_gradients() as full_gradients:
        full, full_scores = evaluate("full")
    assert (half.precision, full.precision) == ("fp16", "fp32")
    if name in WITHOUT_TRAINING_LOOP:
        assert (half_scores - full_scores).norm() <= 0.01 * full_scores.norm()
    else:
        assert get_losses(half)[0] == pytest.approx(get_losses(full)[0], rel=0.005)
        assert torch.cosine_similarity(torch.cat(half_gradients[0]), torch.cat(full_gradients[0]), dim=0) > 0.95


@pytest.mark.parametrize(
    ("capability", "expected"),
    [((6, 0), torch.float32), ((7, 0), torch.float16), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)],
)
def test_precision_follows_the_compute_capability(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert hardware.compute_dtype.__wrapped__(torch.device("cuda")) == expected


def create_linear_step(**optimizer_options):
    """Its loss is `factor * weight`, through a matrix product that autocast lowers. The weight starts at 0."""
    weight = torch.zeros(1, 1, device=DEVICE, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 1.0, momentum=0.5, **optimizer_options)

    def compute_losses(factor):
        return {"loss": factor * (torch.ones_like(weight) @ weight).float().sum()}

    return training.Descent(compute_losses, optimizer), weight


@pytest.mark.parametrize("fused", [True, False])
def test_loss_scaling_keeps_a_gradient_that_underflows_float16(fused, float16):
    train_step, weight = create_linear_step(fused=fused)
    train_step(2.0**-30)
    assert weight.item() == -(2.0**-30)


@pytest.mark.parametrize("fused", [True, False])
def test_overflow_skips_the_step_and_the_reduced_scale_is_resumed(fused, float16, monkeypatch):
    """64 × 1024 overflows float16, and 64 × 512 does not."""
    monkeypatch.setattr(torch, "empty_like", lambda tensor, **_: torch.full_like(tensor, torch.nan))
    train_step, weight = create_linear_step(fused=fused)
    train_step(64.0)
    assert weight.item() == 0
    resumed, resumed_weight = create_linear_step(fused=fused)
    resumed.load_state_dict(copy.deepcopy(train_step.state_dict()))
    train_step(64.0)
    resumed(64.0)
    assert weight.item() == resumed_weight.item() == -64


@pytest.mark.parametrize("name", TRAINED_METHODS)
def test_streamed_run_matches_resident_run(name, evaluate, float32, request):
    resident = evaluate("resident", overrides=UNCACHED_VIEW_SETTINGS.get(name))
    request.getfixturevalue("streamed")
    assert_same_run(evaluate("streamed", overrides=UNCACHED_VIEW_SETTINGS.get(name)), resident, tolerance=0.01)


@pytest.mark.parametrize("mode", ["default", "streamed", "float16"])
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((name, {}) for name in TRAINED_METHODS),
        *UNCACHED_VIEW_SETTINGS.items(),
        ("dwd", DWD_PIXEL_SPACE_SETTINGS),
        *BACKBONE_CASES,
    ],
)
def test_no_step_synchronizes_with_the_device(name, overrides, mode, evaluate, monkeypatch, request):
    """Curves are synchronized between steps. Warm-up steps and DWD's redraw stage may synchronize."""
    if mode != "default":
        request.getfixturevalue(mode)
    guarded_stages = set()

    def guard_steps(total, *, stage="train", **options):
        for step in steps(total, stage=stage, **options):
            if step.index < loop.WARM_UP_STEPS or stage == "redraw":
                yield step
                continue
            guarded_stages.add(stage)
            with set_sync_debug_mode("error"):
                yield step

    patch_steps(monkeypatch, guard_steps)
    # If a step fails, its generator is left open.
    with set_sync_debug_mode("default"):
        record, _ = evaluate("run", overrides=overrides)
    assert guarded_stages == set(record.curves) - {"redraw"}


@pytest.mark.gpu
def test_sync_debug_mode_detects_a_device_to_host_copy():
    with set_sync_debug_mode("error"), pytest.raises(RuntimeError, match="synchroniz"):
        torch.ones(1, device="cuda").item()


@pytest.mark.parametrize("name", TRAINED_METHODS)
def test_resumes_in_every_stage(name, evaluate, float32):
    """With a tolerance, because some CUDA kernels sum in a nondeterministic order."""
    uninterrupted = evaluate("uninterrupted")
    for stage in uninterrupted[0].curves:
        with interrupt_training(stage, at=2), pytest.raises(SimulatedInterrupt):
            evaluate("resumed", checkpoint_seconds=0)
    # A run that restarted instead of resuming would be interrupted at step 0.
    with interrupt_training(*uninterrupted[0].curves, at=0):
        assert_same_run(evaluate("resumed"), uninterrupted, tolerance=0.01)


@pytest.fixture(params=["cudagraphs", "inductor"])
def enable_compilation(request, monkeypatch):
    """A function that enables compilation of every stage with this backend, and returns the backend's name."""
    if request.param == "cudagraphs" and DEVICE == "cpu":
        pytest.skip("needs a CUDA device")

    def enable():
        monkeypatch.setenv("HARNESS_COMPILE", "always" if request.param == "inductor" else "auto")
        monkeypatch.setattr("harness.kit.compiling.GRAPH_MIN_STEPS", 1)
        return request.param

    return enable


@pytest.mark.parametrize(
    ("name", "overrides"), [*(pytest.param(name, {}, id=name) for name in TRAINED_METHODS), *BACKBONE_CASES]
)
def test_compiled_run_matches_eager_run(name, overrides, evaluate, float32, enable_compilation):
    eager = evaluate("eager", overrides=overrides)
    backend = enable_compilation()
    # Inductor otherwise uses a separate generator. For the cudagraphs backend, the same option keeps dead copies of
    # the forward pass's random operations in the backward graph, where they advance the generator.
    with inductor_config.patch(fallback_random=True) if backend == "inductor" else nullcontext():
        compiled = evaluate("compiled", overrides=overrides)
    assert compiled[0].notes["compiled"] == backend
    assert_same_run(compiled, eager, tolerance=0.03)


def test_compiled_step_resamples_random_values_from_the_seed(enable_compilation):
    def collect_samples(seed):
        torch.manual_seed(seed)
        weight = torch.ones(8, device=DEVICE, requires_grad=True)

        def compute_losses():
            samples = torch.rand(8, device=DEVICE)
            return {"loss": (weight * samples).sum(), "sample": samples[0]}

        train_step = training.Descent(compute_losses, torch.optim.SGD([weight], 0.1))
        with RunMetadata().activate() as metadata, LoopContext().activate():
            values = [float(train_step()["sample"]) for _ in harness.steps(6)]
        assert metadata.notes["compiled"] == backend
        return values

    backend = enable_compilation()
    first, repeated, other = collect_samples(0), collect_samples(0), collect_samples(1)
    assert first == repeated
    assert len({*first, *other}) == 12
