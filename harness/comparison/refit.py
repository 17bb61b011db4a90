"""Refitting the winner on all labels, and saving it with its calibration."""

import os
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from harness.comparison.time_budget import TimeBudget
from harness.comparison.trial_results import TrialResults
from harness.comparison.workspace import Workspace
from harness.data.loaded_dataset import LoadedDataset
from harness.data.readers.user_data import Arrays, Folder
from harness.runner.calibration import Calibration, fit_calibration
from harness.runner.configured_method import ConfiguredMethod
from harness.runner.evaluate import CHECKPOINT_SECONDS
from harness.runner.probabilities import TopProbabilities
from harness.runner.run import Run
from harness.runner.splits import SeedSplit
from harness.training_loop import serialization
from harness.utils.files import hash_json
from harness.utils.logging import logger

# Part of a model's name. Increment it when calibration or rejection changes, so that earlier files are not reused.
MODEL_REVISION = 1


def calibrate_on_folds(results: TrialResults, name: str, label_count: int | None = None) -> Calibration:
    """For the candidate `name` once it is refitted on `label_count` labels, or by default for its folds' models."""
    folds = results.folds
    # The folds that ignore `--shots` are closest to the refit.
    if not results.has_trials(name, held_out_folds := folds.list_folds(with_shots=False)):
        held_out_folds = results.list_ranking_folds(name)
    trials = [results.trials[name][fold] for fold in held_out_folds]
    indices = np.concatenate([trial.test.indices for trial in trials])
    return fit_calibration(
        TopProbabilities.concatenate([trial.test_probabilities for trial in trials]),
        folds.labels[indices],
        len(np.unique(folds.catalog.get_groups(indices))),
        label_count / folds.count_labels(held_out_folds) if label_count and results.uses_labels(name) else 1,
    )


def refit_method(
    configured_method: ConfiguredMethod,
    seed_split: SeedSplit,
    calibration: Calibration,
    device: torch.device,
    workspace: Workspace,
    budget: TimeBudget,
) -> Path:
    """Return the saved model's path, which depends on the run's key. An interrupted fit resumes."""
    run = Run(seed_split, configured_method, device, workspace.runs_directory, CHECKPOINT_SECONDS)
    path = workspace.get_model_path(configured_method.name, hash_json([run.identity.key, MODEL_REVISION]))
    with run.acquire_lock():
        if path.exists():
            with suppress(serialization.CorruptStateError):
                serialization.read_state(path, device)
                return path
        logger.info(f"{configured_method.name}: refitting on {len(seed_split.split.labeled):,} labels.")
        # It may use the time reserved for the report. On cached features, a short overrun is better than no model.
        spent_seconds = 0 if configured_method.source.cls.uses_cached_features else budget.elapsed_seconds
        with budget.enforce_timeout(budget.total_seconds - spent_seconds) as monitor:
            result = run.execute({}, configured_method.name, before_step=monitor)
        replace(run.build_model(result), calibration=calibration).save(path)
        run.remove_checkpoints()
    return path


def format_predict_command(model_path: Path, configured_method: ConfiguredMethod, data: LoadedDataset) -> str:
    """The command that labels the unlabeled images, or for in-memory data the Python call."""
    cls = configured_method.source.cls
    if isinstance(data.dataset, Arrays):
        method_argument = "" if configured_method.source.package else f", method={cls.__name__}"
        return f"harness.load({str(model_path)!r}{method_argument}).classify_all(images)"
    arguments = ["harness", "predict", str(model_path), *_list_pool_directories(data)]
    if configured_method.source.package is None and (
        file := getattr(sys.modules.get(cls.__module__), "__file__", None)
    ):
        arguments += ["--method", f"{file}:{cls.__name__}"]
    if data.dataset.skip_unreadable:
        arguments += ["--skip-unreadable"]
    return shlex.join([*arguments, "--output", str(model_path.with_suffix(".csv"))])


def _list_pool_directories(data: LoadedDataset) -> list[str]:
    pool_paths = [path for index in data.catalog.extra if (path := data.paths[index])]
    if not pool_paths:
        return ["NEW_IMAGES"]
    common_path = os.path.commonpath(pool_paths)
    if isinstance(data.dataset, Folder) and not Path(common_path).is_relative_to(data.dataset.path):
        # A table may list images anywhere, so their common path can be the file system's root.
        return sorted({os.path.dirname(path) for path in pool_paths})
    return [common_path]
