"""Sweeps on a real Slurm, which these tests start and stop. They run with HARNESS_TEST_SLURM=1."""

import os
import re
from pathlib import Path

import pytest

import harness
from slurm_cluster import cancel_all_jobs, read_queue, run_command, start_cluster
from sweep_support import wait_until, write_suite

pytestmark = pytest.mark.skipif(
    os.environ.get("HARNESS_TEST_SLURM") != "1",
    reason="starts Slurm's daemons: install slurm-wlm and munge, and set HARNESS_TEST_SLURM=1",
)
SLURM = "--slurm --device cpu --json"


@pytest.fixture(scope="module")
def ports():
    with start_cluster() as ports:
        yield ports


@pytest.fixture(autouse=True)
def cluster(ports):
    yield
    cancel_all_jobs()


def test_daemons_listen_only_on_loopback(ports):
    listening = [line.split()[3] for line in run_command("ss", "--listening", "--tcp", "--numeric", "-H").splitlines()]
    daemon_addresses = [address for address in listening if int(address.rpartition(":")[2]) in ports]
    assert sorted(daemon_addresses) == sorted(f"127.0.0.1:{port}" for port in ports)


def test_queued_runs_are_not_submitted_twice(run_cli, tmp_path):
    suite = write_suite(tmp_path, seeds="[0, 1, 2]")
    comment = "it's $(touch oops) #1"
    options = [SLURM, "--partition closed --time 7 --parallel 2 --no-wait --sbatch", Path(f"comment={comment}")]

    def submit(*arguments):
        return [job["job"] for job in run_cli("sweep", suite, *options, *arguments).json]

    first = submit()
    assert sorted(read_queue()) == first == submit()
    assert set(read_queue("%P|%l|%k")) == {f"closed|7:00|{comment}"}
    assert "ArrayTaskThrottle=2" in run_command("scontrol", "show", "job", first[0])

    run_command("scancel", first[1])
    wait_until(lambda: len(read_queue()) == 2)
    preview = run_cli("sweep", suite, SLURM, "--dry-run --probe-seconds 0").json
    assert [planned_run["state"] for planned_run in preview["runs"]] == ["queued", "missing", "queued"]
    later = submit()
    assert sorted(later) == sorted(read_queue()) == sorted(submit())
    assert len(set(later) - set(first)) == 1


@pytest.mark.parametrize(
    ("arguments", "message"), [("--partition nowhere", "Invalid partition"), ("--results 100%jobs", "cannot log")]
)
def test_invalid_partition_or_log_path_is_rejected(run_cli, tmp_path, arguments, message):
    outcome = run_cli("sweep", write_suite(tmp_path), SLURM, arguments)
    assert (outcome.code, message in outcome.err, read_queue()) == (2, True, [])


