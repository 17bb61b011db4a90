"""The HTML report: one self-contained file without scripts. Plots are inline SVG with escaped labels."""

import base64
import io
import math
import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2
import numpy as np
from rich.cells import cell_len, set_cell_size

from harness.comparison import intervals, text_report
from harness.comparison.refit import calibrate_on_folds
from harness.comparison.result import Comparison
from harness.comparison.trial_results import TrialResults
from harness.results.markdown import escape_control_characters
from harness.utils.logging import format_duration

THUMBNAIL_SIZE = 176
MAX_MISTAKE_COUNT = 24
MAX_SUSPECT_COUNT = 48
MAX_CONFUSION_COUNT = 12
MAX_MATRIX_CLASS_COUNT = 100
MAX_LABEL_WIDTH = 26
MAX_NEW_CLASS_COUNT, THUMBNAILS_PER_NEW_CLASS = 12, 6
COLORS = ("#0b63b6", "#c2570c", "#1a7f4b", "#8e44ad", "#b3244d", "#6b6b00")


def render_report(comparison: Comparison, results: TrialResults, suspect_indices: list[int]) -> str:
    """`suspect_indices` are the images of `comparison.suspect_labels`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # A file name may contain undecodable bytes.
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    environment.filters.update(duration=format_duration, truncate_label=_truncate_label, cell_len=cell_len)
    template = environment.get_template("report.html")
    return template.render(
        comparison=comparison, text_report=text_report, view=ReportView(comparison, results, suspect_indices)
    )


def _truncate_label(label: str) -> str:
    return label if cell_len(label) <= MAX_LABEL_WIDTH else set_cell_size(label, MAX_LABEL_WIDTH - 1) + "…"


@dataclass
class ReportView:
    """The template's data. Everything except `curve` describes the winner."""

    comparison: Comparison
    results: TrialResults
    suspect_indices: list[int]

    def __post_init__(self) -> None:
        folds = self.results.folds
        self.data, self.labels, self.num_known = folds.loaded_benchmark.data, folds.labels, folds.num_known
        self.winner = self.comparison.standing(self.comparison.winner)
        self.trials = self.results.list_ranking_trials(self.winner.name)
        self.class_names = [*folds.catalog.classes[: self.num_known], "(a new class)"]
        self.image_indices = np.concatenate([trial.test.indices for trial in self.trials])
        self.outputs = np.concatenate([trial.test.outputs for trial in self.trials]).clip(max=self.num_known)
        calibration = calibrate_on_folds(self.results, self.winner.name)
        self.confidence = np.concatenate(
            [calibration.compute_confidence(trial.test_probabilities) for trial in self.trials]
        )
        self.repeat_count = len(self.image_indices) // len(np.unique(self.image_indices))

    @cached_property
    def curve(self) -> dict[str, Any] | None:
        """`x` and `y` map to fractions of the plot area: x is logarithmic, and y starts at the top."""
        with_curve = [result for result in self.comparison.candidates if result.curve]
        zero_shot = [result for result in self.comparison.methods if result.rank and not result.uses_labels]
        if not with_curve:
            return None
        points = [point for result in with_curve for point in result.curve]
        counts = sorted({point.labels_per_class for point in points})
        scores = [point.score for point in points] + [result.score for result in zero_shot]
        y_min = min(90, 10 * math.floor(min(score.low for score in scores) / 10))
        y_max = max(y_min + 10, 10 * math.ceil(max(score.high for score in scores) / 10))
        return {
            "x": lambda count: 0.05 + 0.9 * math.log(count / counts[0]) / math.log(counts[-1] / counts[0]),
            "y": lambda score: (y_max - score) / (y_max - y_min),
            "counts": counts,
            "ticks": range(y_min, y_max + 1, 5 if y_max - y_min <= 30 else 10),
            "series": [(result, COLORS[index % len(COLORS)]) for index, result in enumerate(with_curve + zero_shot)],
        }

    @cached_property
    def recalls(self) -> list[dict[str, Any]]:
        """In ascending order."""
        indices, correctness = self.results.compute_correctness(self.winner.name)
        labels, groups, rows = self.labels[indices], self.results.folds.catalog.get_groups(indices), []
        for label in np.unique(labels):
            mask = labels == label
            recall = intervals.estimate_score(correctness[mask], groups=groups[mask])
            rows.append({"name": self.class_names[label], "image_count": int(mask.sum()), "recall": recall})
        return sorted(rows, key=lambda row: row["recall"].value)

    @cached_property
    def _cells(self) -> list[tuple[int, int, float]]:
        """The nonzero cells of the confusion matrix, as (label, output, percentage of the label's predictions)."""
        labels = self.labels[self.image_indices]
        totals = np.bincount(labels)
        pair_counts = Counter(zip(labels.tolist(), self.outputs.tolist(), strict=True))
        return [(label, output, 100 * count / totals[label]) for (label, output), count in sorted(pair_counts.items())]

    @cached_property
    def confusions(self) -> list[tuple[str, str, float]]:
        error_cells = sorted((cell for cell in self._cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
        return [
            (self.class_names[label], self.class_names[output], percentage)
            for label, output, percentage in error_cells[:MAX_CONFUSION_COUNT]
        ]

    @cached_property
    def matrix(self) -> dict[str, Any]:
        """The confusion matrix, limited to the `MAX_MATRIX_CLASS_COUNT` most confused classes."""
        error_totals = np.zeros(self.num_known + 1)
        for label, output, percentage in self._cells:
            error_totals[[label, output]] += percentage * (label != output)
        row_labels = sorted(np.argsort(-error_totals[:-1], kind="stable")[:MAX_MATRIX_CLASS_COUNT].tolist())
        column_labels = [*row_labels, self.num_known] if error_totals[-1] else row_labels
        indices = {label: index for index, label in enumerate(column_labels)}
        return {
            "rows": [self.class_names[label] for label in row_labels],
            "columns": [self.class_names[label] for label in column_labels],
            "cells": [
                (indices[label], indices[output], percentage)
                for label, output, percentage in self._cells
                if label in indices and output in indices
            ],
            "is_truncated": len(row_labels) < self.num_known,
        }

    @cached_property
    def mistakes(self) -> list[dict[str, Any]]:
        """The misclassified images, by descending error count and then confidence."""
        errors_by_image: dict[int, list[int]] = defaultdict(list)
        for prediction_index in np.flatnonzero(self.outputs != self.labels[self.image_indices]).tolist():
            errors_by_image[int(self.image_indices[prediction_index])].append(prediction_index)
        ranked = sorted(errors_by_image.items(), key=lambda item: (-len(item[1]), -self.confidence[item[1]].mean()))
        mistakes = []
        for image_index, prediction_indices in ranked[:MAX_MISTAKE_COUNT]:
            outputs, confidence = self.outputs[prediction_indices], self.confidence[prediction_indices]
            modal_output = np.bincount(outputs).argmax()
            fields = {
                "label": self.class_names[self.labels[image_index]],
                "output": self.class_names[modal_output],
                "error_count": len(outputs),
            }
            mistakes.append(self._build_thumbnail(image_index, confidence[outputs == modal_output].mean()) | fields)
        return mistakes

    @cached_property
    def suspects(self) -> list[dict[str, Any]]:
        pairs = list(zip(self.suspect_indices, self.comparison.suspect_labels, strict=True))[:MAX_SUSPECT_COUNT]
        return [dict(suspect) | self._build_thumbnail(index, suspect.error_probability) for index, suspect in pairs]

    @cached_property
    def new_classes(self) -> list[dict[str, Any]]:
        """From the first run only, because cluster numbers differ between runs."""
        pool, record, new_classes = self.trials[0].pool, self.trials[0].record, []
        output_counts = Counter(pool.outputs[pool.outputs >= self.num_known].tolist())
        for output, count in output_counts.most_common(MAX_NEW_CLASS_COUNT):
            members = np.flatnonzero(pool.outputs == output)
            most_confident = members[np.argsort(-pool.confidence[members])][:THUMBNAILS_PER_NEW_CLASS]
            name = record.split.classes[output] if record.advantages.novel_class_names else "An unnamed class"
            thumbnails = [self._build_thumbnail(pool.indices[row], pool.confidence[row]) for row in most_confident]
            new_classes.append({"name": name, "percentage": 100 * count / len(pool.outputs), "thumbnails": thumbnails})
        return new_classes

    @cached_property
    def _common_path_prefix(self) -> str:
        return os.path.commonpath([path for path in self.data.paths if path] or [os.sep]) + os.sep

    def _build_thumbnail(self, image_index: int, confidence: float) -> dict[str, Any]:
        image, buffer = self.data.load_image(image_index), io.BytesIO()
        image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        image.save(buffer, "JPEG", quality=85)
        name = self.data.get_image_name(image_index).removeprefix(self._common_path_prefix)
        return {"jpeg": base64.b64encode(buffer.getvalue()).decode(), "file": name, "confidence": 100 * confidence}
