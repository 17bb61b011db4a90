"""Killed and hung sweeps, locks, a cache of several users, and a results directory with many records."""

import logging
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

import harness
from harness.results import markdown, record_checks, rendering, summary_cache
from harness.results.bundled_records import read_bundled_records
from harness.results.ranking import build_tables
from harness.utils import files
from harness.utils.logging import logger
from support import NearestMean, write_image_directory
from sweep_support import write_suite
from synthetic_records import build_row, write_records

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs process groups and POSIX permissions")
GROUP_ID = 61000
SHARED_CACHE_SCRIPT = """
import sys
from harness.utils import files

directory = files.get_cache_directory() / "features" / "key"
with files.acquire_lock(directory.with_suffix(".lock"), activity="testing"):
    for path in directory.glob("*"):
        path.open("rb+").close()
        path.unlink()
    with files.write_atomically(directory / sys.argv[1]) as temporary_path:
        temporary_path.write_text("")
"""


@pytest.mark.slow
def test_sigkill_of_the_sweep_ends_its_worker_and_the_workers_children(tmp_path):
    suite = write_suite(tmp_path, 'settings.action = "hang"')
    os.mkfifo(tmp_path / "pipe")
    command = [sys.executable, "-m", "harness", "sweep", suite, "--device", "cpu"]
    with subprocess.Popen(command, cwd=tmp_path) as sweep, (tmp_path / "pipe").open("rb", buffering=0) as pipe:
        assert pipe.read(1) == b"!"
        sweep.kill()
        assert pipe.read() == b""  # Returns once every writer has ended.


