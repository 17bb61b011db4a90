import functools
from pathlib import Path

import platformdirs
import pytest
import torch
from torch import nn
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

import harness
from harness.kit import compiling, geometric, training
from harness.runner.configured_method import configure_methods
from harness.runner.execution import run_method
from harness.runner.splits import LoadedBenchmark
from harness.training_loop.loop_context import LoopContext, get_loop_context
from harness.training_loop.run_metadata import RunMetadata
from support import SimulatedInterrupt, interrupt_training, record_predictions


class Linear(harness.Method):
    name = "linear"

    def fit(self, task):
        pixels = task.labeled.pixels().flatten(1) / 255
        self.layer = nn.Linear(192, 10)
        loss_weight = [1.0]

        def compute_losses(inputs, labels):
            return {"loss": loss_weight[0] * nn.functional.cross_entropy(self.layer(inputs).float(), labels)}

        train_step = training.Descent(compute_losses, torch.optim.SGD(self.layer.parameters(), 0.1, momentum=0.9))
        for step in harness.steps(6, keep=[train_step]):
            loss_weight[0] = 1.0 if step.index < 4 else 0.0
            step.log(train_step(pixels, task.labels))

    def predict(self, images):
        return self.layer(images.pixels().flatten(1) / 255).detach()


def evaluate_linear(results, **options):
    return harness.evaluate("ssl", Linear, seed=0, device="cpu", results=results, **options)[0]


@pytest.fixture
def traced_steps(monkeypatch):
    """Replace `torch.compile` with a stub, and return the indices of the steps that call its result."""
    indices = []

    def compile_stub(function, **_):
        def call(*arguments):
            indices.append(get_loop_context().step.index)
            return function(*arguments)

        return call

    monkeypatch.setattr(torch, "compile", compile_stub)
    return indices


def run_stage(step_count, element_count, set_up=lambda: None):
    """Run three steps of a stage whose backward pass writes `element_count` elements, and return its counted work."""
    weight = torch.ones((), requires_grad=True)

    def compute_losses():
        set_up()
        return {"loss": (weight * torch.ones(element_count)).sum()}

    train_step = training.Descent(compute_losses, torch.optim.SGD([weight], 0.1))
    with RunMetadata().activate(), LoopContext(step_limit=3).activate() as context:
        for _ in harness.steps(step_count):
            train_step()
    return context.step_work


@pytest.mark.parametrize(
    ("step_count", "element_count", "expected_indices"),
    [(10_000, 10, []), (500, 1000, []), (10_000, 1000, [1, 2]), (500, 20_000, [1, 2]), (20_000, 10, [1, 2])],
)
def test_cpu_stage_is_compiled_by_its_work(step_count, element_count, expected_indices, traced_steps, monkeypatch):
    monkeypatch.setattr(compiling, "CPU_MIN_STAGE_WORK", 5e6)
    run_stage(step_count, element_count)
    assert traced_steps == expected_indices


def test_work_excludes_what_the_forward_pass_loads_on_first_use():
    load_weights = functools.cache(lambda: torch.zeros(10**6))
    cold, warm = (run_stage(1000, 10, load_weights) for _ in range(2))
    assert cold == warm != {}


def test_never_disables_compilation(traced_steps, monkeypatch):
    monkeypatch.setenv("HARNESS_COMPILE", "never")
    run_stage(2**20, 10)
    assert traced_steps == []


@pytest.mark.parametrize(
    ("name", "preset", "overrides", "expected_indices"),
    [
        ("fixmatch", "quick", {}, []),
        ("supervised", "quick", {}, []),
        ("supervised", "paper", {"steps": 19_000, "image_size": 32, "batch_size": 40}, [1]),
    ],
)
def test_default_threshold_separates_real_stages(name, preset, overrides, expected_indices, traced_steps):
    loaded_benchmark = LoadedBenchmark.resolve("ssl", "digits")
    [method] = configure_methods([name], preset, overrides, loaded_benchmark.benchmark)
    task = loaded_benchmark.create_split(0).build_task(method.advantages, torch.device("cpu"))
    run_method(method, task, {}, step_limit=2)
    assert traced_steps == expected_indices


