"""Scores that depend on the batch, and tied scores."""

import numpy as np
import pytest
import torch

import harness
from harness.results import rendering
from support import NearestMean, write_image_directory


class WithBatchNorm(NearestMean):
    class Config(harness.Config):
        training: bool = False
        dtype: str = "float32"
        batch_size: int = 500

    def fit(self, task):
        layers = torch.nn.Linear(192, 32), torch.nn.BatchNorm1d(32), torch.nn.Linear(32, task.num_outputs)
        self.network = torch.nn.Sequential(*layers).to(getattr(torch, self.config.dtype)).train(self.config.training)

    def predict(self, images):
        dtype = getattr(torch, self.config.dtype)
        batches = images.batches(self.config.batch_size, 8)
        return torch.cat([self.network(batch.flatten(1).to(dtype) / 255) for batch in batches])


class WithDropout(NearestMean):
    def predict(self, images):
        return torch.nn.functional.dropout(super().predict(images))


class WithPrivateGenerator(NearestMean):
    def fit(self, task):
        self.generator = np.random.default_rng(0)

    def predict(self, images):
        harness.note(image_count=len(images))
        return self.generator.random((len(images), 10))


class WithTies(NearestMean):
    name = "with_ties"

    def predict(self, images):
        return super().predict(images) * torch.from_numpy(images.ids[:, :1] % 3 > 0)


def evaluate(method, results, **settings):
    return harness.evaluate("ssl", method, seed=0, settings=settings, results=results, device="cpu")[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("batch_size", [2, 500])
def test_batch_norm_fails_a_run_only_in_train_mode(tmp_path, dtype, batch_size):
    with pytest.raises(harness.RunsFailed) as failure:
        evaluate(WithBatchNorm, tmp_path, training=True, dtype=dtype, batch_size=batch_size)
    assert "BatchNorm layer in train mode" in str(failure.value.__cause__)
    assert harness.read_records(tmp_path) == []
    evaluate(WithBatchNorm, tmp_path, dtype=dtype, batch_size=batch_size)


def test_random_scores_pass_and_the_check_leaves_no_notes(tmp_path):
    evaluate(WithDropout, tmp_path)
    assert evaluate(WithPrivateGenerator, tmp_path).notes == {"image_count": 500}


def test_record_and_table_count_ties(tmp_path):
    untied = evaluate(NearestMean, tmp_path)
    assert untied.ties == 0
    assert "Ties" not in (tmp_path / "leaderboard.md").read_text()
    tied = evaluate(WithTies, tmp_path)
    # Each tie is predicted as class 0.
    assert 100 < tied.ties < tied.confusions["test"].to_dense()[:, 0].sum() < tied.ties + 60
    for table in ((tmp_path / "leaderboard.md").read_text(), rendering.render_tables([tied, untied])):
        assert " Ties " in table
        assert f" {tied.ties} " in next(line for line in table.splitlines() if "with_ties" in line)


def test_comparison_counts_ties(tmp_path):
    class Constant(NearestMean):
        def predict(self, images):
            return torch.zeros(len(images), 2)

    result = harness.compare(write_image_directory(tmp_path / "data", "ab", 2), Constant, results=tmp_path / "results")
    [method_result] = result.methods
    assert method_result.ties == 2 * method_result.runs
    assert f"{method_result.ties} of nearest_mean" in " ".join(result.notes)


def test_predict_may_loop_over_steps_although_it_is_called_repeatedly(tmp_path):
    class Adapting(NearestMean):
        def predict(self, images):
            scores = super().predict(images)
            return sum(scores for _ in harness.steps(2, stage="adapt"))

    [record] = harness.evaluate("ssl", Adapting, seed=0, results=tmp_path)
    assert record.score > 70
