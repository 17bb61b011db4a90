"""Learning rate schedules. Each maps a run's progress, from 0 to 1, to a factor for the initial learning rate."""

import math


def compute_half_cosine(progress: float, final_factor: float = 0.0) -> float:
    """Cosine decay from 1 to `final_factor`."""
    return final_factor + (1 - final_factor) * (1 + math.cos(math.pi * progress)) / 2


def compute_fixmatch_cosine(progress: float) -> float:
    """FixMatch's cos(7π · progress / 16), which ends at about 0.2."""
    return math.cos(7 * math.pi * progress / 16)


def compute_staircase(progress: float) -> float:
    """FixMatch's ImageNet schedule: warm up for a sixtieth of the run, and divide by ten after each sixth."""
    return min(1, 60 * progress) * 0.1 ** int(6 * progress)


def compute_warmup(step_index: int, warmup_steps: float) -> float:
    """A linear ramp that reaches 1 after `warmup_steps` steps. Multiply a schedule by it."""
    return min(1, (step_index + 1) / warmup_steps)
