"""When a training step is compiled, and what happens where it cannot be.

A compiled step draws other random numbers than an eager one. The decision therefore depends only on the stage's step
count and work, never on a clock or on the kernel cache, so that a seed always gives the same run.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness.kit.kernel_cache import configure_kernel_cache
from harness.training_loop.loop_context import get_loop_context
from harness.training_loop.run_metadata import get_run_metadata, note
from harness.utils.errors import InputError
from harness.utils.logging import logger

# Fusion saves a fixed overhead in each step, which repays compilation after this many steps of any size.
KERNEL_MIN_STEPS = {"cpu": 20_000, "cuda": 5_000}
# It also saves memory traffic. This many elements in a stage's backward passes repay a cold compilation twice over.
CPU_MIN_STAGE_WORK = 1e12
# The work of a shorter stage is not counted, and counts as 0.
WORK_MIN_STEPS = 100
# CUDA graphs need only tracing, and save launch overhead, which does not depend on the work.
GRAPH_MIN_STEPS = 1_000


def get_compile_mode() -> str:
    mode = os.environ.get("HARNESS_COMPILE") or "auto"
    if mode not in ("auto", "always", "never"):
        raise InputError(f"HARNESS_COMPILE is {mode!r}; use auto, always or never.")
    return mode


def get_compile_options(device: torch.device, step_count: int, step_work: int) -> dict[str, str] | None:
    """`torch.compile`'s arguments for a stage, or `None` if compiling would not save time."""
    if (mode := get_compile_mode()) == "never":
        return None
    if (
        mode == "always"
        or step_count >= KERNEL_MIN_STEPS[device.type]
        or (device.type == "cpu" and step_count * step_work >= CPU_MIN_STAGE_WORK)
    ):
        return {"backend": "inductor", "mode": "reduce-overhead" if device.type == "cuda" else "default"}
    return {"backend": "cudagraphs"} if device.type == "cuda" and step_count >= GRAPH_MIN_STEPS else None


class WorkCounter(TorchDispatchMode):
    """Sums the elements that operators write. FLOPs would not predict the saving: fusion changes no matrix product."""

    supports_higher_order_operators = True
    work = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = operator(*args, **(kwargs or {}))
        if not getattr(operator, "is_view", False):
            self.work += sum(output.numel() for output in tree_leaves(outputs) if isinstance(output, torch.Tensor))
        return outputs


class CompiledFunction:
    """Runs `callback(function, backward_context, *arguments)`, with `function` compiled if its stage has enough work.

    The callback runs its backward pass inside `backward_context`, which counts the work of a stage's first step. The
    forward pass is not counted: it may build frozen layers on first use, and run them in other threads.

    `torch.compile` guards every Python value that the function reads, so a capture never freezes one by accident.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function = function
        self.device = device
        self._name = getattr(function, "__qualname__", type(function).__qualname__)
        self._compiled: Callable[..., Any] | None = None

    def run(self, callback: Callable[..., Any], *arguments: Any) -> Any:
        context = get_loop_context()
        step = context.step
        if step and self._name not in context.step_work and self._depends_on_work(step.total):
            counter = WorkCounter()
            outputs = callback(self.function, counter, *arguments)
            context.step_work[self._name] = counter.work
            return outputs
        options = get_compile_options(self.device, step.total, context.step_work.get(self._name, 0)) if step else None
        # The first step runs eagerly, so that lazy initialization stays out of the graph.
        if not (step and step.index and options) or self._compiled is self.function:
            return callback(self.function, nullcontext(), *arguments)
        if self._compiled is None:
            if not context.has_compiled:
                configure_kernel_cache()
                # An earlier run's graphs would hold its memory, and count towards the limit on recompiling.
                torch.compiler.reset()
            logger.info(f"{get_run_metadata().title}: compiling for {step.total:,} steps.{context.shorter_preset_hint}")
            self._compiled = torch.compile(self.function, dynamic=False, **options)  # type: ignore[call-overload]
            context.has_compiled = True
            note(compiled=options["backend"])
        torch.compiler.cudagraph_mark_step_begin()
        try:
            return callback(self._compiled, nullcontext(), *arguments)
        except RuntimeError as error:
            # An error in the function itself is raised again by the eager call below.
            reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            title = get_run_metadata().title
            logger.warning(f"{title}: the step cannot be compiled here, and runs eagerly ({reason}).")
            self._compiled = self.function
            note(compiled=False)
            return callback(self.function, nullcontext(), *arguments)

    def _depends_on_work(self, step_count: int) -> bool:
        is_undecided = WORK_MIN_STEPS <= step_count < KERNEL_MIN_STEPS["cpu"] and get_compile_mode() == "auto"
        return self.device.type == "cpu" and is_undecided
