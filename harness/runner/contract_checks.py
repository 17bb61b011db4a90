"""The contract tests for any method: a task of the size of `digits`, and the first few steps of each stage."""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from harness.api.declarations import KNOWN_CLASSES, NOVEL_CLASSES
from harness.api.images import Images
from harness.api.method import Task
from harness.data.datasets.digits import Digits
from harness.runner import saved_model
from harness.runner.configured_method import ConfiguredMethod
from harness.runner.execution import RunResult, run_method
from harness.runner.fitting import predict_scores, seed_generators
from harness.training_loop.resumable_loader import LOADER_ADVICE
from harness.training_loop.step import Step
from harness.utils.errors import HarnessError

STEP_LIMIT = 4
CPU = torch.device("cpu")


@dataclass(frozen=True)
class TaskSize:
    class_count: int
    labeled_count: int
    unlabeled_count: int
    test_count: int

    def describe(self) -> str:
        return (
            f"{self.class_count} classes, {self.labeled_count} labeled, {self.unlabeled_count} unlabeled and "
            f"{self.test_count} test images of 8 x 8 px"
        )


# At least as many labeled and unlabeled images as any protocol's `digits` benchmark has.
FULL_TASK = TaskSize(class_count=10, labeled_count=330, unlabeled_count=1280, test_count=50)
SMALL_TASK = TaskSize(class_count=4, labeled_count=12, unlabeled_count=20, test_count=8)


@dataclass(frozen=True)
class CheckResult:
    name: str
    passed: bool
    detail: str = ""


class _Interruption(BaseException):
    """Simulates a kill signal: a method's `except Exception` does not catch it."""


def run_checks(configured_method: ConfiguredMethod, size: TaskSize) -> Iterator[CheckResult]:
    """Run on the CPU, where a seed determines the scores. A failed shape check skips the other checks."""
    checker = _ContractChecker(configured_method, size)
    checks: dict[str, Callable[[], str | None]] = {
        "shapes and finite scores": checker.check_shapes,
        "same seed, same scores": checker.check_determinism,
        "scores independent of other images": checker.check_batch_independence,
        "training changes something": checker.check_training_effect,
        "resume": checker.check_resume,
        "save and load": checker.check_save_and_load,
    }
    for index, (name, run_check) in enumerate(checks.items()):
        try:
            yield CheckResult(name, True, run_check() or "")
        except Exception as error:
            yield CheckResult(
                name, False, str(error) if isinstance(error, HarnessError) else traceback.format_exc().rstrip()
            )
            if index == 0:
                return


