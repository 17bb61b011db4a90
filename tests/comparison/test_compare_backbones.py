"""How `compare` spends its time on backbones, on the pool and on methods that train."""

from collections import UserDict
from types import SimpleNamespace

import pytest
import torch

import harness
from compare_support import (
    FIT_CALLS,
    MOCK_TIME,
    OracleConfig,
    OtherOracle,
    PixelOracle,
    create_budget,
    get_image_ids,
    use_mock_clock_and_two_repeats,  # noqa: F401
    write_dataset,
)
from harness.api.registry import shorten_backbone_name
from harness.comparison import candidates, first_answer, folds, image_sampler
from harness.data import decode
from harness.kit.backbones import BackboneConfig

SMALL, LARGE = "dinov2-small@112", "dinov2-base@168"
IMAGE_SECONDS = {SMALL: 0.125, LARGE: 1}
ACCURACIES = UserDict()


class FeatureOracle(PixelOracle):
    name = "features"
    uses_cached_features = True
    compare_settings = ({"backbone": LARGE}, {"backbone": SMALL})
    advantages = harness.Advantages(pretrained=True)

    class Config(OracleConfig, BackboneConfig):
        pass

    def fit(self, task):
        super().fit(task)
        self.accuracy += ACCURACIES[shorten_backbone_name(self.config.backbone)] - 100


@pytest.fixture(autouse=True)
def encoded_ids(monkeypatch, use_mock_clock_and_two_repeats):  # noqa: F811
    """The ids of the images that each mock backbone has encoded."""
    encoded_ids = {}
    ACCURACIES.update({SMALL: 50, LARGE: 80})

    def load_backbone(name, device, quantization):
        name = shorten_backbone_name(name)

        def encode_images(pixels):
            MOCK_TIME[0] += IMAGE_SECONDS[name] * len(pixels)
            return torch.zeros(len(pixels))

        def image_features(images):
            encode_images(get_image_ids(images) - encoded_ids.setdefault(name, set()))
            encoded_ids[name] |= get_image_ids(images)

        return SimpleNamespace(
            image_features=image_features,
            encode_images=encode_images,
            read_pixels=lambda images: images.pixels(4),
            batch_size=4,
        )

    monkeypatch.setattr(image_sampler, "load_backbone", load_backbone)
    monkeypatch.setattr(folds, "MAX_REPEAT_COUNT", 1)
    return encoded_ids


def count_encoded(encoded_ids):
    return {name: len(ids) for name, ids in encoded_ids.items()}


def test_labels_are_encoded_cheapest_first_and_pool_only_by_best_backbone(tmp_path, encoded_ids):
    data = write_dataset(tmp_path / "data", {"cat": 20, "dog": 20}, unlabeled=100)
    result = harness.compare(data, FeatureOracle, time=create_budget(200), settings={"pool_gain": 10})
    assert 50 < result.used["unlabeled"] < 100
    assert list(count_encoded(encoded_ids).items()) == [(SMALL, 40), (LARGE, 40 + result.used["unlabeled"])]
    assert [(row.backbone, row.uses_pool, row.score.value) for row in result.candidates] == [
        (LARGE, True, 90),
        (LARGE, False, 80),
        (SMALL, False, 50),
    ]
    assert (result.winner, result.backbone, result.methods) == ("features", LARGE, result.candidates[:1])
    assert result.standing(result.winner).pool_gain.value == 10
    assert len(FIT_CALLS) == 4 * 3 + 1  # The first answer, three candidates and the refit.
    assert f"the same random {result.used['unlabeled']} of the 200 unlabeled images" in " ".join(result.notes)
    assert harness.compare(data, FeatureOracle, time=create_budget(200), settings={"pool_gain": 10}).used == result.used
    assert FIT_CALLS == []


@pytest.mark.parametrize(("small_accuracy", "expected"), [(85, LARGE), (90, SMALL)])
def test_smaller_backbone_wins_only_with_three_more_correct_images(tmp_path, small_accuracy, expected):
    ACCURACIES[SMALL] = small_accuracy
    data = write_dataset(tmp_path / "data", {"cat": 2, "dog": 2}, test=20)
    result = harness.compare(data, FeatureOracle, time=create_budget(200))
    assert (result.candidates[0].backbone, result.standing("features").backbone) == (SMALL, expected)
    assert shorten_backbone_name(harness.load(result.model, method=FeatureOracle).method.config.backbone) == expected


def test_harmful_pool_is_not_used_by_saved_model(tmp_path):
    data = write_dataset(tmp_path / "data", {"cat": 2, "dog": 2}, test=20, unlabeled=2)
    result = harness.compare(data, FeatureOracle, time=create_budget(200), settings={"pool_gain": -40})
    assert result.recommendation[0].startswith(f"Use features on {LARGE}. Expect")
    assert result.recommendation[2] == "Your unlabeled images do harm (about 40 points)."
    assert len(FIT_CALLS[-1][1].unlabeled) == 0


