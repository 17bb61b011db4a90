"""`python -m benchmarks --size tiny`. No test asserts a duration."""

import json
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest

import harness_methods
from benchmarks import command, pixels
from benchmarks.job import JobContext, OutputMismatchError
from harness.kit import augment
from harness_methods.fixmatch import FixMatchLoss

REPOSITORY_ROOT = Path(__file__).parents[2]


def parse_table(stdout):
    header, _, *rows = (line[2:-2].split(" | ") for line in stdout.splitlines() if line.startswith("|"))
    return [dict(zip(header, row, strict=True)) for row in rows]


def halve_unlabeled_weight(_):
    return lambda method, *_: FixMatchLoss(method.config.model_copy(update={"unlabeled_weight": 0.5}))


def shift_first_bias(fit):
    def fit_and_shift(*arguments):
        weight, bias = fit(*arguments)
        bias[0] += 10
        return weight, bias

    return fit_and_shift


@pytest.mark.slow
def test_command_prints_a_table_and_writes_json(tmp_path):
    options = ["fixmatch", "start-up", "--size", "tiny", "--device", "cpu", "--json", tmp_path / "speed.json"]
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks", *options], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    report, (step, *commands) = json.loads((tmp_path / "speed.json").read_text()), parse_table(process.stdout)
    machine, first_row = report["machine"], report["rows"][0]

    assert process.stdout.startswith(machine["name"])
    assert step["Job"] == "fixmatch"
    assert all(step[column].endswith("s") for column in ("Ours", "Plain, defaults", "Plain, tuned"))
    assert step["Ratio"] == f"{first_row['tuned_seconds'] / first_row['seconds']:.2f}×"
    peak_flops = machine["peaks"][machine["precision"]]
    assert step["Share of limit"] == f"{first_row['flops'] / first_row['seconds'] / peak_flops:.0%}"
    assert {(row["Job"], row["Ratio"]) for row in commands} == {("start-up", "")}


def test_output_mismatch_fails_its_job_and_later_jobs_run(monkeypatch, capsys):
    monkeypatch.setattr(command, "JOBS", {"bad": "benchmark_jobs:MismatchingJob", "good": "benchmark_jobs:MatchingJob"})
    assert command.main(["--size", "tiny", "--device", "cpu"]) == 1
    failed_row, passed_row = parse_table(capsys.readouterr().out)
    assert (failed_row["Work"], failed_row["Ours"], failed_row["Notes"]) == (
        "FAILED",
        "",
        "OutputMismatchError: 1 is not 2",
    )
    assert list(passed_row.values())[:6] == ["good", "nothing", "500 ms", "10 min", "2 s", "4.00×"]


@pytest.mark.parametrize(
    ("job", "target", "mutate"),
    [
        ("fixmatch", "harness_methods.fixmatch.FixMatch.build_loss", halve_unlabeled_weight),
        ("coop-10", "harness.kit.clip.name_texts", lambda original: lambda names: list(names)),
        ("finessl", "harness_methods.finessl.Tuner.features", lambda original: lambda *args: original(*args) + 0.1),
        ("linear_probe", "harness_methods.linear_probe.fit_logistic_regression", shift_first_bias),
        ("view-cache", "harness.kit.view_cache.MappedRows.read_rows", lambda read: lambda *args: read(*args).flip(0)),
    ],
)
def test_check_detects_a_different_output(job, target, mutate, tmp_path, monkeypatch):
    context, job_instance = JobContext("cpu", "tiny", tmp_path), resolve_name(command.JOBS[job])()
    job_instance.check(context)
    monkeypatch.setattr(target, mutate(resolve_name(target)))
    with pytest.raises(OutputMismatchError, match="the baseline's"):
        job_instance.check(context)


def test_check_detects_a_different_view_distribution(tmp_path, monkeypatch):
    monkeypatch.setattr(pixels, "VIEWS", [("strong views", augment.weak, pixels.views.build_strong(), 1)])
    with pytest.raises(OutputMismatchError, match="strong views"):
        pixels.Augment().check(JobContext("cpu", "tiny", tmp_path))


def test_every_shipped_method_has_a_job():
    timed_methods = {getattr(resolve_name(target), "method", None) for target in command.JOBS.values()}
    assert {entry.name for entry in harness_methods.harness_methods()} <= timed_methods


@pytest.mark.parametrize("job", ["zsclip", "gda", "transclip", "hybrid", "view-cache"])
def test_job_passes_the_checks_in_its_timing(job, tmp_path):
    assert resolve_name(command.JOBS[job])().time_harness(JobContext("cpu", "tiny", tmp_path))


def test_gpu_script_lists_every_job():
    process = subprocess.run([REPOSITORY_ROOT / "benchmarks" / "gpu.sh"], capture_output=True, text=True, check=True)
    assert set(command.JOBS) <= set(process.stdout.split())


def test_unknown_job_is_rejected(capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(["fixmtach"])
    assert "unknown job 'fixmtach'" in capsys.readouterr().err
