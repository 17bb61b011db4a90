"""CoOp and PromptSRC: the time of a step, and the projected time to train and score three seeds."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import harness
from benchmarks import data, views
from benchmarks.baseline import Baseline, FirstStep, Tuning, ViewDataset
from benchmarks.job import JobContext, Row
from benchmarks.machine import measure_seconds
from benchmarks.step_job import StepJob
from benchmarks.stock import StockClip
from harness.kit.clip import imagenet_templates
from harness.kit.training import Losses
from harness.utils import hardware
from harness_methods.coop import get_default_epochs
from harness_methods.promptsrc import compute_self_regulated_losses

SEED_COUNT = 3


class CoOpBaseline(Baseline):
    def __init__(self, config: Any, task: harness.Task) -> None:
        self.config, self.task, self.clip = config, task, StockClip(config.backbone, task.device)
        prompts = {tower: 0.02 * torch.randn(shape) for tower, shape in self.get_prompt_shapes().items()}
        self.prompts = nn.ParameterDict(prompts).to(task.device)
        self.token_ids = self.clip.tokenize(
            ["X " * self.prompts["text"].shape[1] + f"{name}." for name in task.class_names]
        )
        self.optimizer = config.optimizer(self.prompts.values())
        self.sources = [(ViewDataset(task.labeled, views.build_resized_crop(self.clip.size)), config.batch_size)]

    def get_prompt_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"text": (1, self.config.context_tokens, self.clip.model.transformer.width)}

    def prepare_inputs(self, batch: list[Tensor]) -> Sequence[Any]:
        return batch[0], self.task.labels[batch[1]]

    def get_replay_inputs(self, first_step: FirstStep) -> Sequence[Any]:
        return first_step.batch

    def compute_losses(self, pixels: Tensor, labels: Tensor) -> Losses:
        return {"loss": F.cross_entropy(self.clip.logits(self.encode_images(pixels), self.encode_classes()), labels)}

    def encode_images(self, pixels: Tensor) -> Tensor:
        return self.clip.encode_images(pixels)

    def encode_classes(self) -> Tensor:
        return self.clip.encode_prompted_texts(self.token_ids, self.prompts["text"])


class PromptSrcBaseline(CoOpBaseline):
    teacher: Tensor

    def get_prompt_shapes(self) -> dict[str, tuple[int, ...]]:
        config, model = self.config, self.clip.model
        return {
            "text": (config.text_depth, len(config.initial_words.split()), model.transformer.width),
            "image": (config.image_depth, config.image_tokens, model.visual.transformer.width),
        }

    def compute_teacher_features(self) -> None:
        """Compute the teacher's text features from the first template only. Every template costs the same."""
        token_ids = self.clip.tokenize([imagenet_templates()[0].format(name) for name in self.task.class_names])
        self.teacher = F.normalize(self.clip.model.encode_text(token_ids).float())

    def get_replay_inputs(self, first_step: FirstStep) -> Sequence[Any]:
        self.compute_teacher_features()
        return first_step.batch

    def compute_losses(self, pixels: Tensor, labels: Tensor) -> Losses:
        student = self.encode_images(pixels), self.encode_classes()
        teacher = self.clip.encode_images(pixels), self.teacher
        return compute_self_regulated_losses(self.config, self.clip, student, teacher, labels)  # type: ignore[arg-type]

    def encode_images(self, pixels: Tensor) -> Tensor:
        return self.clip.encode_prompted_images(pixels, self.prompts["image"])