def test_sbatch_variables_do_not_override_options_or_hide_jobs(run_cli, tmp_path, monkeypatch):
    variables = {"JOB_NAME": "mine", "PARTITION": "low", "TIMELIMIT": "99", "ARRAY_INX": "0-5", "GPUS": "2"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    arguments = ["sweep", write_suite(tmp_path), SLURM, "--partition closed --time 7 --no-wait"]
    [job] = run_cli(*arguments).json
    assert run_cli(*arguments).json == [job]
    assert read_queue("%i|%P|%l") == [f"{job['job']}|closed|7:00"]


@pytest.mark.parametrize(
    ("option", "expected_resources"),
    [
        ("gres=lscratch:10", {"gpu": "1", "lscratch": "10"}),
        ("gpus-per-task=2", {"gpu": "2"}),
        ("gpus-per-socket=1", {"gpu": "1"}),
    ],
)
def test_slurm_allocates_the_requested_gpus(run_cli, tmp_path, option, expected_resources):
    # The run would fail at once without CUDA, so it is held, and a job with the same directives sleeps instead.
    [job] = run_cli("sweep", write_suite(tmp_path), "--slurm --json --no-wait --sbatch hold --sbatch", option).json
    script = run_command("scontrol", "write", "batch_script", job["job"], "-")
    directives = [line for line in script.splitlines() if line.startswith("#") and line != "#SBATCH --hold"]
    (tmp_path / "sleep.sh").write_text("\n".join([*directives, "sleep 600"]))
    job_id = run_command("sbatch", "--parsable", "sleep.sh")
    wait_until(lambda: f"{job_id} RUNNING" in read_queue("%i %T"), 60)
    description = run_command("scontrol", "--details", "show", "job", job_id)
    [allocation] = re.findall(r"JOB_GRES=(\S+)", description)
    assert dict(re.findall(r"([a-z]+):(\d+)", allocation)) == expected_resources


def test_failed_and_killed_jobs_do_not_stop_other_jobs(run_cli, tmp_path):
    suite = write_suite(tmp_path, 'vary.action = ["raise", "kill", "train"]')
    results = Path("it's $(touch oops) here")
    outcome = run_cli("sweep", suite, SLURM, "--results", results)
    assert outcome.code == 1
    assert [record["settings"]["action"] for record in outcome.json] == ["train"]
    summary = outcome.err.partition("2 of 3 runs failed")[2]
    assert "action=raise) seed 0: ValueError: simulated failure" in summary
    assert "action=kill) seed 0: job" in summary
    assert ["Starting" in Path(log).read_text() for log in re.findall(r"log: (.*)", summary)] == [True, True]
    assert not (tmp_path / "oops").exists()


@pytest.mark.parametrize("cause", ["pre-emption", "time limit"])
def test_requeued_job_resumes_to_the_same_predictions(run_cli, tmp_path, cause):
    suite = write_suite(tmp_path, "settings.steps = 1000", 'settings.action = "sleep"', seeds="[0, 1]")
    (tmp_path / "sleep-enabled").touch()
    jobs = run_cli("sweep", suite, SLURM, "--no-wait --time", "2" if cause == "time limit" else "60").json
    wait_until(lambda: len(list(tmp_path.glob("results/.partial/*/*.safetensors"))) == 2)
    if cause == "pre-emption":
        run_command("sbatch", "--partition=high", "--cpus-per-task=8", "--output=/dev/null", "--wrap=sleep 3")
    wait_until(lambda: all(f"{job['job']} PENDING" in read_queue("%i %T") for job in jobs), 180)
    (tmp_path / "sleep-enabled").unlink()
    for job in jobs:
        # Slurm holds a requeued job back for two minutes.
        run_command("scontrol", "update", f"JobId={job['job']}", "StartTime=now")

    outcome = run_cli("sweep", suite, SLURM)
    assert (outcome.code, "Submitted" in outcome.err) == (0, False)
    settings = {"steps": 1000, "action": "sleep"}
    uninterrupted = harness.evaluate(
        "ssl", "linear.py", seed=[0, 1], settings=settings, device="cpu", results="reference"
    )
    for job, resumed, reference in zip(jobs, outcome.json, uninterrupted, strict=True):
        log = Path(job["log"]).read_text()
        assert ("DUE TO PREEMPTION" if cause == "pre-emption" else "this job is timed-out") in log
        assert 0 < int(re.search(r"resuming at step (\d+) of 1000", log)[1]) < 1000
        assert resumed["notes"]["scores"] == reference.notes["scores"]
        assert resumed["metrics"] == reference.metrics


def test_timeout_fails_a_hung_job(run_cli, tmp_path):
    outcome = run_cli("sweep", write_suite(tmp_path, 'settings.action = "block"'), SLURM, "--timeout 2")
    assert (outcome.code, "seed 0: stopped at --timeout" in outcome.err, read_queue()) == (1, True, [])


def test_tune_submits_its_trials(run_cli, tmp_path):
    write_suite(tmp_path)
    outcome = run_cli("tune --protocol ssl --method linear.py --vary action=raise,train", SLURM)
    assert (outcome.code, outcome.json["settings"]) == (0, {"action": "train"})
    assert "simulated failure" in outcome.json["trials"][0]["error"]
    assert harness.read_records("results")[0].notes["pid"] != os.getpid()