class _ContractChecker:
    # `check_shapes` sets these for the other checks.
    task: Task
    reference_result: RunResult

    def __init__(self, configured_method: ConfiguredMethod, size: TaskSize) -> None:
        self.configured_method, self.size = configured_method, size
        listing = Digits().read()
        self.class_names = list(listing.classes[: size.class_count])
        samples = [sample for sample in listing.samples if sample.label in range(size.class_count)]
        pixels = torch.from_numpy(np.stack([sample.image for sample in samples]))[:, None].expand(-1, 3, -1, -1)
        images, labels = Images.from_tensor(pixels), torch.tensor([sample.label for sample in samples])
        self.test_images = images[: size.test_count]
        self.training_images, self.training_labels = images[size.test_count :], labels[size.test_count :]

    def check_shapes(self) -> str | None:
        """A method must run with or without novel classes, and in each case that its `compare_tags` declare."""
        class_count, tags = self.size.class_count, self.configured_method.source.cls.compare_tags
        runs, errors = [], {}
        for tag, known_count in (KNOWN_CLASSES, class_count), (NOVEL_CLASSES, class_count // 2):
            task = self._build_task(known_count)
            try:
                runs.append((task, self._run(task)))
            except Exception as error:
                if tag in tags:
                    raise
                errors[tag] = error
        if not runs:
            raise errors[KNOWN_CLASSES]
        self.task, self.reference_result = runs[0]
        if KNOWN_CLASSES in errors:
            return f"only with novel classes, as in owssl. With labels for every class: {errors[KNOWN_CLASSES]}"
        if NOVEL_CLASSES not in errors:
            return None
        detail = f"only with labels for every class, as in ssl. With novel classes: {errors[NOVEL_CLASSES]}"
        if self.configured_method.advantages.knows_class_count:
            detail += ". To score only the labeled classes, declare `harness.Advantages(class_count=False)`"
        return detail

    def check_determinism(self) -> None:
        self._check_equals_reference(
            self._run(self.task).scores["test"], "two runs with one seed gave different scores"
        )

    def check_batch_independence(self) -> None:
        self._run(self.task, independence_tolerance=1e-3)

    def check_training_effect(self) -> str | None:
        metadata = self.reference_result.metadata
        if metadata.unchanged_stages:
            raise HarnessError(f"Stage {metadata.unchanged_stages[0]!r} left every weight unchanged.")
        if metadata.notes.get("labels_used") == 0:
            return "it uses no labels"
        relabeled = self._run(replace(self.task, labels=(self.task.labels + 1) % self.task.num_known))
        if np.array_equal(relabeled.scores["test"], self.reference_result.scores["test"]):
            raise HarnessError("other labels gave the same scores. If it uses none, call harness.note(labels_used=0)")
        return None

    def check_resume(self) -> str | None:
        if not (stages := self.reference_result.metadata.curves):
            return "it has no harness.steps loop, so an interrupted run starts again"
        with TemporaryDirectory() as directory:
            for stage in stages:

                def interrupt(current_stage: str, step: Step, stage: str = stage) -> None:
                    if current_stage == stage and step.index == min(2, step.total - 1):
                        raise _Interruption

                try:
                    self._run(self.task, checkpoint_directory=Path(directory), before_step=interrupt)
                except _Interruption:
                    continue
            result = self._run(self.task, checkpoint_directory=Path(directory))
        if result.metadata.resume_error:
            raise HarnessError(result.metadata.resume_error)
        self._check_equals_reference(
            result.scores["test"],
            "a resumed run gave other scores. Put what the loop changes in place in keep=, and the variables that it "
            f"reassigns on `self`. If it cycles over a loader, call next(loader), and {LOADER_ADVICE}",
        )
        return None

    def check_save_and_load(self) -> None:
        with TemporaryDirectory() as directory:
            saved_model.Model(self.reference_result.method, self.class_names, CPU).save(
                path := Path(directory) / "model.safetensors"
            )
            loaded = saved_model.load(path, method=self.configured_method.source.cls, device="cpu")
        seed_generators(0)
        self._check_equals_reference(
            predict_scores(loaded.method, self.task, self.test_images, may_add_outputs=True),
            "the loaded method gave other scores",
        )

    def _build_task(self, known_count: int) -> Task:
        size, labels = self.size, self.training_labels
        # Each image's index within its class.
        ranks = torch.nn.functional.one_hot(labels).cumsum(0).gather(1, labels[:, None])[:, 0] - 1
        is_labeled = (labels < known_count) & (ranks < size.labeled_count // known_count)
        task = Task(
            labeled=self.training_images[is_labeled],
            labels=labels[is_labeled],
            unlabeled=self.training_images[~is_labeled][: size.unlabeled_count],
            num_known=known_count,
            num_outputs=size.class_count,
            class_names=tuple(self.class_names),
            template=Digits.template,
            mirror=False,
        )
        return task.limited_to(self.configured_method.advantages)

    def _run(self, task: Task, **options: Any) -> RunResult:
        return run_method(
            self.configured_method,
            replace(task, labels=task.labels.clone()),
            {"test": self.test_images, "single_image": self.test_images[:1]},
            step_limit=STEP_LIMIT,
            has_novel_classes=task.num_known < self.size.class_count,
            scoring_seed=0,
            **options,
        )

    def _check_equals_reference(self, scores: np.ndarray, message: str) -> None:
        if not np.array_equal(scores, self.reference_result.scores["test"]):
            raise HarnessError(message)
