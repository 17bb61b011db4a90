"""Passing a run's logged values and metrics to trackers, none of which can affect the run."""

import copy
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path

import torch

from harness.api import registry
from harness.api.tracker import TrackedRun, Tracker
from harness.results.record import Identity
from harness.runner.failures import convert_system_exit
from harness.runner.process_state import ProcessState, isolate_process_state
from harness.training_loop.random_state import preserve_random_state
from harness.training_loop.run_metadata import RunMetadata
from harness.training_loop.value_stream import LoggedValue, ValueStream
from harness.utils.errors import InputError
from harness.utils.files import write_atomically
from harness.utils.logging import logger

type TrackerArgument = str | type[Tracker] | Iterable[str | type[Tracker]] | None

LOGS_DIRECTORY = "logs"
# File names are limited to 255 bytes.
MAX_DESCRIPTION_BYTES = 160


def resolve_trackers(log: TrackerArgument) -> tuple[type[Tracker], ...]:
    """The classes that `log` names. Raise `InputError` if one is unknown or cannot be used."""
    items = [] if log is None else log if isinstance(log, Iterable) and not isinstance(log, str) else [log]
    classes = [registry.find_entry("trackers", item).load() if isinstance(item, str) else item for item in items]
    for cls in classes:
        if not (isinstance(cls, type) and issubclass(cls, Tracker) and hasattr(cls, "name")):
            raise InputError(f"log: expected a tracker's name or a named harness.Tracker subclass, got {cls!r}.")
        cls.check_available()
    return tuple({cls.name: cls for cls in classes}.values())


def format_run_name(identity: Identity, changed_settings: Mapping[str, object], attempt: int) -> str:
    """For example `ssl-digits-fixmatch-threshold=0.9-seed0-1a2b3c4d`."""
    parts = [identity.protocol, identity.benchmark, *(["validation"] if identity.definition.validation else [])]
    parts += [identity.method, *(f"{key}={value}" for key, value in changed_settings.items())]
    description = _sanitize_file_name("-".join(parts))
    return f"{description}-seed{identity.seed}-{identity.key[:8]}" + (f"-attempt{attempt}" if attempt > 1 else "")


@contextmanager
def track_run(
    classes: Sequence[type[Tracker]], identity: Identity, name: str, results_directory: Path, device: torch.device
) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Stream the block's `step.log` values to a tracker of each class. Yield a function that sends the metrics."""
    if not classes:
        yield lambda _: None
        return
    sessions = []
    for cls in classes:
        run = TrackedRun(
            name=name,
            directory=results_directory.absolute() / LOGS_DIRECTORY / _sanitize_file_name(cls.name) / name,
            protocol=identity.protocol,
            benchmark=identity.benchmark,
            method=identity.method,
            seed=identity.seed,
            settings=copy.deepcopy(identity.settings),
        )
        sessions.append(_TrackerSession(cls, run, device))

    def send_values(batch: list[LoggedValue]) -> None:
        for session in sessions:
            session.call(partial(session.send_values, batch))

    def send_metrics(metrics: Mapping[str, float]) -> None:
        stream.flush()
        for session in sessions:
            session.call(partial(session.send_metrics, dict(metrics)))

    stream = ValueStream(send_values)
    try:
        for session in sessions:
            session.call(session.open)
        with stream.activate():
            yield send_metrics
    finally:
        for session in sessions:
            session.close()


def _sanitize_file_name(text: str) -> str:
    return re.sub(r"[^\w.=@-]+", "_", text).lstrip(".").encode()[:MAX_DESCRIPTION_BYTES].decode(errors="ignore")


class _TrackerSession:
    """One tracker during one run. After its first failure, it is only closed."""

    tracker: Tracker

    def __init__(self, cls: type[Tracker], run: TrackedRun, device: torch.device) -> None:
        self.cls, self.run, self.device = cls, run, device
        self.has_failed = False
        self.process_state: ProcessState = {}
        # A resumed run repeats the steps since its checkpoint, so the last step sent of each series is kept on disk.
        self.last_steps_path = run.directory / ".last_steps"
        self.last_steps: dict[str, dict[str, int]] = {}

    def call(self, action: Callable[[], None]) -> None:
        """Run `action` isolated from the run's random state, process settings and metadata."""
        if self.has_failed:
            return
        try:
            with (
                RunMetadata(self.cls.name).activate(),
                preserve_random_state(self.device),
                isolate_process_state(self.process_state) as changes,
                convert_system_exit("it"),
            ):
                action()
            self.process_state |= changes
        except Exception as error:
            self.has_failed = True
            logger.warning(
                f"The tracker {self.cls.name} failed, so its log of {self.run.name} is incomplete. The run is not "
                f"affected. {type(error).__name__}: {error}"
            )

    def open(self) -> None:
        self.run.directory.mkdir(parents=True, exist_ok=True)
        if self.last_steps_path.exists():
            self.last_steps = json.loads(self.last_steps_path.read_text("utf-8"))
        self.tracker = self.cls(self.run)

    def send_values(self, batch: list[LoggedValue]) -> None:
        new_values = []
        for item in batch:
            if item.step > self.last_steps.setdefault(item.stage, {}).get(item.name, -1):
                self.last_steps[item.stage][item.name] = item.step
                new_values.append(item)
        for (stage, step), items in groupby(new_values, lambda item: (item.stage, item.step)):
            self.tracker.log(stage, step, {item.name: item.value for item in items})
        self.tracker.flush()
        with write_atomically(self.last_steps_path) as temporary:
            temporary.write_text(json.dumps(self.last_steps), "utf-8")

    def send_metrics(self, metrics: Mapping[str, float]) -> None:
        self.tracker.log_metrics(metrics)
        self.tracker.flush()

    def close(self) -> None:
        if hasattr(self, "tracker"):
            self.has_failed = False
            self.call(self.tracker.close)
