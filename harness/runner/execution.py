"""`run_method`, through which every command fits a method and scores images."""

import time
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.api.images import Images
from harness.api.method import Method, Task
from harness.results.score_statistics import OutlierDetection
from harness.runner.batch_independence import check_batch_independence
from harness.runner.configured_method import ConfiguredMethod
from harness.runner.failures import convert_system_exit
from harness.runner.fitting import check_class_names, predict_scores, seed_generators
from harness.runner.isolation import isolate_method, list_imported_weights
from harness.runner.outliers import OutlierScorer
from harness.runner.probabilities import ProbabilityConverter
from harness.runner.scoring import TopScores, score_in_chunks
from harness.runner.weights_detection import detect_weights, get_weights_name, hash_weights
from harness.training_loop.checkpoints import Checkpoints, mark_start_time
from harness.training_loop.loop_context import LoopContext, StepCallback
from harness.training_loop.run_metadata import RunMetadata, used_weights
from harness.utils import hardware
from harness.utils.errors import HarnessError


@dataclass(frozen=True, eq=False)
class RunResult:
    method: Method
    task: Task
    scores: dict[str, np.ndarray]
    """Those that `keep_scores` selects."""
    top_scores: dict[str, TopScores]
    metadata: RunMetadata
    seconds: float
    """The duration of fitting and scoring, including the steps before an interruption."""
    scoring_seconds: dict[str, float]
    test_converter: ProbabilityConverter
    """The error of the method's `probabilities`, if any, and with `keep_probabilities` the test images' values."""
    outlier_detection: OutlierDetection | None


def run_method(
    configured_method: ConfiguredMethod,
    task: Task,
    image_sets: Mapping[str, Images],
    *,
    metadata: RunMetadata | None = None,
    checkpoint_directory: Path | None = None,
    checkpoint_seconds: float = 0,
    step_limit: int | None = None,
    before_step: StepCallback | None = None,
    has_novel_classes: bool = False,
    validate_class_names: bool = False,
    keep_scores: bool | Container[str] = True,
    keep_probabilities: bool = False,
    with_confidence: bool = False,
    outliers: Images | None = None,
    scoring_seed: int | None = None,
    independence_tolerance: float | None = None,
) -> RunResult:
    """Fit a new instance of the method on `task`, and score each of `image_sets`, isolated from other runs.

    A caller that passes `metadata` can also read it after a failure. With `independence_tolerance`, the run fails if
    the scores of `image_sets["test"]` depend on their batch. `outliers` are scored last, and outside `seconds`.

    The confidence is always computed for `image_sets["test"]`. With `with_confidence` it is computed for every set, and
    a failure to do so fails the run.
    """
    metadata, advantages = metadata or RunMetadata(configured_method.name), configured_method.advantages
    if not (advantages.pretrained or advantages.auxiliary_models):
        metadata.check_weights = _reject_weights
    loop_context = LoopContext(configured_method.shorter_preset, step_limit, before_step)
    may_add_outputs = has_novel_classes and not advantages.knows_class_count
    scores, top_scores, scoring_seconds = {}, {}, {}
    checkpoint_directory = checkpoint_directory and checkpoint_directory.absolute()  # The method may call `chdir`.
    with (
        metadata.activate(),
        loop_context.activate(),
        isolate_method(configured_method.source.cls) as snapshot,
        _record_weights(configured_method, metadata, checkpoint_directory),
        hardware.configure_device(task.device),
    ):
        start_time = time.monotonic()
        if validate_class_names:
            check_class_names(configured_method, task)
        seed_generators(task.seed)
        with convert_system_exit(f"{configured_method.name}.__init__"):
            method = loop_context.method = configured_method.build()
        if checkpoint_directory:
            loop_context.checkpoints = Checkpoints(checkpoint_directory, method, task.device, checkpoint_seconds)
        with convert_system_exit(f"{configured_method.name}.fit"):
            method.fit(task)
        loop_context.checkpoints = loop_context.step = None

        training_curves = dict(metadata.curves)

        def predict(images: Images) -> np.ndarray:
            scores = predict_scores(method, task, images, may_add_outputs=may_add_outputs)
            # `predict` is called several times, and each call may loop over `harness.steps` under one stage name.
            metadata.curves = dict(training_curves)
            return scores

        test_converter = ProbabilityConverter(method, task.device, with_confidence, keep_probabilities, with_confidence)
        other_converter = ProbabilityConverter(method, task.device, is_required=True) if with_confidence else None
        for name, images in image_sets.items():
            if scoring_seed is not None:
                seed_generators(scoring_seed)
            scoring_start_time = time.monotonic()
            converter = test_converter if name == "test" else other_converter
            top_scores[name], values = score_in_chunks(
                predict,
                images,
                task.num_outputs,
                keep_scores=keep_scores if isinstance(keep_scores, bool) else name in keep_scores,
                compute_confidence=converter.compute_confidence if converter else None,
            )
            if values is not None:
                scores[name] = values
            scoring_seconds[name] = time.monotonic() - scoring_start_time
        seconds = time.monotonic() - start_time + metadata.resumed_seconds
        if independence_tolerance is not None:
            check_batch_independence(predict, image_sets["test"], independence_tolerance)
        outlier_detection = None
        if outliers is not None and len(outliers):
            scorer = OutlierScorer(
                method, predict, task.num_outputs, image_sets["test"], top_scores["test"], test_converter
            )
            outlier_detection = scorer.score_outliers(outliers)
        snapshot.detach(method)
    if advantages.pretrained and not metadata.weights:
        metadata.add_warning(
            "The leaderboard needs the hash of its pre-trained weights: call harness.used_weights in fit."
        )
    return RunResult(
        method, task, scores, top_scores, metadata, seconds, scoring_seconds, test_converter, outlier_detection
    )


@contextmanager
def _record_weights(
    configured_method: ConfiguredMethod, metadata: RunMetadata, checkpoint_directory: Path | None
) -> Iterator[None]:
    """Report the weights that the method loads without calling `used_weights`."""
    names_by_hash: dict[str, str] = {}

    def add_weights(path: Path) -> None:
        name, sha256 = get_weights_name(path), hash_weights(path)
        names_by_hash.setdefault(sha256, name)
        if metadata.check_weights:
            metadata.check_weights(name, sha256)

    for path in list_imported_weights(configured_method.source.cls):
        add_weights(path)
    with detect_weights(add_weights, mark_start_time(checkpoint_directory) if checkpoint_directory else None):
        yield
    # This also raises again if the method caught the exception.
    for sha256, name in names_by_hash.items():
        if sha256 not in metadata.weights.values():
            used_weights(f"{name}#{sha256[:16]}" if name in metadata.weights else name, sha256)


def _reject_weights(name: str, sha256: str | None) -> None:
    raise HarnessError(f"it loads {name} without declaring `advantages = harness.Advantages(pretrained=True)`")
