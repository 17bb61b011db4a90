"""FixMatch with `finetune=head`: from an empty view cache, from a full one, and a baseline that has none."""

from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import harness
from benchmarks import data, views
from benchmarks.baseline import Tuning, ViewDataset
from benchmarks.job import JobContext, Row, require_match, use_empty_cache
from benchmarks.steps import FixMatchBaseline
from benchmarks.stock import StockClip
from harness.kit import consistency
from harness.kit.classifiers import FEATURE_NORM
from harness.kit.clip import Clip
from harness.kit.training import Losses
from harness.runner.configured_method import ConfiguredMethod, configure_methods
from harness.runner.execution import run_method
from harness.runner.splits import LoadedBenchmark
from harness_methods.fixmatch import FixMatchLoss

CHECKED_VIEW_COUNT = 16
FEATURE_TOLERANCE = 0.1


class HeadBaseline(FixMatchBaseline):
    """Encodes new views in every step."""

    def __init__(self, config: Any, task: harness.Task) -> None:
        self.labels, self.clip, self.loss = task.labels, StockClip(config.backbone, task.device), FixMatchLoss(config)
        self.head = self.ema_source = nn.Linear(self.clip.model.visual.output_dim, task.num_outputs).to(task.device)
        self.optimizer = torch.optim.AdamW(self.head.parameters(), config.learning_rate)
        pool = ViewDataset(task.labeled + task.unlabeled, views.build_weak(), views.build_strong())
        self.sources = [
            (ViewDataset(task.labeled, views.build_weak()), config.batch_size),
            (pool, config.batch_size * config.unlabeled_ratio),
        ]

    def compute_losses(self, pixels: Tensor, labels: Tensor) -> Losses:
        with torch.no_grad():
            enlarged = F.interpolate(pixels.float(), self.clip.size, mode="bicubic")
            features = FEATURE_NORM * self.clip.encode_images(enlarged)
        unused = labels.new_empty(0)
        return self.loss(consistency.Batch.split_outputs(self.head(features), features, labels, unused, unused))


class ViewCache:
    def time_harness(self, context: JobContext) -> list[Row]:
        configured_method = self.configure_method(context)
        image_count = context.scale_count(10_000 if context.on_gpu else 60, 60)
        with use_empty_cache(context, "views"):
            task = self.create_task(context, configured_method, image_count)
            cold, warm = (run_method(configured_method, task, {}) for _ in range(2))
        require_match(cold.metadata.curves == warm.metadata.curves, "the losses depend on the state of the view cache")
        work = f"{configured_method.config.steps:,} steps on {len(task.labeled) + len(task.unlabeled):,} images"
        note = "the baseline is projected from one step"
        return [Row(f"{work}, empty cache", cold.seconds, note=note), Row(f"{work}, full cache", warm.seconds)]

    def time_baseline(self, context: JobContext, tuned: bool) -> list[float]:
        # The encoding time is proportional to the batch size, and a CPU takes a minute for the whole batch.
        divisor, config = 1 if context.on_gpu else 16, self.configure_method(context).config
        configured_method = self.configure_method(context, batch_size=config.batch_size // divisor)
        baseline = HeadBaseline(configured_method.config, self.create_task(context, configured_method, 60))
        return [config.steps * divisor * baseline.time_step(Tuning(context, tuned))] * 2

    def check(self, context: JobContext) -> None:
        """Compare the features that are read from the cache with open_clip's, for the same augmented pixels."""
        stock_model = StockClip(data.get_backbone_name(context), context.device)
        configured_method = self.configure_method(context)
        with (
            use_empty_cache(context, "views"),
            patch.object(Clip, "encode_frozen", autospec=True, side_effect=Clip.encode_frozen) as encode_frozen,
        ):
            task = self.create_task(context, configured_method, 60)
            method: Any = configured_method.build()
            provider = method.build_views(task, task.labeled[:CHECKED_VIEW_COUNT], stock_model.size)
            list(provider.read_sample(CHECKED_VIEW_COUNT))
            # The first call encodes one view, to find the size of a row.
            pixels = torch.cat([call.args[1] for call in encode_frozen.call_args_list[1:]])
            encode_frozen.reset_mock()
            cached = torch.cat(list(provider.read_sample(CHECKED_VIEW_COUNT)))
            require_match(not encode_frozen.called, "views were encoded again, although the cache holds them")
        with torch.no_grad():
            expected = stock_model.encode_images(pixels)
        # Random weights give similar features, so the error is relative to their standard deviation.
        error = float((F.normalize(cached) - expected).norm() / (expected - expected.mean(0)).norm())
        require_match(error < FEATURE_TOLERANCE, f"the features differ from the baseline's by {error:.1%} of their std")

    def configure_method(self, context: JobContext, **overrides: Any) -> ConfiguredMethod:
        overrides |= {"backbone": data.get_backbone_name(context)} | ({"steps": 5} if context.is_tiny else {})
        benchmark = harness.Benchmark(name="synthetic", protocol="ssl", data="cifar10")
        return configure_methods(["fixmatch"], "paper", overrides, benchmark)[0]

    def create_task(self, context: JobContext, configured_method: ConfiguredMethod, image_count: int) -> harness.Task:
        benchmark = LoadedBenchmark.resolve("ssl", data=data.Cifar(10, image_count), split={"shots": 4})
        return benchmark.create_split(0).build_task(configured_method.advantages, context.device)
