from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from harness.results.record import Confusion
from harness_protocols.ltssl import LongTailed
from harness_protocols.ossl import OpenSet
from harness_protocols.owssl import OpenWorld
from harness_protocols.ssl import Standard


def build_confusion(labels, predictions, shape=(4, 4)):
    return Confusion.from_predictions(np.array(labels), np.array(predictions), shape).to_dense()


def compute_open_world_metrics(num_known, **confusions):
    return OpenWorld.metrics(confusions, SimpleNamespace(num_known=num_known))


def test_accuracy():
    assert Standard.metrics({"test": build_confusion([0, 0, 1, 3], [0, 1, 1, 3])}, None) == {"accuracy": 75}
    assert OpenSet.metrics({"test": build_confusion([0, 1, 1, 1], [1, 1, 0, 0], (4, 2))}, None) == {"accuracy": 25}


def test_headline_counts_swapped_seen_classes_and_novel_as_seen_as_errors():
    metrics = compute_open_world_metrics(2, test=build_confusion([0, 0, 1, 1, 2, 2, 3, 3], [1, 1, 0, 0, 0, 0, 2, 3]))
    assert metrics.items() >= {"seen": 0, "novel": 25, "all": 12.5, "orca_novel": 75, "orca_all": 62.5}.items()


def test_novel_outputs_are_matched_one_to_one():
    assert compute_open_world_metrics(2, test=build_confusion([0, 1, 2, 3], [0, 1, 3, 2]))["all"] == 100
    assert compute_open_world_metrics(2, test=build_confusion([0, 1, 2, 3], [0, 1, 3, 3]))["novel"] == 50


def test_matching_allows_more_clusters_than_classes():
    metrics = compute_open_world_metrics(1, test=build_confusion([0, 1, 1, 1, 2], [0, 4, 4, 1, 3], (3, 5)))
    assert (metrics["novel"], metrics["all"]) == (75, 80)


def test_gcd_metrics_use_one_matching_of_pool():
    pool = build_confusion([0, 0, 0, 1, 1, 1], [1, 1, 0, 0, 0, 0], (2, 2))
    metrics = compute_open_world_metrics(1, test=np.eye(2, dtype=int), pool=pool)
    expected = {"gcd_all": 500 / 6, "gcd_seen": 200 / 3, "gcd_novel": 100, "pool_seen": 100 / 3}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("labels", "outputs"),
    [
        np.random.default_rng(0).integers([[4], [6]], size=(2, 200)),
        ([0, 0, 1, 1], [0, 1, 0, 1]),
        ([0, 0, 1, 3], [5, 5, 0, 1]),
        ([0, 1, 2, 3], [2, 2, 2, 2]),
        ([1, 1, 1, 1], [0, 1, 2, 3]),
        ([1, 1], [2, 2]),
        ([1], [0]),
    ],
)
def test_nmi_and_ari_equal_scikit_learn(labels, outputs):
    metrics = compute_open_world_metrics(2, test=build_confusion(labels, outputs, (4, 6)))
    assert metrics["nmi"] == pytest.approx(100 * normalized_mutual_info_score(labels, outputs), abs=1e-9)
    assert metrics["ari"] == pytest.approx(100 * adjusted_rand_score(labels, outputs), abs=1e-9)


@pytest.mark.parametrize(
    ("headline", "expected"),
    [("all", [0, 1, 3, 2]), ("orca_all", [1, 0, 3, 2]), ("gcd_all", [3, 2, 1, 0]), ("named_all", [0, 1, 2, 3])],
)
def test_calibration_uses_the_matching_of_the_headline(headline, expected):
    confusions = {"test": build_confusion(range(4), [1, 0, 3, 2]), "pool": build_confusion(range(4), [3, 2, 1, 0])}
    assert OpenWorld.match_outputs(confusions, SimpleNamespace(num_known=2), headline).tolist() == expected


def test_base_and_new_are_classified_within_their_class_subset():
    scores, labels = np.array([[2, 1, 3, 0], [9, 0, 1, 2], [0, 0, 1, 2]]), np.array([0, 3, 2])
    base_to_new = OpenWorld(None).named_predictions(scores, labels, 2)["base_to_new"]
    metrics = compute_open_world_metrics(
        2, test=build_confusion(labels, scores.argmax(1)), base_to_new=build_confusion(labels, base_to_new)
    )
    assert (metrics["base"], metrics["new"], metrics["named_all"]) == (100, 50, 0)


def test_long_tail_groups_follow_the_label_counts():
    test = build_confusion([0, 0, 0, 0, 1, 1, 2, 3], [0, 0, 0, 1, 1, 0, 2, 0])
    metrics = LongTailed.metrics({"test": test}, SimpleNamespace(per_class={"labeled": [5, 9, 1, 3]}))
    assert metrics == {"accuracy": 62.5, "balanced_accuracy": 56.25, "head": 50, "middle": 37.5, "tail": 100}


def test_ten_classes_form_groups_of_three_four_and_three():
    correct_counts = np.array([10, 9, 8, 7, 6, 5, 4, 3, 2, 1])
    test = np.diag(correct_counts) + np.roll(np.diag(10 - correct_counts), 1, axis=1)
    metrics = LongTailed.metrics({"test": test}, SimpleNamespace(per_class={"labeled": range(20, 0, -2)}))
    assert metrics == pytest.approx({"accuracy": 55, "balanced_accuracy": 55, "head": 90, "middle": 55, "tail": 20})


def test_class_without_test_images_is_excluded():
    metrics = LongTailed.metrics(
        {"test": build_confusion([0, 1], [0, 1], (3, 3))}, SimpleNamespace(per_class={"labeled": [3, 2, 1]})
    )
    assert metrics == {"accuracy": 100, "balanced_accuracy": 100, "head": 100, "middle": 100}
