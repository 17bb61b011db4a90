"""The `harness` logger, progress bars and terminal text. Text is never interpreted as markup."""

import io
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

lazy from rich.console import Console, Group, RenderableType
lazy from rich.live import Live
lazy from rich.markup import escape
lazy from rich.progress import MofNCompleteColumn, Progress
lazy from rich.text import Text

LOG_INTERVAL_SECONDS = 30
STATUS_INTERVAL_SECONDS = 0.5


class _StderrHandler(logging.Handler):
    """Unlike `StreamHandler`, it follows a redirection of `sys.stderr`, such as a progress bar's."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


_default_handler = _StderrHandler()
logger = logging.getLogger("harness")
# This module is imported lazily, so the caller may have configured the logger already.
if not logger.handlers:
    logger.addHandler(_default_handler)
logger.setLevel(logger.level or logging.INFO)
# Libraries such as open_clip configure the root logger, which would repeat each message.
logger.propagate = False


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def render_text(content: RenderableType, width: int) -> str:
    """Render `content` as text wrapped to `width` columns. Rich counts a CJK character as two columns."""
    file = io.StringIO()
    Console(file=file, width=width, color_system=None, force_jupyter=False, markup=False, emoji=False).print(content)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def show_progress(
    title: str, total: int, done: int = 0, get_status: Callable[[], str] = str
) -> AbstractContextManager[Callable[[int], None]]:
    """Yield a function that advances a progress bar. Without a terminal, log every `LOG_INTERVAL_SECONDS`.

    `get_status` returns text to show with the progress. It is called only when a display is due, from that function.
    """
    has_terminal = sys.stderr.isatty() and _default_handler in logger.handlers and logger.isEnabledFor(logging.INFO)
    return (_show_bar if has_terminal else _log_progress)(title, total, done, get_status)


@contextmanager
def _show_bar(title: str, total: int, done: int, get_status: Callable[[], str]) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
    task = bar.add_task(escape(title), total=total, completed=done)
    next_status_time = time.monotonic()

    def advance(count: int) -> None:
        nonlocal next_status_time
        bar.advance(task, count)
        if (now := time.monotonic()) >= next_status_time:
            next_status_time = now + STATUS_INTERVAL_SECONDS
            if status := get_status():
                live.update(Group(bar, Text(status)))

    with Live(bar, console=console, transient=True, redirect_stdout=False) as live:
        yield advance


@contextmanager
def _log_progress(title: str, total: int, done: int, get_status: Callable[[], str]) -> Iterator[Callable[[int], None]]:
    initial_count, start_time = done, time.monotonic()
    last_log_time = start_time

    def advance(count: int) -> None:
        nonlocal done, last_log_time
        done += count
        if (now := time.monotonic()) - last_log_time >= LOG_INTERVAL_SECONDS and done > initial_count:
            remaining_seconds = (now - start_time) * (total - done) / (done - initial_count)
            progress = f"{title}: {done}/{total}, {format_duration(remaining_seconds)} left"
            logger.info("; ".join(filter(None, [progress, get_status()])))
            last_log_time = now

    yield advance
