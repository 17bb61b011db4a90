"""Seeding the generators, and validating a method's class names and scores."""

import random

import numpy as np
import torch

from harness.api.images import Images
from harness.api.method import Method, Task
from harness.api.prompts import check_distinct_prompts
from harness.runner.configured_method import ConfiguredMethod
from harness.runner.failures import convert_system_exit
from harness.utils.errors import HarnessError


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def check_class_names(configured_method: ConfiguredMethod, task: Task) -> None:
    """Reject class names that the method cannot distinguish. Without declared names, `task.class_names` is empty."""
    if task.class_names:
        check_distinct_prompts(task.class_names, task.prompts, "the texts are equal")
        configured_method.config.check_class_names(task)


def predict_scores(method: Method, task: Task, images: Images, *, may_add_outputs: bool = False) -> np.ndarray:
    """Call `predict` and validate its scores. With `may_add_outputs`, they may have more than `num_outputs` columns."""
    with convert_system_exit(f"{method.name}.predict"):
        scores = method.predict(images)
    expected = f"[{len(images)}, {task.num_outputs}{' or more' if may_add_outputs else ''}]"
    if isinstance(scores, np.ndarray):
        scores = torch.tensor(scores)
    if not isinstance(scores, torch.Tensor):
        raise HarnessError(f"{method.name}.predict returned {type(scores).__name__}; expected a tensor {expected}")
    output_count = max(task.num_outputs, scores.shape[-1]) if may_add_outputs and scores.ndim else task.num_outputs
    if scores.shape != (len(images), output_count):
        message = f"{method.name}.predict returned scores of shape {list(scores.shape)}; expected {expected}"
        if scores.ndim == 2 and scores.shape[1] > output_count and not method.advantages.knows_class_count:
            message += ". Only a protocol with novel classes, such as owssl, accepts further outputs."
        raise HarnessError(message)
    values = scores.detach().to("cpu", torch.float64 if scores.dtype == torch.float64 else torch.float32).numpy()
    # −∞ is allowed: it is the logarithm of a probability of zero.
    if not np.isfinite(values.max(1)).all():
        raise HarnessError(f"{method.name}.predict returned NaN or infinite scores; expected finite ones {expected}")
    return values
