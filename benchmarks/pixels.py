"""Image processing outside a training step: augmentation, encoding and preparation."""

import hashlib
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from scipy.stats import ks_2samp
from torch import Tensor
from torch.utils.data import Dataset
from torch.utils.flop_counter import FlopCounterMode
from torchvision.datasets import ImageFolder

import harness
from benchmarks import data, views
from benchmarks.baseline import Tuning, ViewDataset
from benchmarks.job import JobContext, Row, require_match, use_empty_cache
from benchmarks.machine import measure_seconds
from benchmarks.stock import StockClip
from harness.kit import augment
from harness.kit.backbones import Backbone, load_backbone
from harness.runner.splits import LoadedBenchmark
from harness.utils import hardware

CPU = torch.device("cpu")
# Each view's name, the harness's transform, the baseline's transform, and the view count per training step.
VIEWS: list[tuple[str, Callable[[Tensor], Tensor], views.View, int]] = [
    ("weak views", augment.weak, views.build_weak(), 512),
    ("strong views", augment.strong, views.build_strong(), 448),
    ("contrastive views", augment.contrastive, views.build_contrastive(), 128),
    ("small crops", partial(augment.small_crop, size=18), views.build_small_crop(18), 2048),
    ("resized crops of 224 px", partial(augment.resized_crop, size=224), views.build_resized_crop(224), 32),
    ("crops of 224 px", partial(augment.random_crop, size=224, resize_to=256), views.build_random_crop(224), 256),
]


def create_small_images(count: int, seed: int = 0) -> harness.Images:
    return harness.Images.from_tensor(torch.from_numpy(data.generate_small_images(count, seed)).permute(0, 3, 1, 2))


def load_directory(directory: Path, device: torch.device) -> tuple[harness.Images, Tensor]:
    """Return the images and labels of `directory`, preparing them if necessary."""
    prepared = LoadedBenchmark.resolve("ssl", data=directory).data
    labels = prepared.catalog.labels
    return prepared.select_images(torch.arange(len(labels)).numpy(), device), torch.tensor(labels)


class Augment:
    def time_harness(self, context: JobContext) -> list[Row]:
        rows, device = [], context.device
        with hardware.configure_device(device):
            for name, view, _, default_count in VIEWS:
                apply_view = partial(
                    view, create_small_images(count := context.scale_count(default_count, 8)).to(device).pixels()
                )
                apply_view()
                rows.append(Row(f"{count:,} {name}", measure_seconds(apply_view, device, 10), note="not compiled"))
        return rows

    def time_baseline(self, context: JobContext, tuned: bool) -> list[float]:
        tuning, images, times = Tuning(context, tuned), create_small_images(1024), []
        for _, _, view, default_count in VIEWS:
            batch_size = min(default_count, context.scale_count(default_count, 8))
            step = partial(next, tuning.create_stream(ViewDataset(images, view), batch_size))
            times.append(
                tuning.time_step(step, may_be_loader_bound=True) * context.scale_count(default_count, 8) / batch_size
            )
        return times

    def check(self, context: JobContext) -> None:
        """Compare the statistics of both implementations' views with two-sample Kolmogorov-Smirnov tests."""
        torch.manual_seed(0)
        random.seed(0)
        for name, transform, baseline_transform, _ in VIEWS:
            repeats = (4 if "224" in name else 32) * (1 if context.is_tiny else 8)
            pixels = create_small_images(16).pixels().repeat(repeats, 1, 1, 1)
            actual = torch.cat(
                [_compute_statistics(transform(batch.to(context.device)).cpu()) for batch in pixels.split(64)]
            )
            images = (Image.fromarray(image.permute(1, 2, 0).numpy()) for image in pixels)
            expected = torch.cat([_compute_statistics(baseline_transform(image)[None]) for image in images])
            p_value = ks_2samp(actual, expected, method="asymp").pvalue.min()
            require_match(p_value > 1e-5, f"the {name} differ in distribution from Pillow's (p = {p_value:.1g})")


