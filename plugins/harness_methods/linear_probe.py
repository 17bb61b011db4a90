"""A linear probe (as in Radford et al., 2021): L2-regularised logistic regression on frozen features, by L-BFGS.

That paper sweeps the regularisation on a validation set. There is none here, so the features are centred and scaled to
a mean squared length of 1, after which one fixed strength serves different backbones and budgets. The log of each
class's label frequency is subtracted from its logit (Menon et al., 2021), which has no effect on a balanced budget.
"""

from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator

import harness
from harness.kit.backbones import (
    FeatureHead,
    JoinConfig,
    QuantizationConfig,
    concatenate_features,
    encode_joined_images,
)

TOLERANCE = 1e-6
MIN_FEATURE_NORM = 1e-4


class Config(QuantizationConfig, JoinConfig):
    regularization: float = Field(5e-4, gt=0)
    """λ in the loss: the mean cross-entropy, plus λ/2 times the mean squared length of a class's weights."""
    balance_classes: bool = True
    """Predict as if all classes were equally likely, whatever their label frequencies."""
    max_iterations: int = Field(500, ge=1)

    @model_validator(mode="after")
    def _omit_unused_text_backbone(self) -> Self:
        """The probe reads no text, so `text_backbone` must not give it a new row unless the features are joined."""
        if not self.join_features:
            object.__setattr__(self, "text_backbone", None)
        return self

    def list_backbones(self) -> list[str]:
        return super().list_backbones() if self.join_features else [self.backbone]


def fit_logistic_regression(
    features: torch.Tensor, labels: torch.Tensor, class_count: int, config: Config
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights `[K, D]` and the unpenalised biases `[K]` that minimise the loss."""
    weight = features.new_zeros(class_count, features.shape[1], requires_grad=True)
    bias = features.new_zeros(class_count, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias],
        max_iter=config.max_iterations,
        max_eval=25 * config.max_iterations,  # So that only max_iter ends it early.
        tolerance_grad=TOLERANCE,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        penalty = config.regularization / 2 * weight.square().sum() / class_count
        loss = F.cross_entropy(F.linear(features, weight, bias), labels) + penalty
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    if optimizer.state[weight]["n_iter"] >= config.max_iterations:
        harness.warn(f"L-BFGS had not converged after max_iterations={config.max_iterations}.")
    return weight.detach(), bias.detach()


class LinearProbe(harness.Method):
    name = "linear_probe"
    uses_cached_features = True
    Config = Config
    advantages = harness.Advantages(pretrained=True, class_count=False, unlabeled=False)

    def fit(self, task: harness.Task) -> None:
        features = encode_joined_images(self.config.load_feature_backbones(task.device), task.labeled)
        self.centre = features.mean(0)
        centered = features - self.centre
        rms_norm = centered.square().sum(1).mean().sqrt().clamp(min=MIN_FEATURE_NORM)
        weight, self.bias = fit_logistic_regression(centered / rms_norm, task.labels, task.num_known, self.config)
        self.weight = weight / rms_norm
        if self.config.balance_classes:
            self.bias -= (task.labels.bincount(minlength=task.num_known).clamp(min=1) / len(task.labels)).log()

    def predict(self, images: harness.Images) -> torch.Tensor:
        return self.build_head(images.device).predict(images)

    def build_head(self, device: torch.device) -> FeatureHead:
        return FeatureHead(
            self.config.load_feature_backbones(device),
            lambda *parts: F.linear(concatenate_features(parts) - self.centre, self.weight, self.bias),
        )
