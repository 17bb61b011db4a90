"""Calibration error, AUROC and plugin metrics, from a run to its verified record."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

import harness
from harness.results.record_checks import find_metric_errors, read_verified_record
from harness.results.score_statistics import Calibration, OutlierDetection
from harness.runner import outliers, scoring
from harness.runner.splits import LoadedBenchmark
from harness_protocols.ossl import OpenSet
from harness_protocols.owssl import OpenWorld
from support import NearestMean, record_predictions, write_image_directory

PLUGIN = """
import numpy as np
import harness
from harness_protocols.ssl import Standard

class Likelihood(Standard):
    name = "likelihood"
    headline = "nll"
    lower_is_better = ("nll",)

    def compute_score_metrics(self, scores, probabilities, labels):
        nll = -np.log(probabilities[np.arange(len(labels)), labels]).mean()
        return {"nll": nll, "min_score": scores.min(), "undefined": np.nan}

class Foreign(harness.Dataset):
    name = "foreign"

    def read(self):
        return harness.Listing(["a", "b"], [harness.Sample(np.full((8, 8), i, np.uint8), i % 2) for i in range(40)])

@harness.hookimpl
def harness_protocols(): return [Likelihood]
@harness.hookimpl
def harness_datasets(): return [Foreign]
@harness.hookimpl
def harness_benchmarks():
    shared = dict(protocol="ossl", data="digits", pool_data="foreign", settings=dict(shots=4, known=10, pool="extra"))
    return [
        harness.Benchmark(name="digits", protocol="likelihood", data="digits", settings={"shots": 4}),
        harness.Benchmark(name="undeclared", **shared),
        harness.Benchmark(name="declared", pool_data_is_foreign=True, **shared),
    ]