@pytest.mark.slow
def test_timeout_ends_a_hung_run_and_the_sweep_continues(run_cli, tmp_path):
    suite = write_suite(tmp_path, 'vary.action = ["hang", "train"]')
    os.mkfifo(tmp_path / "pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        outcome = run_cli("sweep", suite, "--device cpu --timeout 60 --json")
        os.set_blocking(pipe.fileno(), True)
        assert pipe.read() == b"!"
    assert (outcome.code, [record["settings"]["action"] for record in outcome.json]) == (1, ["train"])
    assert "action=hang) seed 0: stopped at --timeout" in outcome.err


def test_timeout_is_reported_with_the_stack_in_the_log(run_cli, tmp_path):
    outcome = run_cli("sweep", write_suite(tmp_path, 'settings.action = "block"'), "--device cpu --timeout 0.01")
    assert (outcome.code, "seed 0: stopped at --timeout" in outcome.err) == (1, True)
    [log_path] = Path("results").rglob("*.log")
    assert "most recent call first" in log_path.read_text()


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf"])
def test_invalid_timeout_is_refused(run_cli, tmp_path, value):
    outcome = run_cli("sweep", write_suite(tmp_path), "--timeout", value)
    assert (outcome.code, "--timeout must be" in outcome.err) == (2, True)


def test_waiting_for_a_lock_is_logged_once(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LOCK_MESSAGE_DELAY_SECONDS", 0)
    messages, handler = [], logging.Handler()
    harness.evaluate("ssl", NearestMean, seed=0, results=tmp_path)
    [lock_path] = set(tmp_path.rglob("*.lock")) - set(tmp_path.rglob("table.lock"))
    lock = FileLock(lock_path)

    def release_when_waiting(record):
        messages.append(record.getMessage())
        lock.release()

    handler.emit = release_when_waiting
    monkeypatch.setattr(logger, "handlers", [handler])
    lock.acquire()
    harness.evaluate("ssl", NearestMean, seed=0, results=tmp_path)
    assert [message for message in messages if "Waiting" in message] == [
        f"Waiting for another process to finish running nearest_mean seed 0 (lock file: {lock_path})."
    ]


@pytest.mark.slow
def test_sweep_relays_that_its_worker_waits_for_a_lock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    suite, messages, handler = write_suite(tmp_path), [], logging.Handler()
    [record] = harness.evaluate("ssl", "linear.py", seed=0, device="cpu", results="elsewhere")
    lock = FileLock(tmp_path / "results" / ".partial" / f"{record.key}.lock")

    def release_when_waiting(log_record):
        if files.LOCK_MESSAGE in (message := log_record.getMessage()):
            messages.append(message)
            lock.release()

    handler.emit = release_when_waiting
    monkeypatch.setattr(logger, "handlers", [handler])
    lock.acquire()
    assert len(harness.run_sweep(suite, device="cpu")) == len(messages) == 1


@pytest.mark.parametrize(("root_mode", "umask"), [(0o775, 0o022), (0o770, 0o077), (0o755, 0o022), (0o700, 0o077)])
def test_cache_entries_are_group_writable_only_in_a_group_writable_cache(tmp_path, monkeypatch, root_mode, umask):
    (cache_directory := tmp_path / "cache").mkdir()
    cache_directory.chmod(root_mode)
    monkeypatch.setenv("HARNESS_CACHE", str(cache_directory))
    data = write_image_directory(tmp_path / "pets", "ab", 6, sizes=[(8, 8), (300, 200)])
    previous_umask = os.umask(umask)
    try:
        harness.evaluate("ssl", NearestMean, data=data, shots=1, seed=0, results=tmp_path / "results")
    finally:
        os.umask(previous_umask)
    paths = list(cache_directory.rglob("*"))
    assert {".lock", ".u8", ".npz"} <= {path.suffix for path in paths}
    for path in paths:
        owner_mode = 0o700 if path.is_dir() else 0o600
        group_mode = owner_mode >> 3 if root_mode & stat.S_IWGRP else 0
        assert path.stat().st_mode & 0o777 == (0o777 if path.is_dir() else 0o666) & ~umask | group_mode, path
    assert not any(path.stat().st_mode & stat.S_IWGRP for path in (tmp_path / "results").rglob("*"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="needs root, to run as two other users")
def test_two_users_share_a_cache():
    root = Path(tempfile.mkdtemp())  # Other users cannot enter `tmp_path`.
    try:
        os.chown(root, 0, GROUP_ID)
        root.chmod(0o775)
        # The virtual environment's link to the interpreter may lead through root's home directory.
        for user_id in (61001, 61002):
            subprocess.run(
                [os.path.realpath(sys.executable), "-c", SHARED_CACHE_SCRIPT, str(user_id)],
                user=user_id,
                group=user_id,
                extra_groups=[GROUP_ID],
                umask=0o022,
                env=os.environ | {"HARNESS_CACHE": str(root), "PYTHONPATH": os.pathsep.join(sys.path)},
                check=True,
            )
        assert os.listdir(root / "features" / "key") == ["61002"]
    finally:
        shutil.rmtree(root)


@pytest.fixture
def parsed_names(monkeypatch):
    """The names of the record files that are read whole."""
    names, read_record = [], record_checks.read_record
    monkeypatch.setattr(record_checks, "read_record", lambda path: names.append(path.name) or read_record(path))
    monkeypatch.setattr(summary_cache, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    return names


def test_sweep_reads_only_its_own_records_and_ignores_an_edited_one(run_cli, tmp_path, parsed_names):
    suite, results = write_suite(tmp_path), tmp_path / "results"
    write_records(results, build_row("other", [50, 60, 70]))
    [record] = harness.evaluate("ssl", "linear.py", seed=0, device="cpu")
    page = (results / "leaderboard.md").read_text()
    parsed_names.clear()
    assert harness.run_sweep(suite, device="cpu") == [record]
    assert parsed_names == [record.file_name]
    assert (results / "leaderboard.md").read_text() == page

    path = results / record.file_name
    original_stat = path.stat()
    path.write_text(path.read_text().replace(f'"accuracy": {str(record.score)[0]}', '"accuracy": 1'))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert path.stat().st_size == original_stat.st_size
    assert run_cli("sweep", suite, "--dry-run --probe-seconds 0 --json").json["runs"][0]["state"] == "missing"
    rendering.write_results_page(results)
    assert "| linear " in page
    assert "| linear " not in (results / "leaderboard.md").read_text()


def test_page_from_cached_summaries_equals_the_page_from_whole_records(tmp_path, parsed_names):
    records = [record for record in read_bundled_records() if record.benchmark.startswith(("digits", "cifar10-"))]
    write_records(tmp_path, records)
    for _ in range(2):
        rendering.write_results_page(tmp_path)
    assert len(parsed_names) == len(records)
    page = (tmp_path / "leaderboard.md").read_text()
    for table in build_tables(records, read_bundled_records()):
        assert f"{markdown.escape(rendering.format_heading(table))}\n\n{rendering.render_markdown_table(table)}" in page

    (tmp_path / summary_cache.CACHE_PATH).write_text("{")
    rendering.write_results_page(tmp_path)
    assert (tmp_path / "leaderboard.md").read_text() == page


def test_shots_and_validation_come_from_the_suite_or_the_command(run_cli, tmp_path):
    def list_runs(suite, arguments=""):
        runs = run_cli("sweep", suite, "--dry-run --probe-seconds 0 --json", arguments).json["runs"]
        return [(run["shots"], run["validation"], run["state"]) for run in runs]

    suite = write_suite(tmp_path, "shots = [2, 3]", "validation = true")
    harness.evaluate("ssl", "linear.py", seed=0, shots=2, validate=True, device="cpu")
    assert list_runs(suite) == [(2, True, "finished"), (3, True, "missing")]
    assert "digits (shots=3, validation)" in run_cli("sweep", suite, "--dry-run --probe-seconds 0").out
    suite = write_suite(tmp_path)
    assert list_runs(suite, "--shots 2") == [(2, False, "missing")]
    assert list_runs(suite, "--shots 2 --validate") == [(2, True, "finished")]
