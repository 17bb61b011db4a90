"""One run: a method, on one seed's split, from `fit` to its record."""

import platform
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from harness.api.images import Images
from harness.api.protocol import Protocol, Role
from harness.api.tracker import Tracker
from harness.results.record import Identity, Record, format_file_name
from harness.results.record_checks import read_verified_record
from harness.runner.batch_independence import RELATIVE_TOLERANCE
from harness.runner.configured_method import ConfiguredMethod, strip_directories
from harness.runner.execution import RunResult, run_method
from harness.runner.failures import save_curves_on_failure
from harness.runner.installed_sources import read_run_sources
from harness.runner.metrics import compute_metric_fields
from harness.runner.outliers import select_outliers
from harness.runner.rejection import fit_rejector
from harness.runner.save_check import check_savable_before_training
from harness.runner.saved_model import Model, check_savable
from harness.runner.splits import SeedSplit
from harness.runner.tracking import format_run_name, track_run
from harness.runner.tuning_log import track_tuning, update_tuning
from harness.training_loop import serialization
from harness.training_loop.loop_context import StepCallback
from harness.training_loop.run_metadata import RunMetadata
from harness.utils import hardware
from harness.utils.errors import HarnessError, InputError
from harness.utils.files import DISTRIBUTION_NAME, acquire_lock, write_atomically
from harness.utils.logging import format_duration, logger

LIBRARIES = {"torch": "torch", "numpy": "numpy", "PIL": "pillow", "torchvision": "torchvision"}
LIBRARIES |= {"open_clip": "open_clip_torch", "timm": "timm", "diffusers": "diffusers"}


