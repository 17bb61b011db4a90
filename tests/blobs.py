"""Seeded clusters for methods on frozen features. An image's 48 pixel values are its feature, on any hardware."""

import numpy as np
import torch
import torch.nn.functional as F

import harness
from harness.kit import clip
from harness.training_loop.run_metadata import RunMetadata

CLASS_COUNT = 5
CLUSTER_CENTERS = 140 + 9 * np.random.RandomState(0).standard_normal((CLASS_COUNT, 48))
TEXT_VECTORS = CLUSTER_CENTERS + 6 * np.random.RandomState(1).standard_normal(CLUSTER_CENTERS.shape)


def normalize_features(values):
    return F.normalize(torch.as_tensor(values).float().flatten(1) - 100, dim=1)


class MockBackbone:
    """A mock of CLIP. A class's name is the index of the cluster that it describes."""

    size = 4
    scale = 100

    def image_features(self, images):
        return normalize_features(images.pixels())

    def view_features(self, views, indices):
        return normalize_features(views(indices))

    def encode_images(self, pixels):
        return normalize_features(pixels)

    def text_features(self, texts):
        return normalize_features(TEXT_VECTORS[[int(text) for text in texts]])

    def logits(self, images, texts):
        return 100 * images @ texts.T


def install_mock_backbone(monkeypatch):
    monkeypatch.setattr(clip, "load", lambda backbone, device, quantization: MockBackbone())


def sample_images(labels, seed):
    values = CLUSTER_CENTERS[np.asarray(labels)] + 20 * np.random.RandomState(seed).standard_normal((len(labels), 48))
    return harness.Images.from_tensor(torch.tensor(values.clip(0, 255), dtype=torch.uint8).view(-1, 3, 4, 4))


def build_task(counts, pool_size=0, names="01234"):
    """`counts` labeled images of the first classes. The other classes are novel."""
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return harness.Task(
        labeled=sample_images(labels, seed=2),
        labels=labels,
        unlabeled=sample_images(np.arange(max(pool_size, 1)) % CLASS_COUNT, seed=3)[:pool_size],
        num_known=len(counts),
        num_outputs=CLASS_COUNT,
        class_names=tuple(names),
        template="{}",
    )


TEST_LABELS = torch.arange(1000) % CLASS_COUNT
TEST_IMAGES = sample_images(TEST_LABELS, seed=4)


def fit_method(cls, task, **settings):
    method = cls(cls.Config(**settings))
    torch.manual_seed(0)
    with RunMetadata().activate() as metadata:
        method.fit(task)
    return method, metadata


def compute_accuracy(scores):
    return 100 * float((scores.argmax(1) == TEST_LABELS).float().mean())


def compute_mean_confidence(scores):
    return 100 * float(scores.softmax(1).amax(1).mean())


def compute_zero_shot_logits(names="01234"):
    model = MockBackbone()
    return model.logits(model.image_features(TEST_IMAGES), model.text_features(names))


class FlippedBackbone(MockBackbone):
    """An equally good backbone in another feature space, which `MockBackbone`'s text features do not match."""

    def image_features(self, images):
        return super().image_features(images).flip(1)


def install_two_backbones(monkeypatch):
    """Returns the settings that take features from `FlippedBackbone`, and zero-shot logits from `MockBackbone`."""
    monkeypatch.setattr(
        clip, "load", lambda name, device, quantization: FlippedBackbone() if name == "flipped" else MockBackbone()
    )
    return {"backbone": "flipped", "text_backbone": "original"}