"""


class Tempered(NearestMean):
    name = "tempered"

    def probabilities(self, scores):
        return (scores.double() / 100).softmax(1)


class WithHook(Tempered):
    def outlier_scores(self, images):
        return images.pixels(8).float().mean((1, 2, 3))


def evaluate(protocol, method, results, **options):
    return harness.evaluate(protocol, method, seed=0, results=results, device="cpu", **options)[0]


def fit_on_digits(protocol, cls):
    """The fitted method, all test images of the data set, and their classes."""
    seed_split, method, device = LoadedBenchmark.resolve(protocol).create_split(0), cls(), torch.device("cpu")
    method.fit(seed_split.build_task(method.advantages, device))
    data = seed_split.loaded_benchmark.data
    return method, data.select_images(data.catalog.test, device), data.catalog.labels[data.catalog.test]


def compute_reference_ece(confidence, is_correct):
    masks = [(confidence > index / 15) & (confidence <= (index + 1) / 15) for index in range(15)]
    return 100 * sum(
        mask.mean() * abs(is_correct[mask].mean() - confidence[mask].mean()) for mask in masks if mask.any()
    )


@pytest.fixture(scope="module")
def open_set_record(tmp_path_factory):
    return evaluate("ossl", Tempered, tmp_path_factory.mktemp("results"))


def test_ece_of_three_bins():
    confidence, labels = np.array([1, 0.95, 0.5, 0.5, 0.3]), np.array([0, 1, 0, 0, 1])
    calibration = Calibration.from_predictions(labels, np.zeros(5, int), confidence, np.arange(2))
    assert calibration.compute_ece() == pytest.approx(100 * (0.95 + 1 + 0.3) / 5)


@pytest.mark.parametrize("level_count", [1, 3, 10**6])
def test_binned_auroc_equals_scikit_learn(level_count):
    generator = np.random.default_rng(0)
    is_outlier = generator.random(500) < 0.3
    scores = generator.integers(level_count, size=500) + is_outlier * (level_count // 3)
    histogram = OutlierDetection.from_scores(scores, is_outlier, "max_probability")
    assert histogram.compute_auroc() == pytest.approx(100 * roc_auc_score(is_outlier, scores))


def test_open_set_ece_and_auroc_equal_their_definitions(open_set_record, tmp_path, monkeypatch):
    method, images, labels = fit_on_digits("ossl", Tempered)
    confidence, outputs = (values.numpy() for values in method.probabilities(method.predict(images)).max(1))
    is_known = labels < 6
    assert open_set_record.metrics == pytest.approx(
        {
            "accuracy": 100 * (outputs == labels)[is_known].mean(),
            "ece": compute_reference_ece(confidence[is_known], (outputs == labels)[is_known]),
            "auroc": 100 * roc_auc_score(~is_known, -confidence),
        },
        abs=1e-3,
    )
    assert (open_set_record.lower_is_better, open_set_record.pinned) == (["ece"], True)
    monkeypatch.setattr(scoring, "MAX_CHUNK_SCORE_COUNT", 6 * 70)
    assert evaluate("ossl", Tempered, tmp_path).metrics == open_set_record.metrics
    assert "auroc" in (tmp_path / "leaderboard.md").read_text()


def test_auroc_uses_the_hook(tmp_path):
    method, images, labels = fit_on_digits("ossl", WithHook)
    expected = 100 * roc_auc_score(labels >= 6, method.outlier_scores(images))
    assert evaluate("ossl", WithHook, tmp_path).metrics["auroc"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "compute_scores",
    [
        lambda values: 1 / 0,
        lambda values: values[:, None],
        lambda values: values * np.nan,
        lambda values: values - values.mean(),
    ],
    ids=["raises", "shape", "nan", "batch_statistics"],
)
def test_invalid_outlier_scores_cost_only_the_auroc(tmp_path, compute_scores):
    class Invalid(WithHook):
        def outlier_scores(self, images):
            return compute_scores(super().outlier_scores(images))

    record = evaluate("ossl", Invalid, tmp_path)
    assert list(record.metrics) == ["accuracy", "ece"]
    assert record.warnings[0].startswith("No auroc")


def test_outliers_are_limited_and_must_not_be_known(monkeypatch):
    monkeypatch.setattr(outliers, "MAX_OUTLIER_COUNT", 30)
    first, second = map(LoadedBenchmark.resolve("ossl").create_split, (0, 1))
    assert len(set(outliers.select_outliers(first)) & set(outliers.select_outliers(second))) == 30
    first.split = replace(first.split, outliers=first.split.test)
    with pytest.raises(harness.HarnessError, match="outliers of a known"):
        outliers.select_outliers(first)


def test_pool_data_gives_outliers_only_if_declared_foreign(install_plugin, tmp_path):
    install_plugin("score_plugin", PLUGIN)
    assert "auroc" not in evaluate("ossl", Tempered, tmp_path, benchmark="undeclared").metrics
    record = evaluate("ossl", Tempered, tmp_path, benchmark="declared")
    assert record.outlier_detection.outlier_count == 20
    assert record.metrics["auroc"] > 90


def test_validation_scores_no_image_that_the_test_score_uses(install_plugin, tmp_path, monkeypatch):
    def list_scored_images(**options):
        calls.clear()
        assert "auroc" in evaluate("ossl", Tempered, tmp_path, **options).metrics
        return {image_id.tobytes() for images, _ in calls for image_id in images.ids}

    install_plugin("score_plugin", PLUGIN)
    calls = record_predictions(Tempered, monkeypatch)
    for benchmark in ("digits", "declared"):
        assert list_scored_images(benchmark=benchmark).isdisjoint(
            list_scored_images(benchmark=benchmark, validate=True)
        )


@pytest.mark.parametrize(
    "convert",
    [
        lambda scores: scores / 100,
        lambda scores: (scores / 100).log_softmax(1),
        lambda scores: (scores / 100).softmax(1),
    ],
    ids=["logits", "log_probabilities", "probabilities"],
)
def test_ece_reads_scores_as_logits_or_probabilities(tmp_path, open_set_record, convert):
    class Converted(NearestMean):
        def predict(self, images):
            return convert(super().predict(images))

    record = evaluate("ossl", Converted, tmp_path)
    assert record.metrics["ece"] == pytest.approx(open_set_record.metrics["ece"], abs=1e-2)


@pytest.mark.parametrize(
    "convert", [lambda scores: 1 / 0, lambda scores: scores[:, :1], lambda scores: scores * np.nan]
)
def test_invalid_probabilities_do_not_fail_the_run(tmp_path, open_set_record, convert):
    class Invalid(NearestMean):
        def probabilities(self, scores):
            return convert(scores)

    record = evaluate("ossl", Invalid, tmp_path)
    assert record.metrics == {"accuracy": open_set_record.score}
    assert "`probabilities` failed" in record.warnings[0]


def test_open_world_ece_does_not_depend_on_the_order_of_novel_outputs(tmp_path):
    class Swapped(harness.Method):
        name = "swapped"

        def fit(self, task):
            pass

        def predict(self, images):
            labels = (images.pixels().float().mean((1, 2, 3)) // 50).long()
            return 0.1 + 0.6 * torch.eye(4)[[0, 1, 3, 2]][labels]

    record = evaluate("owssl", Swapped, tmp_path, data=write_image_directory(tmp_path / "data", "abcd", 10))
    assert [record.metrics[name] for name in ("all", "ece", "nmi", "ari")] == [100, 30, 100, 100]
    assert list(find_metric_errors(record, OpenWorld)) == []

    metrics = {name: value for name, value in record.metrics.items() if name not in ("ece", "nmi", "ari")}
    earlier = record.model_copy(update={"metrics": metrics, "calibration": None, "lower_is_better": []})
    assert list(find_metric_errors(earlier, OpenWorld)) == []
    del metrics["novel"]
    assert "novel is None" in next(find_metric_errors(earlier, OpenWorld))


@pytest.mark.parametrize(
    ("metrics", "fields", "message"),
    [
        ({"ece": 1.0}, {}, "ece is 1.0"),
        ({"auroc": 99.0}, {}, "auroc is 99.0"),
        ({"accuracy": 101.0}, {}, "accuracy is 101.0"),
        ({"ece": 1.0}, {"calibration": None}, "ece is 1.0"),
        ({"ece": 1.0}, {"calibration": None, "score_metrics": ["ece"]}, "ece is 1.0"),
        ({"ece": 0.0}, {"calibration": {"bins": [[0, 0, 0]] * 14 + [[300, 300, 1]]}}, "contradict"),
        ({}, {"calibration": {"bins": [[20, 20, 1]] * 15}}, "impossible"),
        (
            {"auroc": 100.0},
            {"outlier_detection": {"source": "max_probability", "bins": [[1, 1, 1]]}},
            "each test image",
        ),
        ({}, {"lower_is_better": ["accuracy", "ece"]}, "higher is better for accuracy"),
    ],
)
def test_edited_record_is_rejected(open_set_record, tmp_path, metrics, fields, message):
    open_set_record.write(tmp_path)
    path = tmp_path / open_set_record.file_name
    assert read_verified_record(path) == open_set_record
    path.write_text(json.dumps(json.loads(path.read_text()) | fields | {"metrics": open_set_record.metrics | metrics}))
    with pytest.raises(harness.InputError, match=message):
        read_verified_record(path)


def test_record_without_the_new_metrics_counts_as_finished(open_set_record, tmp_path):
    fields = {"metrics": {"accuracy": open_set_record.score}, "calibration": None, "outlier_detection": None}
    earlier = open_set_record.model_copy(update=fields | {"lower_is_better": []})
    earlier.write(tmp_path)
    assert evaluate("ossl", Tempered, tmp_path) == earlier
    assert list(find_metric_errors(earlier, OpenSet)) == []


def test_protocol_computes_a_lower_is_better_metric_from_scores(install_plugin, tmp_path, monkeypatch):
    install_plugin("score_plugin", PLUGIN)
    monkeypatch.setattr(scoring, "MAX_CHUNK_SCORE_COUNT", 10 * 70)
    record = evaluate("likelihood", Tempered, tmp_path)
    method, images, labels = fit_on_digits("ssl", Tempered)
    scores = method.predict(images)
    assert record.score == pytest.approx(log_loss(labels, method.probabilities(scores).numpy()), abs=1e-4)
    assert record.metrics["min_score"] == pytest.approx(scores.min().item(), abs=1e-3)
    assert (record.lower_is_better, record.score_metrics) == (["nll", "ece"], ["nll", "min_score"])
    assert record.warnings == ["No undefined: its value is nan."]
    assert read_verified_record(tmp_path / record.file_name) == record

    edited = record.model_copy(
        update={"metrics": record.metrics | {"accuracy": 99}, "score_metrics": ["accuracy", "nll"]}
    )
    protocol = type(LoadedBenchmark.resolve("likelihood").protocol)
    assert [error.split()[0] for error in find_metric_errors(edited, protocol)] == ["accuracy", "min_score"]
    monkeypatch.setattr(Tempered, "probabilities", lambda self, scores: 1 / 0)
    with pytest.raises(harness.RunsFailed) as failure:
        evaluate("likelihood", Tempered, tmp_path, again=True)
    assert "no finite metric named 'nll'" in str(failure.value.__cause__)


def test_compare_ranks_by_accuracy_and_says_so(install_plugin, tmp_path):
    class Reversed(Tempered):
        name = "reversed"

        def predict(self, images):
            return -super().predict(images)

    install_plugin("score_plugin", PLUGIN)
    data = write_image_directory(tmp_path / "data", "ab", 2)
    result = harness.compare(data, [Reversed, Tempered], protocol="likelihood", results=tmp_path / "results")
    assert [(method.method, method.accuracy) for method in result.methods] == [("tempered", 100), ("reversed", 0)]
    assert "not by 'nll'" in " ".join(result.notes)
