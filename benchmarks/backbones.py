"""Each shipped backbone's image encoder against the stock module from open_clip or timm, with random weights."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.baseline import Tuning
from benchmarks.job import JobContext, Row, count_cores, require_match
from benchmarks.machine import measure_seconds
from benchmarks.pixels import create_small_images
from harness.api.registry import expand_backbone_name
from harness.kit.backbones import Backbone, load_backbone
from harness.kit.pretrained.backbone import Quantization, isolate_construction
from harness.utils import hardware

NAMES = ("clip-b16", "clip-b32", "siglip2-base", "dinov2-small", "dinov2-base")
MIN_COSINE = 0.995


class EncodeBackbones:
    """Both sides encode pixels of the model's size, and get the minimum of a few timings."""

    def __init__(self) -> None:
        self.float32_seconds: list[float] = []

    def list_names(self, context: JobContext) -> list[str]:
        return ["dinov2-small@28"] if context.is_tiny else list(NAMES)

    def load_random_backbone(self, context: JobContext, name: str) -> Backbone:
        full_name = f"{expand_backbone_name(name).partition(':')[0]}:random"
        quantization: Quantization = "int8" if hardware.is_int8_faster(context.device) else "none"
        return load_backbone(full_name, context.device, quantization=quantization)

    def create_pixels(self, context: JobContext, backbone: Backbone) -> Tensor:
        count = 256 if context.on_gpu else 8 * count_cores()
        return backbone.read_pixels(create_small_images(count).to(context.device))

    def time_harness(self, context: JobContext) -> list[Row]:
        rows, device = [], context.device
        with hardware.configure_device(device):
            for name in self.list_names(context):
                backbone = self.load_random_backbone(context, name)
                encode = partial(backbone.encode_images, pixels := self.create_pixels(context, backbone))
                seconds = min(measure_seconds(encode, device) for _ in range(4))
                note = f"quantization={backbone.quantization}, {len(pixels) / seconds:,.1f} images/s"
                rows.append(Row(f"{len(pixels)} images with `{name}`", seconds, note=note))
        return rows

    @torch.no_grad()
    def time_baseline(self, context: JobContext, tuned: bool) -> list[float]:
        # Without a loader, tuning changes only the precision.
        if tuned and self.float32_seconds and hardware.compute_dtype(context.device) == torch.float32:
            return self.float32_seconds
        tuning, times = Tuning(context, tuned), []
        for name in self.list_names(context):
            backbone = self.load_random_backbone(context, name)
            encoder = backbone.build_image_encoder().eval().to(context.device)
            with tuning.autocast():
                times.append(
                    tuning.time_step(partial(encoder, backbone.normalize(self.create_pixels(context, backbone))))
                )
        if not tuned:
            self.float32_seconds = times
        return times

    @torch.no_grad()
    def check(self, context: JobContext) -> None:
        for name in self.list_names(context):
            backbone = self.load_random_backbone(context, name)
            pixels = self.create_pixels(context, backbone)[:2]
            with isolate_construction():  # Seeds the random weights as the backbone does.
                encoder = backbone.build_image_encoder().eval()
            expected = encoder.to(context.device)(backbone.normalize(pixels))
            cosine = float(F.cosine_similarity(backbone.encode_images(pixels), expected).min())
            require_match(cosine > MIN_COSINE, f"the features of {name} have a cosine of {cosine:.4f} to float32's")
