"""What the runner passes to a method's `harness.steps` loops. Outside a run, loops get the defaults."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from harness.api.method import Method
from harness.training_loop.checkpoints import Checkpoints
from harness.training_loop.step import Step

type StepCallback = Callable[[str, Step], None]


@dataclass
class LoopContext:
    shorter_preset: str | None = None
    step_limit: int | None = None
    """Each stage ends after this many steps. For checks and timing, never for a record."""
    before_step: StepCallback | None = None
    """Receives the stage's name and the step."""
    checkpoints: Checkpoints | None = None
    step: Step | None = None
    """The step in progress."""
    has_compiled: bool = False
    step_work: dict[str, int] = field(default_factory=dict)
    """The work of the stage's first step, by loss function. It is checkpointed, since it decides on compilation."""
    method: Method | None = None

    @property
    def shorter_preset_hint(self) -> str:
        return f" --preset {self.shorter_preset} is shorter." if self.shorter_preset else ""

    @contextmanager
    def activate(self) -> Iterator[LoopContext]:
        token = _active_context.set(self)
        try:
            yield self
        finally:
            _active_context.reset(token)


_active_context: ContextVar[LoopContext | None] = ContextVar("loop_context", default=None)


def get_loop_context() -> LoopContext:
    return _active_context.get() or LoopContext()
