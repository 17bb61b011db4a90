"""Memory use grows with the images, not with the square of the classes."""

import tracemalloc

import numpy as np
import pytest
import torch

import harness
from compare_support import NamedOracle, write_dataset
from harness.results.record import Confusion
from harness.runner import scoring
from harness.runner.run import Run
from harness_protocols.owssl import OpenWorld
from harness_protocols.scoring import count_matched_by_class, count_matched_total
from support import NearestMean, write_image_directory


def test_scoring_in_chunks_gives_the_same_record(tmp_path, monkeypatch):
    batch_sizes = []

    class Named(NearestMean):
        advantages = harness.Advantages(class_names=True, novel_class_names=True)

        def predict(self, images):
            batch_sizes.append(len(images))
            return torch.round(super().predict(images) / 1000)

    def evaluate():
        batch_sizes.clear()
        return harness.evaluate("owssl", Named, data=data, seed=0, results=tmp_path / "results", again=True)[0]

    data = write_image_directory(tmp_path / "data", ["cat", "dog", "fox", "owl"], 30)
    expected = evaluate()
    assert max(batch_sizes) > 9
    monkeypatch.setattr(scoring, "MAX_CHUNK_SCORE_COUNT", 4 * 9)
    actual = evaluate()
    assert max(batch_sizes) == 9
    assert (actual.confusions, actual.metrics, actual.ties) == (expected.confusions, expected.metrics, expected.ties)


def test_compare_does_not_keep_score_matrix_of_method_with_class_names(tmp_path, monkeypatch):
    results, execute = [], Run.execute

    def record_result(*arguments, **options):
        results.append(execute(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(Run, "execute", record_result)
    data = write_dataset(tmp_path / "data", {"cat": 2, "dog": 2}, test=1, novel=1)
    harness.compare(data, NamedOracle, new_classes=["fox"], results=tmp_path / "results")
    assert {len(result.scores) for result in results} == {0}


def test_metrics_allocate_no_square_matrix():
    class_count = 2000
    labels = np.arange(class_count)
    confusion = Confusion.from_predictions(labels, np.roll(labels, 1), (class_count, class_count))
    split = harness.SplitSummary.model_construct(num_known=class_count // 2)
    count_matched_total(np.eye(2, dtype=int))  # Imports SciPy.
    tracemalloc.start()
    try:
        metrics = OpenWorld.metrics({"test": confusion.to_dense()}, split)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (metrics["orca_all"], metrics["seen"], metrics["novel"]) == (100, 0, pytest.approx(99.9))
    assert peak_bytes < class_count**2


@pytest.mark.parametrize("shape", [(6, 6), (4, 7), (7, 3), (3, 0)])
def test_sparse_matching_equals_dense_matching(shape):
    for seed in range(10):
        confusion = np.random.default_rng(seed).integers(-seed, 6, shape).clip(0)
        assert count_matched_total(confusion) == count_matched_by_class(confusion).sum()
