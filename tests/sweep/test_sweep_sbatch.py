"""What a sweep passes to `sbatch` and `squeue`, which are mocked here. test_sweep_slurm.py uses a real Slurm."""

import json
import os
import sys
from pathlib import Path

import pytest

from slurm_cluster import VARIABLE_PREFIXES
from sweep_support import write_suite

# Follows the man pages: variables override the script's options, and each cluster has a separate queue.
MOCK_COMMAND = """
import json, os, shlex, sys
from pathlib import Path

path = Path("jobs.json")
jobs = json.loads(path.read_text()) if path.exists() else []


def parse_options(words):
    return dict(word.removeprefix("--").partition("=")[::2] for word in words)


if sys.argv[1] == "sbatch":
    lines = Path(sys.argv[2]).read_text().splitlines()
    options = parse_options(shlex.split(line)[1] for line in lines if line.startswith("#SBATCH"))
    clusters = os.getenv("SLURM_CLUSTERS") or os.getenv("SBATCH_CLUSTERS") or options.get("clusters", "local")
    cluster = clusters.split(",")[-1]
    job_id = str(1 + sum(job["cluster"] == cluster for job in jobs))
    name = os.getenv("SBATCH_JOB_NAME", options["job-name"])
    variables = [key for key in os.environ if key.startswith(("SBATCH_", "SLURM_", "SUBMITIT_"))]
    jobs.append({"id": job_id, "name": name, "cluster": cluster, "options": options, "variables": variables})
    path.write_text(json.dumps(jobs))
    print(f"Submitted batch job {job_id} on cluster {cluster}")
else:
    for cluster in parse_options(sys.argv[2:]).get("clusters", os.getenv("SLURM_CLUSTERS", "local")).split(","):
        if cluster == "unknown" or Path(f"{cluster}.down").exists():
            sys.exit(f"squeue: error: cannot reach {cluster}")
        print(f"CLUSTER: {cluster}")
        for job in jobs:
            if job["cluster"] == cluster and "SQUEUE_PARTITION" not in os.environ:
                print(job["id"], job["name"])
"""


