"""Proposing trials. Proposals depend only on the options and on earlier scores, so a repeated search replays them."""

import math
import random
from collections.abc import Generator, Sequence
from itertools import islice, product
from typing import Any

lazy import optuna
lazy from scipy.stats import qmc

from harness.sweep.tuning.search_space import Choices, Range, SearchSpace
from harness.utils.errors import InputError, build_unknown_name_error

SAMPLERS = ("grid", "random", "tpe")
DEFAULT_TRIAL_COUNT = 20
DEFAULT_ROUND_SIZE = 4
STARTUP_TRIAL_COUNT = 8
"""A search starts with this many Sobol points, since so few random ones can miss half of a range."""
MAX_SAMPLER_ATTEMPTS = 10
"""After this many duplicates in a row, a trial is drawn uniformly: TPE can keep proposing its best settings."""
MAX_ATTEMPTS = 1000

type Rounds = Generator[list[dict[str, Any]], Sequence[float]]
"""Yields the settings of trials that may run at once, and receives their losses: lower is better, `inf` a failure."""


def choose_sampler(sampler: str | None, space: SearchSpace) -> str:
    range_keys = [key for key, axis in space.items() if isinstance(axis, Range)]
    if sampler is not None and sampler not in SAMPLERS:
        raise build_unknown_name_error("sampler", str(sampler), SAMPLERS)
    if sampler == "grid" and range_keys:
        raise InputError(f"--sampler grid needs lists of values, and {range_keys[0]} has a range. Use random or tpe.")
    return sampler or ("tpe" if range_keys else "grid")


def count_combinations(space: SearchSpace) -> float:
    return math.prod(axis.size for axis in space.values())


def propose_rounds(space: SearchSpace, sampler: str, trial_count: int | None, round_size: int) -> Rounds:
    """Distinct settings. Those of a smaller `trial_count` are a prefix of those of a larger one."""
    if sampler == "grid":
        combinations = islice(product(*(axis.values for axis in space.values())), trial_count)
        yield [dict(zip(space, values, strict=True)) for values in combinations]
        return
    remaining_count = int(min(trial_count or DEFAULT_TRIAL_COUNT, count_combinations(space)))
    study, proposals = _create_study(sampler), set[tuple[Any, ...]]()
    for point in qmc.Sobol(len(space), rng=0).random(STARTUP_TRIAL_COUNT).tolist():
        study.enqueue_trial(
            {key: space[key].get_quantile(fraction) for key, fraction in zip(space, point, strict=True)}
        )
    while remaining_count:
        size = min(round_size, remaining_count) if sampler == "tpe" else remaining_count
        trials = list(islice(iter(lambda: _ask_distinct(study, space, proposals), None), size))
        if trials:
            losses = yield [settings for _, settings in trials]
            for (trial, _), loss in zip(trials, losses, strict=True):
                study.tell(trial, loss)
        remaining_count = remaining_count - size if len(trials) == size else 0


def _create_study(sampler: str) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        if sampler == "random":
            return optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
        return optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIAL_COUNT, seed=0))
    finally:
        optuna.logging.set_verbosity(verbosity)


def _ask_distinct(
    study: optuna.Study, space: SearchSpace, proposals: set[tuple[Any, ...]]
) -> tuple[optuna.Trial, dict[str, Any]] | None:
    """A trial that is not among `proposals`, to which it is added. `None` if none is found."""
    generator = random.Random(len(proposals))
    for attempt in range(MAX_ATTEMPTS):
        if attempt >= MAX_SAMPLER_ATTEMPTS:
            study.enqueue_trial({key: axis.get_quantile(generator.random()) for key, axis in space.items()})
        trial = study.ask()
        samples = {key: _suggest_value(trial, key, axis) for key, axis in space.items()}
        if (proposal := tuple(samples.values())) not in proposals:
            proposals.add(proposal)
            return trial, {
                key: axis.values[int(samples[key])] if isinstance(axis, Choices) else samples[key]
                for key, axis in space.items()
            }
        study.tell(trial, state=optuna.trial.TrialState.FAIL)  # Samplers ignore a failed trial.
    return None


def _suggest_value(trial: optuna.Trial, key: str, axis: Choices | Range) -> float:
    """A value of a range, or the index of a choice, since Optuna takes only scalar choices."""
    if isinstance(axis, Choices):
        return trial.suggest_categorical(key, list(range(len(axis.values))))
    if axis.is_integer:
        return trial.suggest_int(key, int(axis.low), int(axis.high), log=axis.is_log)
    return axis.round_value(trial.suggest_float(key, axis.low, axis.high, log=axis.is_log))