def _compute_statistics(pixels: Tensor) -> Tensor:
    """Return each image's brightness, contrast, colorfulness, sharpness, and the means of two off-center patches."""
    values, half = pixels.float(), pixels.shape[2] // 2
    maps = [values, (values - values.mean((2, 3), keepdim=True)).abs(), values.diff(dim=1).abs()]
    maps += [values.diff(dim=3).abs(), values[..., :half, :half], values[..., half:, half // 2 : half]]
    return torch.stack([values_map.mean((1, 2, 3)) for values_map in maps], 1)


class EncodeSmall:
    kind = "images of 32 px"

    def count_images(self, context: JobContext) -> int:
        return context.scale_count(25_600 if context.on_gpu else 160, 20)

    def create_images(self, context: JobContext, count: int) -> harness.Images:
        return create_small_images(count, seed=1).to(context.device)

    def create_dataset(self, context: JobContext, count: int, size: int) -> Dataset:
        return ViewDataset(self.create_images(context, count), views.build_center_crop(size))

    def load_models(self, context: JobContext) -> list[Backbone]:
        """The backbone in the device's float precision and, where there is a kernel, in int8."""
        name, device = data.get_backbone_name(context), context.device
        int8_models = [load_backbone(name, device, quantization="int8")] if hardware.has_int8_kernel(device) else []
        return [load_backbone(name, device), *int8_models]

    def time_harness(self, context: JobContext) -> list[Row]:
        return [self.time_model(context, model) for model in self.load_models(context)]

    def time_model(self, context: JobContext, model: Backbone) -> Row:
        device, count = context.device, self.count_images(context)
        images = self.create_images(context, count)
        with hardware.configure_device(device):
            warmup_pixels = create_small_images(model.batch_size).to(device).pixels(model.size)
            model.encode_images(warmup_pixels)
            elapsed = measure_seconds(lambda: model.image_features(images), device)
        work, note = f"{count:,} {self.kind}", f"{count / elapsed:,.1f} images/s"
        if model.quantization == "int8":
            return Row(f"{work}, in int8", elapsed, note=note)
        with FlopCounterMode(display=False) as counter:
            model.encode_images(warmup_pixels)
        flops = counter.get_total_flops() * count / len(warmup_pixels)
        return Row(work, elapsed, flops, note)

    @torch.no_grad()
    def time_baseline(self, context: JobContext, tuned: bool) -> list[float]:
        tuning, count, batch_size = Tuning(context, tuned), self.count_images(context), 256 if context.on_gpu else 16
        model = StockClip(data.get_backbone_name(context), context.device)
        batches = tuning.create_stream(self.create_dataset(context, count, model.size), batch_size)
        with tuning.autocast():
            seconds = tuning.time_step(lambda: model.encode_images(next(batches)[0]).cpu()) * count / batch_size
        return [seconds for _ in self.load_models(context)]

    @torch.no_grad()
    def check(self, context: JobContext) -> None:
        """Check each timed precision. Random weights give similar features, so the error is relative to their std."""
        model, count = StockClip(data.get_backbone_name(context), context.device), 20
        dataset = self.create_dataset(context, count, model.size)
        pixels = torch.stack([dataset[index][0] for index in range(count)])
        expected = model.encode_images(pixels.to(context.device))
        for backbone in self.load_models(context):
            actual = backbone.image_features(self.create_images(context, count))
            # The harness orders a directory's images differently from ImageFolder.
            distances, nearest_indices = torch.cdist(actual, expected).min(1)
            error = float(distances.norm() / (expected - expected.mean(0)).norm())
            require_match(
                error < 0.1 and len(nearest_indices.unique()) == count,
                f"with quantization={backbone.quantization}, the features differ by {error:.1%} of their std",
            )


class EncodePhotos(EncodeSmall):
    kind = "photos"

    def count_images(self, context: JobContext) -> int:
        return context.scale_count(10_000 if context.on_gpu else 160, 20)

    def create_images(self, context: JobContext, count: int) -> harness.Images:
        return load_directory(data.write_photos(context, count), context.device)[0]

    def create_dataset(self, context: JobContext, count: int, size: int) -> Dataset:
        return ImageFolder(data.write_photos(context, count), views.build_stretch(size))


class Prepare:
    def prepare_directory(self, context: JobContext, count: int | None = None) -> Path:
        """Write the photos and read them once, so that both implementations find them in the page cache."""
        root = data.write_photos(context, count or context.scale_count(10_000, 40))
        for path in root.glob("*/*"):
            path.read_bytes()
        return root

    def time_harness(self, context: JobContext) -> list[Row]:
        directory = self.prepare_directory(context)
        with use_empty_cache(context, "prepare"):
            cold_seconds, warm_seconds = (
                measure_seconds(lambda: load_directory(directory, CPU), CPU) for _ in range(2)
            )
            images, _ = load_directory(directory, CPU)
            first_read_seconds, later_read_seconds = (
                measure_seconds(lambda: sum(map(len, images.batches(256))), CPU) for _ in range(2)
            )
        return [
            Row(
                f"decoding and hashing {len(images):,} photos", cold_seconds, note=f"{warm_seconds:.2f} s from then on"
            ),
            Row("first reading them at 224 px", first_read_seconds, note="ours also caches them"),
            Row("each later reading", later_read_seconds),
        ]

    def time_baseline(self, context: JobContext, tuned: bool) -> list[float]:
        directory = self.prepare_directory(context)

        def read_images(view: Callable[[Image.Image], object]) -> int:
            return sum(1 for _ in Tuning(context, tuned).create_loader(ImageFolder(directory, view), 64))

        def hash_image(image: Image.Image) -> bytes:
            return hashlib.sha256(image.tobytes()).digest()

        hash_seconds, resize_seconds = (
            measure_seconds(partial(read_images, view), CPU) for view in (hash_image, views.build_stretch(224))
        )
        # The baseline has no cache, so later reads cost the same.
        return [hash_seconds, resize_seconds, resize_seconds]

    def check(self, context: JobContext) -> None:
        directory = self.prepare_directory(context, 40)
        (images, labels), expected = load_directory(directory, CPU), torch.zeros(10, 3, 224, 224)
        for pixels, label in ImageFolder(directory, views.build_stretch(224)):
            expected[label] += pixels
        actual = torch.zeros_like(expected).index_add_(0, labels, images.pixels().float())
        error = float((actual - expected).abs().mean()) * len(expected) / len(images)
        require_match(error < 0.5, f"the classes' mean images differ by {error:.2f} of 255")