@pytest.fixture
def sweep(run_cli, tmp_path, monkeypatch):
    """Runs `harness sweep --slurm` for a suite of one run."""
    (bin_directory := tmp_path / "bin").mkdir()
    (bin_directory / "mock.py").write_text(MOCK_COMMAND)
    for name in ("sbatch", "squeue", "srun"):
        (bin_directory / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS bin/mock.py {name} "$@"\n')
        (bin_directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(bin_directory), prepend=os.pathsep)
    for name in [name for name in os.environ if name.startswith((*VARIABLE_PREFIXES, "SUBMITIT_"))]:
        monkeypatch.delenv(name)
    suite = write_suite(tmp_path)
    return lambda arguments="": run_cli("sweep", suite, "--slurm --no-wait --json", arguments)


def read_jobs():
    path = Path("jobs.json")
    return json.loads(path.read_text()) if path.exists() else []


@pytest.mark.parametrize(
    ("arguments", "expected_options"),
    [
        ("", {"gres": "gpu:1", "cpus-per-task": "4", "time": "240", "export": "ALL", "requeue": ""}),
        ("--device cpu", {"gres": None}),
        ("--sbatch gres=lscratch:10", {"gres": "lscratch:10,gpu:1"}),
        ("--sbatch gres=gpu_scratch:10", {"gres": "gpu_scratch:10,gpu:1"}),
        ("--sbatch gres=lscratch:10 --device cpu", {"gres": "lscratch:10"}),
        ("--sbatch gres=lscratch:10,gpu:a100:1", {"gres": "lscratch:10,gpu:a100:1"}),
        ("--sbatch gres=lscratch:10 --sbatch gpus=1", {"gres": "lscratch:10", "gpus": "1"}),
        ("--sbatch gres=gpu", {"gres": "gpu"}),
        ("--sbatch gres=shard:1", {"gres": "shard:1"}),
        ("--sbatch gres=none", {"gres": "none"}),
        ("--sbatch gpus-per-task=1", {"gres": None, "gpus-per-task": "1", "ntasks": "1"}),
        ("--sbatch gpus-per-socket=1", {"gres": None, "sockets-per-node": "1"}),
        ("--sbatch tres-per-task=cpu=8,gres/gpu=1", {"gres": None, "cpus-per-task": None, "ntasks": "1"}),
        ("--sbatch tres-per-task=license/ansys=1", {"gres": "gpu:1", "cpus-per-task": "4"}),
        ("--sbatch cpus-per-gpu=2", {"cpus-per-task": None}),
        ("--sbatch no-requeue --sbatch export=NONE", {"requeue": None, "export": "NONE"}),
    ],
)
def test_job_options(sweep, arguments, expected_options):
    assert sweep(arguments).code == 0
    [job] = read_jobs()
    assert {key: job["options"].get(key) for key in expected_options} == expected_options


@pytest.mark.parametrize(
    ("variable", "arguments"),
    [
        ("SBATCH_JOB_NAME=custom", ""),
        ("SBATCH_ARRAY_INX=0-9", ""),
        ("SBATCH_TIMELIMIT=5", ""),
        ("SBATCH_OUTPUT=out", ""),
        ("SBATCH_ERROR=err", ""),
        ("SBATCH_OPEN_MODE=truncate", ""),
        ("SBATCH_SIGNAL=USR1", ""),
        ("SBATCH_WAIT=1", ""),
        ("SBATCH_EXPORT=NONE", ""),
        ("SBATCH_NO_REQUEUE=1", ""),
        ("SBATCH_CPUS_PER_GPU=2", ""),
        ("SBATCH_GRES=lscratch:10", ""),
        ("SBATCH_GPUS=4", ""),
        ("SBATCH_GRES=gpu:1", "--device cpu"),
        ("SBATCH_TRES_PER_TASK=gres/gpu=1", "--device cpu"),
        ("SBATCH_PARTITION=debug", "--partition gpu"),
        ("SBATCH_ACCOUNT=other", "--sbatch account=lab"),
        ("SBATCH_MEM_PER_NODE=1G", "--sbatch mem=32G"),
        ("SBATCH_MEM_PER_CPU=1G", "--sbatch mem=32G"),
        ("SLURM_HINT=multithread", "--sbatch hint=nomultithread"),
        ("SLURM_CLUSTERS=east", "--sbatch clusters=west"),
    ],
)
def test_conflicting_variable_is_ignored_with_a_warning(sweep, monkeypatch, variable, arguments):
    name, value = variable.split("=", 1)
    monkeypatch.setenv(name, value)
    assert f"Ignoring {variable}" in sweep(arguments).err
    assert [job["variables"] for job in read_jobs()] == [[]]
    assert os.environ[name] == value


def test_other_variables_reach_sbatch(sweep, monkeypatch):
    variables = {"SBATCH_ACCOUNT": "lab", "SBATCH_PARTITION": "gpu", "SBATCH_MEM_PER_CPU": "1G", "SLURM_CONF": "conf"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert "Ignoring" not in sweep().err
    assert [set(job["variables"]) for job in read_jobs()] == [set(variables)]


@pytest.mark.parametrize("name", ["SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", "SUBMITIT_PREEMPT_SIGNAL"])
def test_job_does_not_inherit_variables_that_submitit_reads(sweep, monkeypatch, name):
    monkeypatch.setenv(name, "10")
    assert sweep().code == 0
    assert [job["variables"] for job in read_jobs()] == [[]]


@pytest.mark.parametrize(
    ("variables", "arguments", "expected_cluster"),
    [
        ({"SBATCH_JOB_NAME": "custom"}, "", "local"),
        ({"SQUEUE_PARTITION": "debug"}, "", "local"),
        ({}, "--sbatch clusters=west", "west"),
        ({}, "--sbatch cluster=west", "west"),
        ({}, "--sbatch clusters=east,west", "west"),
        ({"SBATCH_CLUSTERS": "west"}, "", "west"),
        ({"SLURM_CLUSTERS": "west"}, "", "west"),
        ({"SLURM_CLUSTERS": "east"}, "--sbatch clusters=west", "west"),
    ],
)
def test_queued_job_is_found_whichever_cluster_later_commands_select(
    sweep, monkeypatch, variables, arguments, expected_cluster
):
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        submitted = sweep(arguments).json
        assert sweep(arguments).json == submitted
    assert sweep().json == submitted
    monkeypatch.setenv("SLURM_CLUSTERS", "north")
    assert sweep().json == submitted
    assert [run["state"] for run in sweep("--dry-run --probe-seconds 0").json["runs"]] == ["queued"]
    assert [job["cluster"] for job in read_jobs()] == [expected_cluster]


def test_equal_job_ids_on_two_clusters_have_separate_logs(sweep):
    [local_job] = sweep("--seed 0").json
    outcome = sweep("--seed 1 --sbatch clusters=west")
    [remote_job] = outcome.json
    assert local_job["job"] == remote_job["job"]
    assert local_job["log"] != remote_job["log"]
    assert f"`scancel --clusters=west --name={read_jobs()[1]['name']}`" in outcome.err


def test_unreachable_cluster_blocks_only_the_runs_submitted_to_it(sweep):
    outcome = sweep("--sbatch clusters=unknown")
    assert (outcome.code, "cannot reach unknown" in outcome.err) == (2, True)
    assert sweep("--sbatch clusters=west").code == 0
    Path("west.down").touch()
    outcome = sweep()
    assert (outcome.code, "cannot reach west" in outcome.err) == (1, True)
    assert sweep("--seed 1").code == 0
    assert [job["cluster"] for job in read_jobs()] == ["west", "local"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("job=custom", "job-name cannot be changed"),
        ("parsable", "parsable cannot be changed"),
        ("quiet", "quiet cannot be changed"),
        ("test-only", "test-only cannot be changed"),
        ("gres", "gres needs a value"),
        ("clusters=west/east", "expected cluster names"),
    ],
)
def test_invalid_option_is_rejected_before_submission(sweep, option, message):
    outcome = sweep(f"--sbatch {option}")
    assert (outcome.code, message in outcome.err, read_jobs()) == (2, True, [])