class CoOp10(StepJob):
    method, baseline = "coop", CoOpBaseline
    tiny_settings = {}
    test_encoding_count = 1
    """How often the harness encodes the test images over three seeds. The baseline encodes them once per seed."""

    def get_overrides(self, context: JobContext) -> dict[str, Any]:
        return super().get_overrides(context) | {"backbone": data.get_backbone_name(context)}

    def count_training_images(self, context: JobContext) -> int:
        """These methods read only the labeled images."""
        return 6 * self.classes

    def time_harness(self, context: JobContext) -> list[Row]:
        configured_method, device = self.configure_method(context), context.device
        seed_splits = [self.create_split(context, seed) for seed in (0, 1)]
        step_times, overheads = [], []
        for seed_split in seed_splits:
            start_time = time.perf_counter()
            step_seconds, compile_note = self.time_steps(context, configured_method, seed_split)
            step_times.append(step_seconds)
            overheads.append(time.perf_counter() - start_time - step_seconds * self.count_timed_steps(context))
        row, method = self.build_step_row(
            context, configured_method, seed_splits[0], sum(step_times) / len(step_times), compile_note
        )

        count = 8 if context.is_tiny else 4096 if context.on_gpu else 48
        # A distinct seed prevents cache hits from an earlier job's images.
        pixels = torch.from_numpy(data.generate_small_images(count, seed=self.classes)).permute(0, 3, 1, 2)
        uncached_images = harness.Images.from_tensor(pixels).to(device)
        with hardware.configure_device(device):
            image_seconds = measure_seconds(lambda: method.predict(uncached_images), device) / count
        step_count, test_count = self.count_training_steps(configured_method.config), self.count_test_images(context)
        phase_seconds = {
            "setting up": max(0, overheads[0]) + (SEED_COUNT - 1) * max(0, overheads[1]),
            "training": SEED_COUNT * step_count * row.seconds,
            "scoring": self.test_encoding_count * test_count * image_seconds,
        }
        work = f"{SEED_COUNT} seeds of {step_count:,} steps and {test_count:,} test images"
        note = "projected; ours is " + ", ".join(f"{value:,.0f} s {name}" for name, value in phase_seconds.items())
        note += f"; test encodings: {self.test_encoding_count} and {SEED_COUNT}"
        return [row, Row(work, sum(phase_seconds.values()), note=note)]

    def time_baseline(self, context: JobContext, tuned: bool) -> list[float]:
        configured_method, tuning, device = self.configure_method(context), Tuning(context, tuned), context.device
        task = self.create_split(context).build_task(configured_method.advantages, device)
        start_time = hardware.get_synchronized_time(device)
        baseline = self.baseline(configured_method.config, task)
        setup_seconds = hardware.get_synchronized_time(device) - start_time
        if isinstance(baseline, PromptSrcBaseline):
            with tuning.autocast():
                if context.on_gpu:
                    baseline.compute_teacher_features()  # The first call loads the kernels.
                setup_seconds += configured_method.config.teacher_templates * measure_seconds(
                    baseline.compute_teacher_features, device
                )
        step_seconds = baseline.time_step(tuning)

        batch_size = 100 if context.on_gpu else 8
        batches = tuning.create_stream(
            ViewDataset(task.labeled, views.build_center_crop(baseline.clip.size)), batch_size
        )
        with torch.no_grad(), tuning.autocast():
            classes = baseline.encode_classes()
            batch_seconds = tuning.time_step(lambda: (baseline.encode_images(next(batches)[0]) @ classes.T).cpu())
        scoring_seconds = batch_seconds / batch_size * self.count_test_images(context)
        training_seconds = self.count_training_steps(configured_method.config) * step_seconds
        return [step_seconds, SEED_COUNT * (setup_seconds + training_seconds + scoring_seconds)]

    def count_training_steps(self, config: Any) -> int:
        label_count = self.split["shots"] * self.classes
        epoch_count = config.epochs or get_default_epochs(label_count, self.classes)
        return epoch_count * max(1, label_count // config.batch_size)

    def count_test_images(self, context: JobContext) -> int:
        return context.scale_count(10_000, 100)


class CoOp100(CoOp10):
    classes = 100


class PromptSrc10(CoOp10):
    method, baseline = "promptsrc", PromptSrcBaseline
    tiny_settings = {"text_depth": 2, "image_depth": 2, "teacher_templates": 2}
    check_settings = {"teacher_templates": 1}
    test_encoding_count = SEED_COUNT


class PromptSrc100(PromptSrc10):
    classes = 100
