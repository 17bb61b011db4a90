"""Labeling files and directories with a saved model: what `harness predict` does."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from harness.data import new_images, store
from harness.data.readers import csv_reader, directory, spreadsheet
from harness.runner.prediction import Prediction
from harness.runner.saved_model import Model
from harness.utils.errors import InputError
from harness.utils.logging import logger
from harness.utils.output_files import open_output

DECIMAL_COUNT = 4
# No class name can make such a header equal to another column's, or a spreadsheet formula.
PROBABILITY_PREFIX = "probability_"
_COLUMNS = (*spreadsheet.PREDICTION_COLUMNS, "nearest_class")


def find_images(paths: Iterable[str | Path]) -> list[str]:
    """The files in `paths` and the images under its directories, in order and without duplicates."""
    expanded_paths = [os.path.expanduser(path) for path in paths]
    if missing := [path for path in expanded_paths if not os.path.lexists(path)]:
        raise InputError(f"There is no file or directory {', '.join(missing)}.")
    candidates = (
        file
        for path in expanded_paths
        for file in (directory.list_image_files(path) if os.path.isdir(path) else [path])
    )
    files = list({os.path.abspath(file): file for file in candidates}.values())
    directory.skip_unsupported_heic([files])
    if not files:
        raise InputError(f"There are no images in {', '.join(expanded_paths)}.")
    return files


def predict(
    model: Model,
    files: Iterable[str],
    *,
    skip_unreadable: bool = False,
    always_classify: bool = False,
    probabilities: bool = False,
) -> dict[str, Prediction]:
    """Each file's prediction, in order. All files are validated before the first is classified."""
    readable, unreadable = new_images.validate_images(files, model.transform)
    if unreadable and not (skip_unreadable and readable):
        raise store.build_unreadable_error(unreadable, offer=not skip_unreadable)
    for error in unreadable:
        logger.warning(f"Skipped: {error}")
    predictions = model.classify_validated(readable, always_classify=always_classify, probabilities=probabilities)
    _log_summary(model, predictions, always_classify)
    return {str(validated.image): prediction for validated, prediction in zip(readable, predictions, strict=True)}


def _log_summary(model: Model, predictions: list[Prediction], always_classify: bool) -> None:
    if model.calibration is None:
        logger.info("This model's confidence is not calibrated. `harness compare` saves a model whose confidence is.")
    if model.rejector is None and not always_classify:
        logger.info("This model gives every image a class, even one that shows none of its classes.")
    if rejected_count := sum(prediction.name is None for prediction in predictions):
        logger.info(
            f"Rejected {rejected_count:,} of {len(predictions):,} images, which resemble none of the classes. "
            "--always-classify gives every image a class."
        )


def build_json_rows(predictions: Mapping[str, Prediction]) -> list[dict[str, object]]:
    rows = []
    for file, prediction in predictions.items():
        row = dict(zip(_COLUMNS, _list_cells(file, prediction), strict=True))
        if prediction.probabilities is not None:
            row["probabilities"] = {
                name: round(value, DECIMAL_COUNT) for name, value in prediction.probabilities.items()
            }
        rows.append(row)
    return rows


def write_predictions(output_file: BinaryIO, predictions: Mapping[str, Prediction]) -> None:
    """Write the CSV, with a column for each class if the predictions have probabilities."""
    # A method without the class count may return another number of outputs for each batch.
    names = max((prediction.probabilities or {} for prediction in predictions.values()), key=len)
    rows = (
        [
            *_list_cells(file, prediction),
            *(round((prediction.probabilities or {}).get(name, 0.0), DECIMAL_COUNT) for name in names),
        ]
        for file, prediction in predictions.items()
    )
    spreadsheet.write_csv(output_file, [*_COLUMNS, *(PROBABILITY_PREFIX + name for name in names)], rows)


def _list_cells(file: str, prediction: Prediction) -> list[object]:
    return [file, prediction.name, round(prediction.confidence, DECIMAL_COUNT), prediction.nearest_class]


def open_predictions_file(path: Path) -> AbstractContextManager[BinaryIO]:
    """Written atomically. It replaces only an unedited file of earlier predictions."""
    if path.suffix.lower() in {*directory.IMAGE_SUFFIXES, *csv_reader.SUFFIXES, ".json", ".safetensors"} - {".csv"}:
        raise InputError(f"The output is a CSV file, but {path.name} has another format's suffix. End it in .csv.")
    return open_output(path, "predictions", "--output")
