"""The methods on frozen features: fitting and scoring at the size of CIFAR-100, without the encoding."""

import time
from collections.abc import Sequence
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor

import harness
from benchmarks import data
from benchmarks.job import JobContext, Row, require_match
from harness.kit.clip import Clip
from harness.runner.configured_method import ConfiguredMethod, configure_methods
from harness.runner.execution import run_method
from harness.runner.splits import LoadedBenchmark

FEATURE_DIM = 512
# Standard deviations, relative to that of the class means. No classifier is perfect, and the labels add to the texts.
IMAGE_NOISE, TEXT_NOISE = 2.5, 3.0
MIN_AGREEMENT = 0.99


class SyntheticFeatures:
    """A split whose images and class names have Gaussian features around one mean for each class."""

    def __init__(self, context: JobContext) -> None:
        class_count = 10 if context.is_tiny else 100
        images = data.Cifar(class_count, context.scale_count(50_000, 500))
        benchmark = LoadedBenchmark.resolve("ssl", data=images, split={"shots": 4})
        self.seed_split, self.device = benchmark.create_split(0), context.device
        self.test_images = self.seed_split.load_images("test", self.device)
        generator, labels = torch.Generator().manual_seed(0), torch.from_numpy(self.seed_split.labels)
        means = torch.randn(class_count, FEATURE_DIM, generator=generator)
        self._texts = F.normalize(means + TEXT_NOISE * torch.randn(means.shape, generator=generator))
        noise = torch.randn(len(labels), FEATURE_DIM, generator=generator)
        self._images = F.normalize(means[labels] + IMAGE_NOISE * noise)
        self._indices = {image_id.tobytes(): index for index, image_id in enumerate(benchmark.data.catalog.ids)}
        self.test_labels = self.seed_split.labels[self._get_indices(self.test_images)]

    def _get_indices(self, images: harness.Images) -> list[int]:
        return [self._indices[image_id.tobytes()] for image_id in images.ids]

    def get_image_features(self, images: harness.Images) -> Tensor:
        return self._images[self._get_indices(images)].to(images.device)

    def get_text_features(self, texts: Sequence[str], **_: object) -> Tensor:
        """`texts` holds one text for each class, for each template in turn."""
        return self._texts.repeat(len(texts) // len(self._texts), 1).to(self.device)

    def compute_zero_shot_classes(self) -> np.ndarray:
        return (self.get_image_features(self.test_images).cpu() @ self._texts.T).argmax(1).numpy()

    def run_method(self, configured_method: ConfiguredMethod) -> tuple[float, np.ndarray]:
        """Return the seconds of fitting and scoring, and the predicted class of each test image."""
        task = self.seed_split.build_task(configured_method.advantages, self.device)
        with (
            patch.object(Clip, "image_features", staticmethod(self.get_image_features)),
            patch.object(Clip, "text_features", staticmethod(self.get_text_features)),
        ):
            result = run_method(configured_method, task, {"test": self.test_images})
        return result.seconds, result.scores["test"].argmax(1)


class FrozenJob:
    method: str

    def time_harness(self, context: JobContext) -> list[Row]:
        features, configured_method = SyntheticFeatures(context), self.configure_method(context)
        # The first run includes imports.
        seconds, classes = [features.run_method(configured_method) for _ in range(2)][-1]
        self.check_classes(features, classes)
        work = "{labeled:,} labels, a pool of {unlabeled:,} and {test:,} test images"
        accuracy = (classes == features.test_labels).mean()
        return [Row(work.format(**features.seed_split.summary.counts), seconds, note=f"{accuracy:.1%} correct")]

    def configure_method(self, context: JobContext) -> ConfiguredMethod:
        benchmark = harness.Benchmark(name="synthetic", protocol="ssl", data="cifar100")
        return configure_methods([self.method], "short", {"backbone": data.get_backbone_name(context)}, benchmark)[0]

    def check_classes(self, features: SyntheticFeatures, classes: np.ndarray) -> None:
        accuracy = (classes == features.test_labels).mean()
        zero_shot_accuracy = (features.compute_zero_shot_classes() == features.test_labels).mean()
        require_match(
            accuracy > zero_shot_accuracy,
            f"the accuracy is {accuracy:.1%}, expected more than the nearest text's {zero_shot_accuracy:.1%}",
        )


class ZeroShotClip(FrozenJob):
    method = "zsclip"

    def check_classes(self, features: SyntheticFeatures, classes: np.ndarray) -> None:
        require_agreement(classes, features.compute_zero_shot_classes())


class LinearProbe(FrozenJob):
    method = "linear_probe"

    def time_baseline(self, context: JobContext, tuned: bool) -> list[float]:
        return [self.run_baseline(SyntheticFeatures(context), self.configure_method(context))[0]]

    def check(self, context: JobContext) -> None:
        features, configured_method = SyntheticFeatures(context), self.configure_method(context)
        require_agreement(features.run_method(configured_method)[1], self.run_baseline(features, configured_method)[1])

    def run_baseline(
        self, features: SyntheticFeatures, configured_method: ConfiguredMethod
    ) -> tuple[float, np.ndarray]:
        """`SyntheticFeatures.run_method` for scikit-learn's logistic regression, with the same objective."""
        task = features.seed_split.build_task(configured_method.advantages, torch.device("cpu"))
        start_time = time.perf_counter()
        train, test = (features.get_image_features(part).cpu().numpy() for part in (task.labeled, features.test_images))
        center, scale = train.mean(0), np.sqrt(train.var(0).sum())
        alpha = configured_method.config.regularization * len(train) / task.num_known
        model = LogisticRegression(alpha=alpha, tol=1e-6, max_iter=configured_method.config.max_iterations)
        classes = model.fit((train - center) / scale, task.labels.numpy()).predict((test - center) / scale)
        return time.perf_counter() - start_time, classes


class Gda(FrozenJob):
    method = "gda"


class TransClip(FrozenJob):
    method = "transclip"


class Hybrid(FrozenJob):
    method = "hybrid"


def require_agreement(actual_classes: np.ndarray, expected_classes: np.ndarray) -> None:
    agreement = (actual_classes == expected_classes).mean()
    require_match(agreement >= MIN_AGREEMENT, f"only {agreement:.1%} of the predictions equal the baseline's")
