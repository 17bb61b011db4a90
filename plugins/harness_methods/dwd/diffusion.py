"""The continuous noise schedule, and the solver that runs it backwards."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# The schedule is ā(t) = exp(−LINEAR·t − QUADRATIC·t²).
LINEAR, QUADRATIC = 0.1, 9.95
END_TIME = 0.001
ORDERS = (3, 3, 3, 1)

type NoisePredictor = Callable[[Tensor, Tensor], Tensor]
"""From latents and their times to the predicted noise."""


def compute_signal_fraction(times: Tensor) -> Tensor:
    """ā(t)."""
    return torch.exp(-LINEAR * times - QUADRATIC * times**2)


def add_noise(latents: Tensor, noise: Tensor, times: Tensor) -> Tensor:
    signal_fraction = compute_signal_fraction(times).view(-1, 1, 1, 1)
    return signal_fraction.sqrt() * latents + (1 - signal_fraction).sqrt() * noise


def solve(predict_noise: NoisePredictor, latents: Tensor, start_time: float) -> Tensor:
    """DPM-Solver (Lu et al., 2022) from `start_time` to `END_TIME`, on intervals of equal length in λ = log(α/σ).

    Every coefficient is a Python float, so the loop neither reads from the device nor copies to it.
    """
    start = _compute_lambda(start_time)
    step_size = (_compute_lambda(END_TIME) - start) / len(ORDERS)
    for index, order in enumerate(ORDERS):
        latents = _solve_interval(predict_noise, latents, start + index * step_size, step_size, order)
    return latents


def _solve_interval(
    predict_noise: NoisePredictor, latents: Tensor, start: float, step_size: float, order: int
) -> Tensor:
    """One step from λ = `start`: DPM-Solver-1, or DPM-Solver-3 with r₁ = 1/3 and r₂ = 2/3."""

    def evaluate_noise(inputs: Tensor, offset: float) -> Tensor:
        return predict_noise(inputs, inputs.new_full((len(inputs),), _compute_time(start + offset)))

    def extrapolate_latents(offset: float, noise_change: Tensor | None = None, change_offset: float = 0) -> Tensor:
        """The latents at `start + offset`, for noise that is constant or has `noise_change` at `change_offset`."""
        alpha, sigma = _compute_scales(start + offset)
        result = alpha / start_alpha * latents - sigma * math.expm1(offset) * noise
        if noise_change is None:
            return result
        return result - sigma * (math.expm1(offset) - offset) / change_offset * noise_change

    start_alpha, _ = _compute_scales(start)
    noise = evaluate_noise(latents, 0)
    if order == 1:
        return extrapolate_latents(step_size)
    first_offset, second_offset = step_size / 3, 2 * step_size / 3
    first_change = evaluate_noise(extrapolate_latents(first_offset), first_offset) - noise
    second_latents = extrapolate_latents(second_offset, first_change, first_offset)
    second_change = evaluate_noise(second_latents, second_offset) - noise
    return extrapolate_latents(step_size, second_change, second_offset)


def _compute_lambda(time: float) -> float:
    """λ(t) = log(α/σ), where α² = ā(t) and σ² = 1 − ā(t)."""
    return -math.log(math.expm1(LINEAR * time + QUADRATIC * time**2)) / 2


def _compute_time(lambda_: float) -> float:
    """The inverse of `_compute_lambda`."""
    exponent = math.log1p(math.exp(-2 * lambda_))
    return (math.sqrt(LINEAR**2 + 4 * QUADRATIC * exponent) - LINEAR) / (2 * QUADRATIC)


def _compute_scales(lambda_: float) -> tuple[float, float]:
    """α and σ at λ."""
    return (1 + math.exp(-2 * lambda_)) ** -0.5, (1 + math.exp(2 * lambda_)) ** -0.5