@dataclass(frozen=True, eq=False)
class Run:
    seed_split: SeedSplit
    configured_method: ConfiguredMethod
    device: torch.device
    results: Path
    checkpoint_seconds: float
    save_model: bool = False
    tuning_trials: int | None = None
    """The number of trials that the user declares for a search in another results directory."""
    description: str = ""
    """What distinguishes this run from the command's others of the same method and seed."""
    trackers: tuple[type[Tracker], ...] = ()

    @property
    def title(self) -> str:
        title = f"{self.configured_method.name} seed {self.seed_split.seed}"
        return f"{title} ({self.description})" if self.description else title

    @cached_property
    def identity(self) -> Identity:
        loaded_benchmark = self.seed_split.loaded_benchmark
        fields: dict[str, Any] = (
            loaded_benchmark.identity | self.configured_method.identity | {"definition": loaded_benchmark.definition}
        )
        return Identity(**fields, split=self.seed_split.summary, seed=self.seed_split.seed)

    def get_or_create_record(self, again: bool = False) -> Record:
        """Return the record of an earlier attempt, unless there is none or `again` is set; then execute the run."""
        with self.acquire_lock():
            earlier_records = [
                update_tuning(record, self.results, self.tuning_trials) for record in self.read_records()
            ]
            if earlier_records and not again:
                logger.info(f"{self.title}: finished earlier; --again repeats it.")
                return earlier_records[0]
            if self.save_model:
                task = self.seed_split.build_task(self.configured_method.advantages, self.device)
                check_savable_before_training(self.configured_method, task)
            name = format_run_name(self.identity, self.configured_method.changed, len(self._list_record_paths()) + 1)
            with track_run(self.trackers, self.identity, name, self.results, self.device) as send_metrics:
                result = self.execute(self.get_scored_images(), self.title)
                record = (None if again else self._find_record_without_model(result)) or self.write_record(result)
                send_metrics(record.metrics)
            if self.save_model:
                self._save_model(result, self.results / record.file_name)
            self.remove_checkpoints()
        logger.info(f"{self.title}: {record.headline} {record.score:.2f} in {format_duration(record.seconds)}")
        return record

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Excludes other processes from this run."""
        return acquire_lock(self._checkpoint_directory.with_suffix(".lock"), activity=f"running {self.title}")

    def remove_checkpoints(self) -> None:
        shutil.rmtree(self._checkpoint_directory, ignore_errors=True)

    def read_records(self) -> Iterator[Record]:
        """The records of earlier attempts whose files are intact."""
        for path in self._list_record_paths():
            with suppress(InputError, FileNotFoundError):
                if self.save_model:
                    serialization.verify_state(path.with_suffix(".safetensors"))
                yield read_verified_record(path)

    def get_scored_images(self) -> dict[str, Images]:
        """The image sets whose scores go into the record."""
        split = self.seed_split.split
        roles: list[Role] = ["test", "unlabeled"] if split.score_pool and len(split.unlabeled) else ["test"]
        return {role: self.seed_split.load_images(role, self.device) for role in roles}

    def execute(
        self,
        image_sets: Mapping[str, Images],
        title: str,
        before_step: StepCallback | None = None,
        with_confidence: bool = False,
        with_named_predictions: bool = True,
    ) -> RunResult:
        """Start or resume the run. Call it with the lock held."""
        metadata, loaded_benchmark = RunMetadata(title), self.seed_split.loaded_benchmark
        has_score_metrics = loaded_benchmark.protocol.has_score_metrics()
        needs_scores = has_score_metrics or (with_named_predictions and self._has_named_predictions)
        outliers = select_outliers(self.seed_split)
        with save_curves_on_failure(metadata, self._checkpoint_directory):
            return run_method(
                self.configured_method,
                self.seed_split.build_task(self.configured_method.advantages, self.device),
                image_sets,
                metadata=metadata,
                checkpoint_directory=self._checkpoint_directory,
                checkpoint_seconds=self.checkpoint_seconds,
                before_step=before_step,
                has_novel_classes=bool(self.seed_split.split.novel),
                validate_class_names=not loaded_benchmark.is_published,
                keep_scores={"test"} if needs_scores else False,
                keep_probabilities=has_score_metrics,
                with_confidence=with_confidence,
                outliers=loaded_benchmark.data.select_images(outliers, self.device) if len(outliers) else None,
                independence_tolerance=RELATIVE_TOLERANCE if "test" in image_sets else None,
            )

    def write_record(self, result: RunResult) -> Record:
        outputs = result.top_scores["test"].outputs
        if len(outputs) > 1 and len(np.unique(outputs)) == 1:
            result.metadata.add_warning("One class was predicted for every test image.")
        record = track_tuning(self._build_record(result), self.results, self.tuning_trials)
        for name, pixels in result.metadata.pictures.items():
            with write_atomically((self.results / record.file_name).with_suffix(f".{name}.png")) as temporary:
                Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(temporary, "PNG")
        record.write(self.results)
        return record

    def build_model(self, result: RunResult) -> Model:
        """The fitted method, with the names of its outputs, its preprocessing and its rejector."""
        task, weights = result.task, result.metadata.weights
        named_count = task.num_outputs if self.configured_method.advantages.novel_class_names else task.num_known
        classes = self.seed_split.summary.classes[:named_count]
        variant = self.seed_split.loaded_benchmark.variant.suffix
        code_hashes, transform = self.configured_method.code_hashes, self.seed_split.loaded_benchmark.transform
        rejector = fit_rejector(self.configured_method, self.seed_split, self.device)
        return Model(
            result.method,
            classes,
            self.device,
            task.labeled.side,
            variant,
            weights,
            code_hashes,
            transform,
            rejector=rejector,
        )

    @property
    def _has_named_predictions(self) -> bool:
        """Whether the protocol derives further predictions from this method's score matrix."""
        protocol_class = type(self.seed_split.loaded_benchmark.protocol)
        is_overridden = protocol_class.named_predictions is not Protocol.named_predictions
        return is_overridden and self.configured_method.advantages.novel_class_names

    def _find_record_without_model(self, result: RunResult) -> Record | None:
        """An earlier record of the same predictions, so that a run that only supplies its model adds no record."""
        if not (self.save_model and (records := list(replace(self, save_model=False).read_records()))):
            return None
        confusions = self._build_record(result).confusions
        for record in records:
            if record.confusions == confusions:
                return update_tuning(record, self.results, self.tuning_trials)
        check_savable(result.method, self.device)
        return None

    def _save_model(self, result: RunResult, record_path: Path) -> None:
        try:
            self.build_model(result).save(record_path.with_suffix(".safetensors"))
        except HarnessError as error:
            raise HarnessError(f"its record is {record_path}, but its model was not saved: {error}") from error

    @property
    def _checkpoint_directory(self) -> Path:
        return self.results / ".partial" / self.identity.key

    def _list_record_paths(self) -> list[Path]:
        paths = (self.results / format_file_name(self.identity.key, attempt) for attempt in count(1))
        return list(takewhile(Path.exists, paths))

    def _build_record(self, result: RunResult) -> Record:
        configured_method, seed_split, metadata = self.configured_method, self.seed_split, result.metadata
        loaded_benchmark = seed_split.loaded_benchmark
        top_scores = {role: result.top_scores[role] for role in seed_split.role_indices if role in result.top_scores}
        named_scores = result.scores.get("test") if self._has_named_predictions else None
        confusions = seed_split.compute_confusions(top_scores, named_scores)
        metric_fields = compute_metric_fields(seed_split, result, confusions)
        versions = {"python": platform.python_version(), DISTRIBUTION_NAME: version(DISTRIBUTION_NAME)}
        versions |= {package: version(package) for module, package in LIBRARIES.items() if module in sys.modules}
        if configured_method.source.package:
            versions[configured_method.source.package] = configured_method.source.package_version or ""
        if variant_description := loaded_benchmark.data.stores[0].variant_description:
            versions["pixels"] = variant_description
        notes = {
            name: strip_directories(value) if isinstance(value, str) else value
            for name, value in metadata.notes.items()
        }
        return Record(
            **dict(self.identity),
            attempt=len(self._list_record_paths()) + 1,
            preset=configured_method.preset,
            changed=configured_method.changed,
            paper_settings=configured_method.is_paper,
            **metric_fields,
            advantages=configured_method.advantages,
            labels_used=notes.pop("labels_used", seed_split.summary.counts["labeled"]),  # type: ignore[arg-type]
            pinned=loaded_benchmark.benchmark.get_pinned_fingerprint(seed_split.seed) is not None,
            weights={strip_directories(name): sha256 for name, sha256 in metadata.weights.items()},
            package=configured_method.source.package,
            sources=read_run_sources(configured_method.package_sources, loaded_benchmark, metadata.weights),
            versions=versions,
            device=hardware.get_device_name(self.device),
            precision=hardware.PRECISION_NAMES[hardware.compute_dtype(self.device)],
            seconds=round(result.seconds, 2),
            peak_memory_mb=hardware.get_peak_memory_mb(self.device),
            finished=datetime.now(UTC).replace(microsecond=0),
            warnings=[strip_directories(message) for message in metadata.warnings],
            notes=notes,
            curves=metadata.curves,
            curve_steps={stage: metadata.curve_steps[stage] for stage in metadata.curves},
            confusions=confusions,
            layout=loaded_benchmark.layout_options,
            ties=top_scores["test"].tie_count,
            transforms=loaded_benchmark.transform.describe_steps(loaded_benchmark.variant.suffix),
        )
