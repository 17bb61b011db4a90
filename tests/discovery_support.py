"""Fitting simgcd, textgcd and cscowssl on tiny backbones, optionally without any randomness."""

import random
import zlib
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import harness
import tiny_clip
from harness.kit import augment, training
from harness.kit.discovery import heads
from harness.kit.discovery.training_set import TrainingSet
from harness.utils import hardware

LABELS = (0, 1, 2, 1, 0, 2)
POOL_SIZE = 18
# Four labeled images, one of them twice, and six from the pool.
BATCH_INDICES = (0, 7, 1, 9, 3, 12, 2, 15, 1, 20, 23)


def make_task(names=tiny_clip.CLASS_NAMES, pool_size=POOL_SIZE):
    """Three known classes and two novel ones."""
    return harness.Task(
        labeled=tiny_clip.generate_images(len(LABELS)),
        labels=torch.tensor(LABELS),
        unlabeled=tiny_clip.generate_images(POOL_SIZE, seed=1)[:pool_size],
        num_known=3,
        num_outputs=5,
        class_names=names,
    )


def fit_method(cls, task, **settings):
    torch.manual_seed(0)
    random.seed(0)
    method = cls(cls.Config(**settings))
    method.fit(task)
    return method


def write_lexicon(directory):
    """Settings for textgcd, with enough entries that few images share a caption."""
    colors = ["red", "green", "blue", "pale", "dark", "golden", "grey", "pink", "brown", "white"]
    nouns = ["bird", "boat", "tree", "lamp", "fish", "door", "cloud", "shoe", "apple", "truck"]
    tags_path, attributes_path = directory / "tags.txt", directory / "attributes.txt"
    tags_path.write_text("\n".join(f"{color} {noun}" for color in colors for noun in nouns))
    attributes_path.write_text("\n".join(f"{noun} which is {color}" for color in colors for noun in nouns))
    return {"lexicon": tags_path, "attribute_lexicon": attributes_path}


def make_fixed_views(pixels, *_, **__):
    """The unchanged images as first views, and mirrored, darker ones as second views."""
    first_views, second_views = pixels.chunk(2)
    return torch.cat([first_views, second_views.flip(3) // 4 * 3])


@torch.no_grad()
def set_fixed_weights(module, seed_text):
    for index, parameter in enumerate(value for name, value in module.named_parameters() if name != "gains"):
        noise = np.random.RandomState(zlib.crc32(f"{seed_text} {index}".encode())).standard_normal(parameter.shape)
        parameter.copy_(0.2 * torch.tensor(noise))
    return module


@dataclass
class Trace:
    """One entry per step."""

    losses: list = field(default_factory=list)
    gradient_norms: list = field(default_factory=list)


@contextmanager
def trace_deterministic_training():
    """Use float32, the same batch and views at every step, and initial weights independent of torch's generator."""
    trace, classifier_seeds = Trace(), iter(["first classifier", "second classifier"])
    run_step, classifier_class = training.Descent.__call__, heads.CosineClassifier
    build_projector = heads.build_projector

    def record_loss(*arguments, **options):
        losses = run_step(*arguments, **options)
        trace.losses.append(float(losses["loss"]))
        return losses

    def record_gradient_norm(optimizer, *_):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        trace.gradient_norms.append(float(torch.nn.utils.get_total_norm(gradients)))

    def build_fixed_classifier(*arguments):
        return set_fixed_weights(classifier_class(*arguments), next(classifier_seeds))

    def build_fixed_projector(*arguments):
        return set_fixed_weights(build_projector(*arguments), "projector")

    with pytest.MonkeyPatch.context() as patch, register_optimizer_step_pre_hook(record_gradient_norm):
        patch.setattr(hardware, "compute_dtype", lambda device: torch.float32)
        patch.setattr(TrainingSet, "sample_indices", lambda training_set: torch.tensor(BATCH_INDICES))
        patch.setattr(augment, "random_crop", make_fixed_views)
        patch.setattr(heads, "CosineClassifier", build_fixed_classifier)
        patch.setattr(heads, "build_projector", build_fixed_projector)
        patch.setattr(training.Descent, "__call__", record_loss)
        yield trace
