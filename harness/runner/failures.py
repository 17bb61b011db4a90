"""What happens when a method's code ends abnormally."""

import json
import math
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.training_loop.run_metadata import RunMetadata
from harness.utils.errors import HarnessError
from harness.utils.files import write_atomically


@contextmanager
def convert_system_exit(description: str, error_type: type[HarnessError] = HarnessError) -> Iterator[None]:
    """Turn `sys.exit()` in a plugin's code into an error, so that it cannot end the whole command."""
    try:
        yield
    except SystemExit as error:
        if _is_from_signal_handler(error):
            raise
        raise error_type(f"{description} called sys.exit({'' if error.code is None else repr(error.code)})") from error


def _is_from_signal_handler(error: SystemExit) -> bool:
    """A handler runs on top of the method's stack, but its exit is meant for the process, as in a Slurm requeue."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    handler_code = {getattr(handler, "__code__", None) for handler in handlers}
    return any(frame.f_code in handler_code for frame, _ in traceback.walk_tb(error.__traceback__))


@contextmanager
def save_curves_on_failure(metadata: RunMetadata, checkpoint_directory: Path) -> Iterator[None]:
    """A failed run has no record, so its logged values go to a file that the error names."""
    path = checkpoint_directory.with_suffix(".curves.json")
    try:
        yield
    except Exception as error:
        if any(metadata.initial_values.values()) or any(metadata.curves.values()):
            with suppress(OSError, RuntimeError):  # A full disk or a CUDA fault must not mask `error`.
                _write_curves(metadata, path)
                note = f"Its curves are in {path}"
                if isinstance(error, HarnessError):
                    error.args = (f"{str(error).rstrip('.')}. {note}",)
                else:
                    error.add_note(note)
        raise


def _write_curves(metadata: RunMetadata, path: Path) -> None:
    def encode_value(value: float) -> float | str:
        return value if math.isfinite(value) else str(value)  # JSON has no NaN or infinity.

    content = {
        key: {
            stage: {name: [encode_value(float(value)) for value in values] for name, values in series.items()}
            for stage, series in stages.items()
        }
        for key, stages in (("curves", metadata.curves), ("initial_values", metadata.initial_values))
    }
    with write_atomically(path) as temporary:
        temporary.write_text(json.dumps(content), "utf-8")
