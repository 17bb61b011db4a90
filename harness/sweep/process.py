"""Starting and stopping a worker process, and reading the reason for its failure from its log."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from harness.results.markdown import escape_control_characters
from harness.sweep.worker import START_MESSAGE, Job
from harness.utils.files import LOCK_MESSAGE, report_write_errors

# -P prevents files in the working directory from shadowing libraries.
PYTHON_COMMAND = [sys.executable, "-P"]
# Kills its process group at the end of its input, which the kernel closes however this process ends.
WATCHDOG_COMMAND = ["/bin/sh", "-c", "read line; kill -s KILL 0"]
TIMEOUT_REASON = "stopped at --timeout; its log has the stack trace"
STOP_TIMEOUT_SECONDS = 5
TAIL_BYTES = 1 << 16
_FAULTHANDLER_TIMEOUT = re.compile(r"Timeout \(\d+:\d\d:[\d.]+\)!$")


class WorkerProcess:
    """A worker and its descendants, in a process group that cannot outlive this process. Call `close` to end it."""

    def __init__(self, job: Job, log_path: Path, environment: Mapping[str, str]) -> None:
        self.log_path = log_path
        with report_write_errors(log_path):
            log_path.parent.mkdir(parents=True, exist_ok=True)
            log_path.touch()
        with log_path.open("ab") as log_file, tempfile.TemporaryFile() as job_file:
            pickle.dump(job, job_file)
            job_file.seek(0)
            self._log_offset = self._read_offset = log_file.tell()
            self._watchdog = None
            if sys.platform != "win32":
                self._watchdog = subprocess.Popen(WATCHDOG_COMMAND, stdin=subprocess.PIPE, process_group=0)
            self.child = subprocess.Popen(
                [*PYTHON_COMMAND, "-u", "-m", "harness.sweep.worker"],
                stdin=job_file,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                env={**os.environ, **environment},
                process_group=self._watchdog.pid if self._watchdog else None,
            )

    def close(self) -> None:
        """Kill the worker if it is running, and its remaining descendants."""
        if self._watchdog:
            self._watchdog.communicate()
        self.child.kill()
        self.child.wait()

    def read_lock_messages(self) -> list[str]:
        """The lines about waiting for a lock that the worker has logged since the last call."""
        with suppress(OSError), self.log_path.open("rb") as file:
            file.seek(self._read_offset)
            text = file.read()
            self._read_offset += (length := max(text.rfind(b"\n"), text.rfind(b"\r")) + 1)
            lines = text[:length].decode(errors="replace").splitlines()
            return [escape_control_characters(line) for line in lines if line.startswith(LOCK_MESSAGE)]
        return []

    @property
    def exit_reason(self) -> str:
        code = self.child.returncode
        if code < 0:
            return f"killed by signal {-code} ({signal.strsignal(-code)})"
        if code == 0:
            return "it left no record of the planned run; was the method edited meanwhile?"
        return read_last_error(self.log_path, self._log_offset) or f"exit code {code}"


def stop_processes(processes: Collection[WorkerProcess]) -> None:
    """Send SIGINT first, so that the workers can remove their temporary files."""
    for process in processes:
        process.child.send_signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGINT)
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.child.wait(STOP_TIMEOUT_SECONDS)
        process.close()


def read_last_error(log_path: Path, offset: int = 0) -> str | None:
    """The last line that reports an error, in the format of the harness, Python or Slurm."""
    if not log_path.is_file():
        return None
    with log_path.open("rb") as file:
        file.seek(max(offset, log_path.stat().st_size - TAIL_BYTES))
        # A requeued job's log also holds its earlier starts.
        lines = file.read().decode(errors="replace").rpartition(f"\n{START_MESSAGE}")[2].splitlines()
    if any(map(_FAULTHANDLER_TIMEOUT.search, lines)):
        return TIMEOUT_REASON
    line = next((line for line in reversed(lines) if "error:" in line.lower()), None)
    return line and escape_control_characters(line.removeprefix("Error: "))
