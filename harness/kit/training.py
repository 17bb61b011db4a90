"""The parts of a training loop: batches, the optimizer step, EMA weights and scoring."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from harness.api.images import Images
from harness.api.method import Task
from harness.kit.batches import Batches as Batches
from harness.kit.batches import BatchLoader as BatchLoader
from harness.kit.compiling import CompiledFunction
from harness.training_loop.resumable_loader import ResumableLoader as ResumableLoader
from harness.training_loop.run_metadata import note
from harness.utils import hardware
from harness.utils.hardware import autocast as autocast
from harness.utils.hardware import upload as upload

Losses = Mapping[str, torch.Tensor]
# Below PyTorch's default of 2¹⁶, since every overflow skips one of a short run's few steps.
INITIAL_LOSS_SCALE = 2.0**10


class Average:
    """An exponential moving average of a network's weights, kept in `self.network`.

    With `warmup`, the decay after `k` updates is min(decay, (1 + k) / (10 + k)), so that a short run forgets its random
    initialization. Buffers such as batch-norm statistics are copied, unless `average_buffers` is set.
    """

    def __init__(
        self, network: nn.Module, decay: float, *, warmup: bool = False, average_buffers: bool = False
    ) -> None:
        self.network = copy.deepcopy(network).requires_grad_(False).eval()
        self.decay = decay
        self.warmup = warmup
        self.updates = 0
        self._ema_pairs: list[tuple[torch.Tensor, torch.Tensor]] = list(
            zip(self.network.parameters(), network.parameters(), strict=True)
        )
        self._copied_pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        for pair in zip(self.network.buffers(), network.buffers(), strict=True):
            (self._ema_pairs if average_buffers and pair[0].is_floating_point() else self._copied_pairs).append(pair)

    @torch.no_grad()
    def update(self) -> None:
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates)) if self.warmup else self.decay
        torch._foreach_lerp_(
            [ema_tensor for ema_tensor, _ in self._ema_pairs],
            [online_tensor for _, online_tensor in self._ema_pairs],
            1 - decay,
        )
        if self._copied_pairs:
            torch._foreach_copy_(
                [ema_tensor for ema_tensor, _ in self._copied_pairs],
                [online_tensor for _, online_tensor in self._copied_pairs],
            )
        self.updates += 1

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.updates = state["updates"]


class Descent:
    """One training step: `losses(*batch)` in mixed precision, the gradient of its `"loss"`, the update and the EMA.

    In a `harness.steps` stage with enough work, `losses` is compiled, and on CUDA captured as a graph. For a speed-up,
    give it tensors of fixed shapes, read no value back from the device, and pass what changes between steps as tensors.
    Update running state in place, in a module's buffers: a CUDA graph overwrites its outputs at the next step.

    In float16 the loss is scaled, and a step whose gradients overflow is skipped. That costs one synchronization per
    step unless the optimizer is fused: see `get_optimizer_options`.
    """

    def __init__(
        self, losses: Callable[..., Losses], optimizer: torch.optim.Optimizer, average: Average | None = None
    ) -> None:
        self.optimizer = optimizer
        self.average = average
        self._base_learning_rates = [group["lr"] for group in optimizer.param_groups]
        self._device = optimizer.param_groups[0]["params"][0].device
        self._losses = CompiledFunction(losses, self._device)
        uses_float16 = hardware.compute_dtype(self._device) == torch.float16
        self._scaler = torch.amp.GradScaler(self._device.type, INITIAL_LOSS_SCALE, enabled=uses_float16)
        if uses_float16:
            _initialize_momentum(optimizer)

    def __call__(self, *batch: Any, rate_factor: float = 1.0) -> Losses:
        """Step at `rate_factor` times the optimizer's initial learning rates, and return the losses for `step.log`."""
        for group, base_learning_rate in zip(self.optimizer.param_groups, self._base_learning_rates, strict=True):
            group["lr"] = base_learning_rate * rate_factor
        losses = self._losses.run(self._compute_gradients, *batch)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        if self.average:
            self.average.update()
        return losses

    def _compute_gradients(
        self, function: Callable[..., Losses], backward_context: AbstractContextManager[Any], *batch: Any
    ) -> Losses:
        self.optimizer.zero_grad()
        with autocast(self._device):
            losses = function(*batch)
        with backward_context:
            self._scaler.scale(losses["loss"]).backward()
        # Copies, because the next replay of a CUDA graph overwrites its outputs.
        return {name: value.detach().clone() for name, value in losses.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "average": self.average and self.average.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if self.average:
            self.average.load_state_dict(state["average"])
        # A checkpoint from a GPU that uses another precision has no loss scale.
        if scaler_state := state.get("scaler"):
            self._scaler.load_state_dict(scaler_state)


def _initialize_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD leaves its momentum buffers uninitialized if its first step is skipped."""
    for group in optimizer.param_groups:
        if isinstance(optimizer, torch.optim.SGD) and group["fused"] and group["momentum"]:
            for parameter in group["params"]:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


def get_optimizer_options(device: torch.device) -> dict[str, Any]:
    """Keywords that select the fastest implementation of SGD, Adam or AdamW on `device`."""
    return {"fused": True} if device.type == "cuda" else {"foreach": True}


def decay_groups(parameters: Iterable[torch.Tensor], weight_decay: float) -> list[dict[str, Any]]:
    """Optimizer groups that decay matrices and kernels, but not biases and normalization gains."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trainable if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trainable if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def apply(network: Callable[[torch.Tensor], torch.Tensor], images: Images, size: int) -> torch.Tensor:
    """A network's float32 outputs for every image, from uint8 batches. Put the network in eval mode first."""
    batch_size = max(16, (2**22 if images.device.type == "cuda" else 2**18) // size**2)
    return apply_to_batches(network, images.batches(batch_size, size))


@torch.no_grad()
def apply_to_batches(network: Callable[[torch.Tensor], torch.Tensor], batches: Iterable[torch.Tensor]) -> torch.Tensor:
    """A network's float32 outputs for all `batches`, concatenated. The network runs in mixed precision."""
    outputs = []
    for batch in batches:
        with autocast(batch.device):
            outputs.append(network(batch).float())
    return torch.cat(outputs)


def balanced(task: Task) -> Task:
    """The task with as many labels in each class as its rarest class has. The record says how many were used."""
    labels = task.labels.cpu()
    shots = int(labels.bincount(minlength=task.num_known).min())
    indices = torch.cat([torch.where(labels == label)[0][:shots] for label in range(task.num_known)]).sort().values
    note(labels_used=len(indices))
    return replace(task, labeled=task.labeled[indices], labels=labels[indices].to(task.device))
