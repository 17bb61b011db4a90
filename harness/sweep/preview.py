"""What `--dry-run` shows."""

import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from harness.results.markdown import escape_control_characters
from harness.sweep.estimates import Estimate
from harness.sweep.plan import PlannedRun
from harness.sweep.status import SweepStatus
from harness.utils.logging import format_duration

SOURCE_WIDTH = 100


@dataclass(frozen=True)
class Preview:
    status: SweepStatus
    queued_runs: set[PlannedRun]
    estimates: Mapping[str, Estimate]
    worker_count: int

    def to_json(self) -> dict[str, Any]:
        runs = []
        for run in self.status.runs:
            state, estimate = self._get_state(run), self._get_estimate(run)
            runs.append(run.describe() | {"state": state, "seconds": estimate.seconds, "source": estimate.source})
        return {
            "runs": runs,
            "seconds": sum(self._known_durations),
            "unknown": len(self.status.missing_runs) - len(self._known_durations),
        }

    def render_text(self) -> str:
        experiments: dict[str, list[PlannedRun]] = {}
        for run in self.status.runs:
            experiments.setdefault(run.experiment.key, []).append(run)
        rows = [row for runs in experiments.values() for row in self._build_rows(runs)]
        return f"{tabulate(rows, headers='keys', disable_numparse=True)}\n\n{self._format_total()}"

    def _build_rows(self, runs: list[PlannedRun]) -> list[dict[str, str]]:
        """The seeds of one experiment, with a row for each state that they are in."""
        by_state: dict[str, list[PlannedRun]] = {}
        for run in runs:
            by_state.setdefault(self._get_state(run), []).append(run)
        rows = []
        for state, state_runs in by_state.items():
            experiment, estimate = state_runs[0].experiment, self._get_estimate(state_runs[0])
            duration = "unknown" if estimate.seconds is None else format_duration(estimate.seconds)
            rows.append(
                {
                    "Protocol": escape_control_characters(experiment.identity["protocol"]),
                    "Benchmark": experiment.benchmark_title,
                    "Method": escape_control_characters(experiment.identity["method"]),
                    "Preset": experiment.preset,
                    "Seeds": ", ".join(str(run.seed) for run in state_runs),
                    "State": state,
                    "Per run": "" if state == "finished" else duration,
                    "Estimate from": textwrap.shorten(
                        escape_control_characters(estimate.source), SOURCE_WIDTH, placeholder=" ..."
                    ),
                }
            )
        return rows

    def _format_total(self) -> str:
        states, durations = Counter(map(self._get_state, self.status.runs)), self._known_durations
        counts = ", ".join(f"{count} {state}" for state, count in states.items())
        lines = [f"Runs: {len(self.status.runs)} ({counts})."]
        unknown_count = len(self.status.missing_runs) - len(durations)
        if durations:
            total = f"Total: about {format_duration(sum(durations))}"
            if (worker_count := min(self.worker_count, len(durations))) > 1:
                total += (
                    f" ({format_duration(max(sum(durations) / worker_count, *durations))} with {worker_count} at once)"
                )
            lines.append(total + (f", plus {unknown_count} of unknown length." if unknown_count else "."))
        elif unknown_count:
            lines.append("Total: unknown.")
        return "\n".join(lines)

    @property
    def _known_durations(self) -> list[float]:
        return [seconds for run in self.status.missing_runs if (seconds := self._get_estimate(run).seconds) is not None]

    def _get_state(self, run: PlannedRun) -> str:
        if self.status.record_index.find_record(run):
            return "finished"
        return "queued" if run in self.queued_runs else "missing"

    def _get_estimate(self, run: PlannedRun) -> Estimate:
        return Estimate(0.0, "") if self.status.record_index.find_record(run) else self.estimates[run.experiment.key]
