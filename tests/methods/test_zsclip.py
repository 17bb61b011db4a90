import shutil

import pytest
import torch

import harness
import tiny_clip
from harness.kit import clip
from harness.training_loop.run_metadata import RunMetadata
from harness_methods.zsclip import ZeroShotClip
from support import record_predictions


def test_logits_are_scaled_cosines(monkeypatch):
    model = clip.load("tiny-clip:random", "cpu")
    monkeypatch.setattr(model, "scale", 100.0)
    logits = model.logits(torch.tensor([[3.0, 4.0]]), torch.tensor([[1.0, 0.0], [0.0, 2.0]]))
    assert logits[0].tolist() == pytest.approx([60, 80])


def test_tokens_and_normalization_match_openai_values():
    model = clip.load("tiny-clip:random", "cpu")
    assert model.text_tower.pack(["a photo of a cat."]).tokens.tolist() == [
        [49406, 320, 1125, 539, 320, 2368, 269, 49407]
    ]
    gray = model.normalize(torch.full((1, 3, 1, 1), 128, dtype=torch.uint8))
    assert gray.flatten().tolist() == pytest.approx([0.0763, 0.1689, 0.3399], abs=1e-4)


@pytest.mark.parametrize("backbone", ["tiny-clip:random", "tiny-clip-resnet:random", "tiny-clip-unusual:random"])
def test_scores_every_class_name_and_uses_no_labels(backbone):
    method, images = ZeroShotClip(ZeroShotClip.Config(backbone=backbone)), tiny_clip.generate_images(3, seed=1)
    with RunMetadata().activate() as metadata:
        method.fit(tiny_clip.create_task())
    model = clip.load(backbone, "cpu")
    texts = model.text_features([f"a photo of a {name}." for name in tiny_clip.CLASS_NAMES])
    torch.testing.assert_close(method.predict(images), model.scale * model.image_features(images) @ texts.T)
    assert metadata.notes == {"labels_used": 0}


def test_real_text_features_match_recorded_values(clip_weights_path):
    model = clip.load("ViT-B-16", "cpu", dtype=torch.float32)
    cat, dog = model.text_features(["a photo of a cat.", "a photo of a dog."], normalize=False)
    assert model.scale == pytest.approx(100)
    assert float(cat.norm()) == pytest.approx(10.473, abs=1e-3)
    assert float(torch.cosine_similarity(cat, dog, 0)) == pytest.approx(0.9176, abs=1e-4)


@pytest.fixture
def evaluate_clip_b32(clip_b32_backbone, tmp_path, monkeypatch):
    """Runs zsclip, and returns its accuracy and each class's mean logit over the test images.

    The expected values are those of stock open_clip 4.3 in float32: `ViT-B-32-quickgelu` with the `openai` weights, its
    own transform and tokenizer. The logits detect a wrong activation or preprocessing, which accuracy alone can miss.
    """
    calls = record_predictions(ZeroShotClip, monkeypatch)

    def evaluate(**options):
        settings = {"backbone": clip_b32_backbone}
        [record] = harness.evaluate("ssl", "zsclip", seed=0, settings=settings, results=tmp_path / "results", **options)
        [(_, logits)] = calls
        return record.metrics["accuracy"], logits.mean(0).tolist()

    return evaluate


@pytest.mark.slow
def test_clip_b32_matches_open_clip_on_digits(evaluate_clip_b32):
    accuracy, mean_logits = evaluate_clip_b32()
    assert accuracy == pytest.approx(25.8, abs=4)
    expected = [24.286, 24.701, 24.747, 24.771, 24.452, 24.486, 24.398, 24.404, 24.493, 24.440]
    # bf16 shifts these by 0.15. GELU, bilinear resizing or another model's normalization shifts them by over 1.
    assert mean_logits == pytest.approx(expected, abs=0.5)


def test_clip_b32_matches_open_clip_on_100_cifar10_images(evaluate_clip_b32, samples_directory, tmp_path):
    """Unlike the digits, these images have color, and so depend on the order of the channels."""
    for class_directory in (samples_directory / "cifar10-sample").glob("*/*"):
        subset_directory = tmp_path / "subset" / class_directory.parent.name / class_directory.name
        subset_directory.mkdir(parents=True)
        for path in sorted(class_directory.iterdir())[:10]:
            shutil.copy(path, subset_directory)
    accuracy, mean_logits = evaluate_clip_b32(data=tmp_path / "subset", shots=1)
    assert accuracy == pytest.approx(91, abs=3)
    expected = [19.806, 20.674, 21.462, 20.720, 20.195, 21.468, 19.024, 20.984, 20.333, 20.344]
    assert mean_logits == pytest.approx(expected, abs=0.2)


@pytest.mark.slow
def test_accuracy_on_the_cifar10_sample(clip_weights_path, samples_directory, tmp_path):
    """Stock open_clip scores 89.8 on these 500 images."""
    [record] = harness.evaluate(
        "ssl", "zsclip", data=samples_directory / "cifar10-sample", shots=1, seed=0, results=tmp_path
    )
    assert record.metrics["accuracy"] == pytest.approx(89.8, abs=0.3)