def test_backbone_that_does_not_fit_is_abandoned_early(tmp_path, encoded_ids):
    data = write_dataset(tmp_path / "data", {"cat": 2, "dog": 2}, test=100)
    result = harness.compare(data, FeatureOracle, time=create_budget(180))
    assert (result.backbone, list(result.left_out)) == (SMALL, [f"features ({LARGE})"])
    assert count_encoded(encoded_ids) == {SMALL: 204, LARGE: 48}


def test_labels_are_sampled_for_largest_backbone_and_refit_uses_more(tmp_path, monkeypatch, encoded_ids):
    monkeypatch.setattr(image_sampler, "MIN_SAMPLED_LABEL_COUNT", 10)
    data = write_dataset(tmp_path / "data", {"cat": 200, "dog": 2}, test=60)
    result = harness.compare(data, FeatureOracle, time=create_budget(200))
    assert (result.backbone, result.left_out, result.seconds <= 200) == (LARGE, {}, True)
    assert FIT_CALLS[0][1].labels.tolist().count(1) == 2
    assert 0 < result.used["test"] == result.methods[0].images < 60
    assert result.used["labeled"] + result.used["test"] < result.model_labels == len(encoded_ids[LARGE]) < 322


def test_first_answer_precedes_reading_of_large_pool(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(first_answer, "MIN_POOL_SIZE", 4)
    inspect_image, fit_counts = decode.inspect_image, []

    def record_fit_count(source, *arguments):
        fit_counts.extend([len(FIT_CALLS)] * ("/unlabeled/" in str(source)))
        return inspect_image(source, *arguments)

    monkeypatch.setattr(decode, "inspect_image", record_fit_count)
    data = write_dataset(tmp_path / "data", {"cat": 2, "dog": 2}, test=5, unlabeled=2)
    harness.compare(data, FeatureOracle, time=create_budget(200))
    assert fit_counts == [1] * 4
    [message] = [message for message in caplog.messages if message.startswith("First answer")]
    assert f"({SMALL}) scores 60.0% on 10 held-out images" in message
    harness.compare(data, FeatureOracle, time=create_budget(200))
    assert FIT_CALLS == []


@pytest.mark.parametrize(
    ("leader_accuracy", "trained_accuracy", "expected_runs", "expected_text"),
    [
        (95, 100, {}, "not tested. oracle, which uses none, was left out: the winner makes so few errors"),
        (80, 30, {"oracle": 1}, "Pre-trained models help"),
        (50, 100, {"oracle": 3, "other": 1}, "Pre-trained models do harm"),
    ],
)
def test_default_method_that_trains_stops_when_it_cannot_win(
    tmp_path, monkeypatch, leader_accuracy, trained_accuracy, expected_runs, expected_text
):
    monkeypatch.setattr(candidates, "list_default_methods", lambda protocol: [FeatureOracle, PixelOracle, OtherOracle])
    ACCURACIES[LARGE] = leader_accuracy
    settings = {"features.backbone": LARGE, "oracle.accuracy": trained_accuracy, "oracle.steps": 20, "other.steps": 20}
    data = write_dataset(tmp_path / "data", {"cat": 20, "dog": 20})
    result = harness.compare(data, time=create_budget(600), settings=settings)
    assert {row.method: row.runs for row in result.methods if row.method != "features"} == expected_runs
    assert "other" in expected_runs or "--method other runs it" in result.left_out["other"]
    assert expected_text in result.recommendation[3]


def test_pool_is_not_encoded_if_winner_makes_no_errors(tmp_path, monkeypatch, encoded_ids):
    monkeypatch.setattr(candidates, "list_default_methods", lambda protocol: [FeatureOracle])
    ACCURACIES[SMALL] = ACCURACIES[LARGE] = 100
    data = write_dataset(tmp_path / "data", {"cat": 2, "dog": 2}, test=20, unlabeled=5)
    result = harness.compare(data, time=create_budget(200))
    assert (result.backbone, count_encoded(encoded_ids)) == (LARGE, {SMALL: 44, LARGE: 44})
    assert "not tested. features did not run with them: the winner makes almost no errors" in result.recommendation[2]


def test_refit_on_cached_features_may_overrun(tmp_path, monkeypatch):
    def extend_labels_slowly(self, method, labeled, available_seconds):
        MOCK_TIME[0] += 200
        return labeled

    monkeypatch.setattr(image_sampler.ImageSampler, "extend_labels", extend_labels_slowly)
    data = write_dataset(tmp_path / "data", {"cat": 2, "dog": 2})
    assert harness.compare(data, FeatureOracle, time=create_budget(200)).model.exists()
