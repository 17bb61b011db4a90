"""Scoring images in chunks, so that memory does not grow with the number of images times the number of classes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

lazy from harness.api.images import Images

MAX_CHUNK_SCORE_COUNT = 2**22


@dataclass(frozen=True, eq=False)
class TopScores:
    """What records need of each image's scores."""

    outputs: np.ndarray
    """The output with the highest score, or the first of several."""
    output_count: int
    tie_count: int = 0
    confidence: np.ndarray | None = None
    """The probability of that output, if requested."""


def score_in_chunks(
    predict: Callable[[Images], np.ndarray],
    images: Images,
    class_count: int,
    *,
    keep_scores: bool,
    compute_confidence: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[TopScores, np.ndarray | None]:
    """The top scores, and with `keep_scores` all of them."""
    chunk_size = max(1, MAX_CHUNK_SCORE_COUNT // class_count)
    outputs, confidences, chunks, output_count, tie_count = [], [], [], 0, 0
    for start in range(0, len(images), chunk_size):
        scores = predict(images if len(images) <= chunk_size else images[start : start + chunk_size])
        outputs.append(scores.argmax(1))
        output_count = max(output_count, scores.shape[1])
        tie_count += int(((scores == scores.max(1, keepdims=True)).sum(1) > 1).sum())
        if compute_confidence:
            confidences.append(compute_confidence(scores))
        if keep_scores:
            chunks.append(scores.copy())  # The method may reuse its output buffer.
    confidence = np.concatenate(confidences) if confidences else None
    top_scores = TopScores(np.concatenate(outputs), output_count, tie_count, confidence)
    return top_scores, concatenate_chunks(chunks, -np.inf) if chunks else None


def concatenate_chunks(chunks: list[np.ndarray], fill_value: float) -> np.ndarray:
    """A method without the class count may return another number of outputs for each chunk."""
    matrix = np.full((sum(map(len, chunks)), max(chunk.shape[1] for chunk in chunks)), fill_value, chunks[0].dtype)
    start = 0
    for chunk in chunks:
        matrix[start : start + len(chunk), : chunk.shape[1]] = chunk
        start += len(chunk)
    return matrix
