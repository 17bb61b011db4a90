"""The step iterator: progress, a time estimate, curves, checkpoints and resume for any training loop."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from harness.training_loop import state_snapshot
from harness.training_loop.iterator_monitor import IteratorMonitor
from harness.training_loop.loop_context import get_loop_context
from harness.training_loop.resumable_loader import LOADER_ADVICE
from harness.training_loop.run_metadata import get_run_metadata, warn
from harness.training_loop.step import Curves, Step
from harness.training_loop.value_stream import get_value_stream
from harness.utils.errors import HarnessError
from harness.utils.logging import format_duration, logger, show_progress

CURVE_POINT_COUNT = 50
WARM_UP_STEPS = 2
ESTIMATE_AFTER_SECONDS = 5
LONG_RUN_SECONDS = 180


class _OptimizerMonitor:
    """A global pre-step hook that stores the initial weights of every optimizer used in a stage."""

    def __init__(self) -> None:
        self.initial_weights: dict[torch.optim.Optimizer, list[torch.Tensor]] = {}

    def __call__(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer not in self.initial_weights:
            self.initial_weights[optimizer] = [
                weight.detach().to("cpu", copy=True) for weight in _list_weights(optimizer)
            ]

    def are_weights_unchanged(self) -> bool:
        return bool(self.initial_weights) and all(
            torch.equal(initial, weight.detach().cpu())
            for optimizer, initial_weights in self.initial_weights.items()
            for initial, weight in zip(initial_weights, _list_weights(optimizer), strict=False)
        )

    def is_covered_by(self, saved: object) -> bool:
        """Whether a checkpoint of `saved` includes every monitored optimizer, its scheduler and its weights."""
        contents = list(_iterate_contents(saved))
        saved_ids = {id(item) for item in contents}
        scheduled = [item.optimizer for item in contents if isinstance(item, LRScheduler)]
        unscheduled = [optimizer for optimizer in self.initial_weights if optimizer not in scheduled]
        if any("initial_lr" in optimizer.param_groups[0] for optimizer in unscheduled):
            return False
        required = [item for optimizer in self.initial_weights for item in (optimizer, *_list_weights(optimizer))]
        return all(id(item) in saved_ids for item in required)


def _list_weights(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _iterate_contents(value: object) -> Iterator[object]:
    yield value
    if isinstance(value, torch.nn.Module):
        yield from value.parameters()
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_contents(item)
    elif hasattr(value, "state_dict") and not isinstance(value, LRScheduler):
        yield getattr(value, "optimizer", None)


def steps(total: int, *, stage: str = "train", keep: Sequence[object] = ()) -> Iterator[Step]:
    """Loop for `total` steps. After an interruption, the loop resumes from its last checkpoint.

    A checkpoint holds the method's attributes, the random state, the position of each `ResumableLoader`, and `keep`:
    whatever else the loop changes, such as optimizers, schedulers, modules, and tensors, arrays, lists or dicts that
    are updated in place. Each loop of a method needs a unique `stage` name. The code before and between loops runs
    again on resuming.
    """
    metadata, context = get_run_metadata(), get_loop_context()
    if stage in metadata.curves:
        raise HarnessError(f"two loops are both named {stage!r}; pass harness.steps a unique stage= per loop")
    _validate_keep(keep)
    keep = [*keep, *(metadata.loaders or ())]
    title = " ".join(filter(None, [metadata.title, stage]))
    checkpoints, stream = context.checkpoints, get_value_stream()
    curves, monitor, iterator_monitor = Curves(stage, stream), _OptimizerMonitor(), IteratorMonitor(context.method)
    start_step, previous_seconds, is_finished = 0, 0.0, False
    context.step_work = {}
    if checkpoints and (saved := checkpoints.resume(stage, keep)):
        start_step, previous_seconds, is_finished = saved["done"], saved["seconds"], saved["finished"]
        vars(curves).update(saved["curves"])
        context.step_work = saved.get("step_work", {})
        metadata.resumed_seconds += previous_seconds
        logger.info(f"{title}: resuming at step {start_step} of {total}")
    metadata.curves[stage], metadata.initial_values[stage] = curves.points, curves.initial_values
    metadata.curve_steps[stage] = curves.steps
    if is_finished:
        return

    start_time = time.monotonic()
    estimator = _TimeEstimator(title, total, context.shorter_preset_hint)
    window_size, end_step = math.ceil(total / CURVE_POINT_COUNT), min(total, context.step_limit or total)

    def save_checkpoint(completed_count: int) -> None:
        assert checkpoints is not None
        if stream:  # A resumed run does not log the steps before its checkpoint again.
            stream.flush()
        if not monitor.is_covered_by([checkpoints.method.state_dict(), keep]):
            checkpoints.disable("put its optimizer, scheduler and network on `self` or in harness.steps(keep=[...])")
        if iterator_monitor.has_advanced_iterator():
            checkpoints.disable(f"the position of its iterator cannot be saved; {LOADER_ADVICE}, and call next(loader)")
        seconds = previous_seconds + time.monotonic() - start_time
        progress = {
            "done": completed_count,
            "finished": completed_count == end_step,
            "seconds": seconds,
            "curves": curves.state_dict(),
            "step_work": context.step_work,
        }
        checkpoints.save(stage, keep, progress)

    with (
        _suspend_loader_registration(),
        register_optimizer_step_pre_hook(monitor),
        show_progress(title, total, start_step, curves.format_latest_values) as advance,
    ):
        for index in range(start_step, end_step):
            step = context.step = Step(index, total, curves)
            if context.before_step:
                context.before_step(stage, step)
            yield step
            completed_count = index + 1
            advance(1)
            if stream and stream.is_due:
                stream.flush()
            if end_step == total:
                estimator.update(completed_count)
            if completed_count % window_size == 0 or completed_count == end_step:
                curves.close_window(completed_count)
            is_checkpoint_due = checkpoints and checkpoints.is_due and completed_count < end_step
            if is_checkpoint_due and not iterator_monitor.scan_heap_once(keep):
                save_checkpoint(completed_count)

    context.step = None
    if start_step == 0 and monitor.are_weights_unchanged():
        metadata.unchanged_stages.append(stage)
        warn(f"Stage {stage!r} left every weight unchanged.")
    if end_step == total and "accepted" in curves.points and not any(curves.points["accepted"]):
        warn(f"No pseudo-label was ever accepted in stage {stage!r}.")
    if checkpoints:
        save_checkpoint(end_step)


def _validate_keep(keep: Sequence[object]) -> None:
    for item in keep:
        if not state_snapshot.can_be_restored(item):
            advice = "put it on `self`"
            if isinstance(item, DataLoader | _BaseDataLoaderIter):
                advice = LOADER_ADVICE
            elif isinstance(item, Iterator):
                advice = f"if it cycles over a loader, call next(loader) instead, and {LOADER_ADVICE}"
            raise HarnessError(f"keep= holds a {type(item).__name__}, which cannot be restored in place; {advice}")


@contextmanager
def _suspend_loader_registration() -> Iterator[None]:
    metadata = get_run_metadata()
    loaders, metadata.loaders = metadata.loaders, None
    try:
        yield
    finally:
        metadata.loaders = loaders


class _TimeEstimator:
    """Logs a stage's remaining time once. Warm-up steps include loading and compilation, and are excluded."""

    def __init__(self, title: str, total: int, hint: str) -> None:
        self.title, self.total, self.hint = title, total, hint
        self.warm_up_end, self.step_count = (0, 0.0), 0
        self.has_logged = False

    def update(self, completed_count: int) -> None:
        self.step_count += 1
        if self.step_count <= WARM_UP_STEPS:
            self.warm_up_end = completed_count, time.monotonic()
        elapsed = time.monotonic() - self.warm_up_end[1]
        if self.has_logged or elapsed < ESTIMATE_AFTER_SECONDS or completed_count in (self.warm_up_end[0], self.total):
            return
        self.has_logged = True
        remaining_seconds = elapsed / (completed_count - self.warm_up_end[0]) * (self.total - completed_count)
        hint = self.hint if remaining_seconds > LONG_RUN_SECONDS else ""
        logger.info(f"{self.title}: about {format_duration(remaining_seconds)} left at this rate.{hint}")
