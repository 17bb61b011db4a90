"""A job that times one stage of a method at its `paper` settings, and compares its first step with the baseline's."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self
from unittest.mock import patch

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

import harness
from benchmarks import data
from benchmarks.baseline import Baseline, FirstStep, Tuning, compute_gradient_norm, list_parameters
from benchmarks.job import JobContext, Row, require_match
from harness.kit import parallel
from harness.kit.networks import Normalize
from harness.kit.training import Descent
from harness.runner.configured_method import ConfiguredMethod, configure_methods
from harness.runner.execution import run_method
from harness.runner.splits import LoadedBenchmark, SeedSplit
from harness.sweep.timing import time_run
from harness.training_loop import loop
from harness.training_loop.loop import steps
from harness.utils import hardware

SMALL_BATCH_SIZE = 4
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 1e-2


class _HooklessTracker(ModuleTracker):
    """Tracks no modules. torch's hooks fail on a slice of a parameter that was taken under `no_grad`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class StepJob:
    method: str
    baseline: type[Baseline]
    stage = "train"
    protocol = "ssl"
    classes = 10
    split: dict[str, Any] = {"shots": 4}
    settings: dict[str, Any] = {}
    """Overrides of `paper` that shorten the other stages and do not affect this stage's step."""
    batch_settings: tuple[str, ...] = ("batch_size",)
    cpu_divisor = 1
    """On a CPU, both implementations divide the batch size by this."""
    tiny_settings: dict[str, Any] = {"network": "wrn-10-1"}
    check_settings: dict[str, Any] = {}
    """Overrides that make every loss term nonzero in the first step."""

    def time_harness(self, context: JobContext) -> list[Row]:
        configured_method, seed_split = self.configure_method(context), self.create_split(context)
        seconds, note = self.time_steps(context, configured_method, seed_split)
        row, _ = self.build_step_row(context, configured_method, seed_split, seconds, note)
        return [row]

    def time_baseline(self, context: JobContext, tuned: bool) -> list[float]:
        configured_method = self.configure_method(context)
        baseline = self.baseline(
            configured_method.config,
            self.create_split(context).build_task(configured_method.advantages, context.device),
        )
        return [baseline.time_step(Tuning(context, tuned))]

    def check(self, context: JobContext) -> None:
        configured_method = self.configure_method(
            context, **dict.fromkeys(self.batch_settings, SMALL_BATCH_SIZE), **self.check_settings
        )
        task = self.create_split(context, small=True).build_task(configured_method.advantages, context.device)
        first_step = FirstStep()
        with force_float32():
            self.fit_one_step(configured_method, task, lambda: _record_first_step(first_step))
            baseline = self.baseline(configured_method.config, task)
            random_weights = baseline.list_random_weights()
            for weight, value in zip(random_weights, first_step.weights[-len(random_weights) :], strict=True):
                weight.detach().copy_(value)
            torch.manual_seed(0)
            loss = baseline.compute_losses(*baseline.get_replay_inputs(first_step))["loss"]
            loss.backward()
        for name, actual, expected, tolerance in (
            ("loss", first_step.loss, loss.item(), LOSS_TOLERANCE),
            ("gradient norm", first_step.gradient_norm, compute_gradient_norm(baseline.optimizer), GRADIENT_TOLERANCE),
        ):
            require_match(
                math.isclose(actual, expected, rel_tol=tolerance),
                f"the harness's {name} is {actual:.6g}, the baseline's {expected:.6g}",
            )

    def count_training_images(self, context: JobContext) -> int:
        return context.scale_count(50_000, 8 * self.classes)

    def create_split(self, context: JobContext, seed: int = 0, *, small: bool = False) -> SeedSplit:
        images = data.Cifar(self.classes, 6 * self.classes if small else self.count_training_images(context))
        return LoadedBenchmark.resolve(self.protocol, data=images, split=self.split).create_split(seed)

    def get_overrides(self, context: JobContext) -> dict[str, Any]:
        return self.settings | (self.tiny_settings if context.is_tiny else {})

    def configure_method(self, context: JobContext, **extra_overrides: Any) -> ConfiguredMethod:
        benchmark = harness.Benchmark(name="synthetic", protocol=self.protocol, data=f"cifar{self.classes}")
        overrides = self.get_overrides(context)
        [paper_method] = configure_methods([self.method], "paper", overrides, benchmark)
        for name in self.batch_settings:
            overrides[name] = (
                SMALL_BATCH_SIZE if context.is_tiny else paper_method.settings[name] // self.get_batch_divisor(context)
            )
        return configure_methods([self.method], "paper", overrides | extra_overrides, benchmark)[0]

    def get_batch_divisor(self, context: JobContext) -> int:
        return 1 if context.on_gpu or context.is_tiny else self.cpu_divisor

    def count_timed_steps(self, context: JobContext) -> int:
        """The first step warms up, the second may compile, and the last is not timed."""
        return 65 if context.on_gpu and not context.is_tiny else 5

    def time_steps(
        self, context: JobContext, configured_method: ConfiguredMethod, seed_split: SeedSplit
    ) -> tuple[float, str]:
        """Return the seconds per step, and a note that says whether it was compiled."""
        # Compilation would dominate the run time at size=tiny.
        environment = patch.dict(os.environ, {"HARNESS_COMPILE": "never"} if context.is_tiny else {})
        with environment:
            timing = time_run(configured_method, seed_split, context.device, self.count_timed_steps(context))
        notes: dict[object, str] = {None: "not compiled", False: "could not be compiled"}
        backend = timing.notes.get("compiled")
        return timing.step_seconds[self.stage], notes.get(backend, f"compiled by {backend}")

    def build_step_row(
        self, context: JobContext, configured_method: ConfiguredMethod, seed_split: SeedSplit, seconds: float, note: str
    ) -> tuple[Row, harness.Method]:
        """Count the FLOPs of one more step, and return the row and the fitted method."""
        counter = FlopCounterMode(display=False)
        counter.mod_tracker = _HooklessTracker()
        with patch.object(parallel, "get_worker_count", return_value=1):  # The counter sees only its own thread.
            method = self.fit_one_step(
                configured_method, seed_split.build_task(configured_method.advantages, context.device), lambda: counter
            )
        batch = " + ".join(str(configured_method.settings[name]) for name in self.batch_settings)
        note += f"; 1/{divisor} of the paper's batch" if (divisor := self.get_batch_divisor(context)) > 1 else ""
        return Row(f"a step at batch {batch}", seconds, counter.get_total_flops(), note), method

    def fit_one_step(
        self,
        configured_method: ConfiguredMethod,
        task: harness.Task,
        create_observer: Callable[[], AbstractContextManager[Any]],
    ) -> harness.Method:
        """Run one eager step of each stage, and wrap the step of `self.stage` in `create_observer()`."""

        def observe_steps(total: int, *, stage: str = "train", **options: Any) -> Iterator[harness.Step]:
            for step in steps(total, stage=stage, **options):
                with create_observer() if stage == self.stage else nullcontext():
                    yield step

        eager_environment = patch.dict(os.environ, HARNESS_COMPILE="never")
        # Plugins call `harness.steps`, and the kit calls `loop.steps`.
        with (
            eager_environment,
            patch.object(harness, "steps", observe_steps),
            patch.object(loop, "steps", observe_steps),
        ):
            return run_method(configured_method, task, {}, step_limit=1).method


@contextmanager
def force_float32() -> Iterator[None]:
    """Disable bf16 and TF32, whose rounding would hide a small difference between the implementations."""
    with (
        patch.object(hardware, "compute_dtype", lambda device: torch.float32),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        yield


@contextmanager
def _record_first_step(first_step: FirstStep) -> Iterator[None]:
    original_call = Descent.__call__

    def record_call(train_step: Descent, *batch: Any, **options: Any) -> Any:
        first_step.batch = batch
        first_step.weights = [weight.detach().clone() for weight in list_parameters(train_step.optimizer)]
        torch.manual_seed(0)
        losses = original_call(train_step, *batch, **options)
        first_step.loss = float(losses["loss"])
        return losses

    def record_views(module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        if isinstance(module, Normalize):
            first_step.views.append(inputs[0])
            first_step.statistics = module.state_dict()

    def record_gradient_norm(optimizer: torch.optim.Optimizer, *_: object) -> None:
        first_step.gradient_norm = compute_gradient_norm(optimizer)

    with (
        patch.object(Descent, "__call__", record_call),
        register_module_forward_pre_hook(record_views),
        register_optimizer_step_pre_hook(record_gradient_norm),
    ):
        yield
