"""Which runs of a sweep have finished or failed."""

from collections.abc import Sequence
from pathlib import Path

from harness.results.record import Record
from harness.runner.evaluate import RunsFailed
from harness.sweep.plan import PlannedRun
from harness.sweep.record_index import RecordIndex
from harness.utils.errors import HarnessError
from harness.utils.logging import format_duration, logger


class SweepStatus:
    """A run has succeeded only if its record exists, regardless of its exit code or its state in the scheduler."""

    def __init__(self, runs: Sequence[PlannedRun], record_index: RecordIndex) -> None:
        self.runs, self.record_index = runs, record_index
        self._pending_runs = set(self.missing_runs)
        self.new_record_count = 0
        self.failure_reasons: dict[PlannedRun, str] = {}
        self.log_paths: dict[PlannedRun, Path | None] = {}

    @property
    def records(self) -> list[Record]:
        return [record for run in self.runs if (record := self.record_index.find_record(run))]

    @property
    def missing_runs(self) -> list[PlannedRun]:
        return [run for run in self.runs if not self.record_index.find_record(run)]

    def describe_counts(self) -> str:
        run_count, missing_count = len(self.runs), len(self.missing_runs)
        return f"Runs: {run_count} ({run_count - missing_count} finished earlier, {missing_count} missing)."

    def report_exit(self, run: PlannedRun, log_path: Path | None, reason: str) -> None:
        """Log the result of a run whose process has exited. `reason` is used only if it wrote no record."""
        self.record_index.refresh()
        if record := self.record_index.find_record(run):
            self.new_record_count += 1
            result = f"{record.headline} {record.score:.2f} in {format_duration(record.seconds)}"
        else:
            reason = reason.removeprefix(f"{run.experiment.configured_method.name} seed {run.seed} failed: ")
            result = f"failed: {reason}"
            self.failure_reasons[run], self.log_paths[run] = reason, log_path
        self._pending_runs.discard(run)
        logger.info(f"[{len(self.runs) - len(self._pending_runs)}/{len(self.runs)}] {run.title}: {result}")

    def raise_if_failed(self) -> None:
        if failed_runs := [run for run in self.runs if run in self.failure_reasons]:
            reasons = self.failure_reasons
            error = RunsFailed({run.title: HarnessError(reasons[run]) for run in failed_runs}, self.records)
            heading = f"{len(failed_runs)} of {len(self.runs)} runs failed. The same command tries them again."
            lines = [f"  {run.title}: {reasons[run]}\n    log: {self.log_paths[run]}" for run in failed_runs]
            error.args = ("\n".join([heading, *lines]),)
            raise error
