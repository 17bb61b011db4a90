"""Very small CLIP architectures, for tests that need no real weights: `backbone="tiny-clip:random"`."""

import math
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
lazy import open_clip

import harness
from harness.training_loop.run_metadata import RunMetadata

TIMM_VIT = "timm/test_vit.r160_in1k@32:random"
"""A tiny ViT without a text encoder, which substitutes for DINOv2."""
CLASS_NAMES = ("cat", "maple tree", "aquarium fish", "St. Bernard (dog)", "ship")


def register_models():
    """Add `tiny-clip` (a ViT with QuickGELU) and its variants to open_clip's models."""
    open_clip.add_model_config(Path(__file__).with_name("tiny_clip_configs"))


def write_weights(path, model="tiny-clip", seed=0):
    """Write weights that do not depend on library versions. Unlike the default ones, no bias is 0 and no gain is 1."""
    state = open_clip.create_model(model).state_dict()
    for key, value in state.items():
        noise = torch.tensor(np.random.RandomState(zlib.crc32(f"{key} {seed}".encode())).standard_normal(value.shape))
        is_gain = value.ndim == 1 and key.endswith(("weight", "running_var"))
        state[key] = (is_gain + noise * (value[0].numel() ** -0.5 if value.ndim > 1 else 0.1)).to(value.dtype)
    state["logit_scale"] = torch.tensor(math.log(20))
    safetensors.torch.save_file(state, path)
    return path


def generate_images(count, seed=0, size=32):
    """Images of 2×2 color blocks, whose features differ more than those of noise."""
    blocks = torch.tensor(np.random.RandomState(seed).randint(256, size=(count, 3, 2, 2)), dtype=torch.uint8)
    return harness.Images.from_tensor(blocks.repeat_interleave(size // 2, 2).repeat_interleave(size // 2, 3))


def create_task(labels=(0, 1, 2, 1), names=CLASS_NAMES, size=32):
    """A task in which classes up to `max(labels)` are known, and the remaining `names` are novel."""
    labeled = generate_images(len(labels), size=size)
    return harness.Task(
        labeled=labeled,
        labels=torch.tensor(labels),
        unlabeled=labeled[:0],
        num_known=max(labels) + 1,
        num_outputs=len(names),
        class_names=names,
        mirror=False,
    )


def fit_tiny_method(cls, task, **settings):
    """Fit `cls` from seed 0, and return the method and its run metadata."""
    method = cls(cls.Config(**{"backbone": "tiny-clip:random", **settings}))
    torch.manual_seed(0)
    with RunMetadata().activate() as metadata:
        method.fit(task)
    return method, metadata


@contextmanager
def record_gradients():
    """Yield a list to which each optimizer step appends its parameters' gradients."""
    step_gradients = []

    def record_step(optimizer, *_):
        step_gradients.append([weight.grad.clone() for group in optimizer.param_groups for weight in group["params"]])

    with register_optimizer_step_pre_hook(record_step):
        yield step_gradients