def test_resumed_stage_compiles_the_same_steps(tmp_path, traced_steps, monkeypatch):
    monkeypatch.setattr(compiling, "WORK_MIN_STEPS", 1)
    monkeypatch.setattr(compiling, "CPU_MIN_STAGE_WORK", 1)
    with interrupt_training("train", at=3), pytest.raises(SimulatedInterrupt):
        evaluate_linear(tmp_path, checkpoint_seconds=0)
    assert evaluate_linear(tmp_path).notes == {"compiled": "inductor"}
    assert traced_steps == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("step_count", "backend"), [(100, None), (2000, "cudagraphs"), (5000, "inductor")])
def test_cuda_stage_is_compiled_by_its_step_count(step_count, backend):
    assert (compiling.get_compile_options(torch.device("cuda"), step_count, 0) or {}).get("backend") == backend


@pytest.fixture
def find_kernel_directory(tmp_path, monkeypatch, traced_steps):
    """A function that runs a compiled stage with the cache `tmp_path/lab/cache`, and returns Inductor's directory."""
    (tmp_path / "lab").mkdir(0o755)
    (tmp_path / "lab" / "cache").mkdir(0o755)
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "lab" / "cache"))
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda _: tmp_path / "home")

    def find_directory(variable=None):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", variable or default_cache_dir())
        run_stage(2**20, 10)
        return Path(cache_dir())

    return find_directory


def test_kernels_are_kept_in_a_private_directory_of_the_cache(tmp_path, find_kernel_directory):
    directory = find_kernel_directory()
    assert directory.parent == tmp_path / "lab" / "cache"
    assert directory.stat().st_mode & 0o077 == 0
    assert find_kernel_directory() == directory


def test_torchs_own_variable_takes_precedence(tmp_path, find_kernel_directory):
    assert find_kernel_directory(str(tmp_path / "mine")) == tmp_path / "mine"


@pytest.mark.parametrize("levels_up", [0, 1, 2])
def test_kernels_are_not_kept_where_a_group_can_replace_them(levels_up, tmp_path, find_kernel_directory):
    directory = find_kernel_directory()
    [directory, *directory.parents][levels_up].chmod(0o2775)
    assert find_kernel_directory().parent == tmp_path / "home"


def test_missing_compiler_falls_back_to_eager_mode(tmp_path, monkeypatch, capsys):
    calls = record_predictions(Linear, monkeypatch)
    evaluate_linear(tmp_path / "eager")
    monkeypatch.setenv("HARNESS_COMPILE", "always")
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        record = evaluate_linear(tmp_path)
    assert "cannot be compiled here" in capsys.readouterr().err
    assert record.notes == {"compiled": False}
    assert torch.equal(calls[0][1], calls[1][1])


@pytest.mark.slow
def test_compiled_run_matches_eager_tracks_python_values_and_resumes(tmp_path, monkeypatch):
    calls = record_predictions(Linear, monkeypatch)
    evaluate_linear(tmp_path / "eager")
    monkeypatch.setenv("HARNESS_COMPILE", "always")
    record = evaluate_linear(tmp_path / "compiled")
    assert record.notes == {"compiled": "inductor"}
    assert record.curves["train"]["loss"][4:] == [0, 0]
    torch.testing.assert_close(calls[1][1], calls[0][1], atol=0.01, rtol=0)
    with interrupt_training("train", at=3), pytest.raises(SimulatedInterrupt):
        evaluate_linear(tmp_path, checkpoint_seconds=0)
    evaluate_linear(tmp_path)
    assert torch.equal(calls[2][1], calls[1][1])


@pytest.mark.slow
def test_inductor_compiles_a_slice_of_a_shifted_image():
    pixels, offset = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8), torch.randint(-4, 9, (8, 2))

    def crop(pixels, offset):
        return geometric.shift(pixels, offset, offset[:, 0] < 0)[:, :, :28, :28].float()

    assert torch.equal(torch.compile(crop, dynamic=False)(pixels, offset), crop(pixels, offset))
