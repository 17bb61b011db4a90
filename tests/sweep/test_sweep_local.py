"""Sweeps on this machine: the queue, what counts as finished, and the estimates."""

import json
import os
import re
import signal
import socket
import threading
from pathlib import Path

import pytest

import harness
from sweep_support import wait_until, write_suite

SHELL_METACHARACTERS = "null $(touch oops); 'a' \"b\" --seed=7 [é"
NO_PROBE = "--dry-run --probe-seconds 0 --json"
# A probe's timeout includes importing torch, which is slow on a loaded machine.
FULL_PROBE = "--dry-run --probe-seconds 900 --json"


def evaluate(**options):
    [record] = harness.evaluate("ssl", "linear.py", **{"seed": 0, "device": "cpu"} | options)
    return record


def test_two_devices_finish_the_queue_and_report_failed_runs(run_cli, tmp_path, set_thread_count):
    set_thread_count(2)
    # The first run blocks one device until the other has finished the rest of the queue.
    lines = ['vary.action = ["block", "raise", "kill", "train"]', f"settings.text = {json.dumps(SHELL_METACHARACTERS)}"]
    suite = write_suite(tmp_path, *lines)
    (tmp_path / "random.py").write_text("raise SystemExit('the working directory must not shadow libraries')")
    outcome = run_cli("sweep", suite, "--device cpu --device cpu --json --log tensorboard")
    (tmp_path / "random.py").unlink()  # Its directory stays on `sys.path`, which later tests' workers inherit.

    assert outcome.code == 1
    assert [record["settings"]["action"] for record in outcome.json] == ["block", "train"]
    assert [record["notes"]["text"] for record in outcome.json] == [SHELL_METACHARACTERS] * 2
    assert len({os.getpid(), *(record["notes"]["pid"] for record in outcome.json)}) == 3
    events = re.findall(r"^(Started|\[\d)", outcome.err, re.MULTILINE)
    assert events == ["Started", "Started", "[1", "Started", "[2", "Started", "[3", "[4"]
    summary = outcome.err.partition("2 of 4 runs failed")[2]
    assert "action=raise) seed 0: ValueError: simulated failure" in summary
    assert "action=kill) seed 0: killed by signal 9" in summary
    logs = [Path(path) for path in re.findall(r"log: (.*)", summary)]
    assert [log.is_relative_to("results/.partial") for log in logs] == [True, True]
    assert "Traceback" in logs[0].read_text()
    assert len(list(tmp_path.glob("results/logs/tensorboard/*action=block*/events.*"))) == 1
    assert "| linear " in (tmp_path / "results" / "leaderboard.md").read_text()

    states = [entry["state"] for entry in run_cli("sweep", suite, NO_PROBE).json["runs"]]
    assert states == ["finished", "missing", "missing", "finished"]
    # Sums round differently on another number of threads, and the sweep gave each run one of the two.
    set_thread_count(1)
    direct_record = evaluate(settings={"text": SHELL_METACHARACTERS}, results="alone")
    assert outcome.json[1]["device"] == direct_record.device == "CPU (1 thread)"
    assert outcome.json[1]["notes"]["scores"] == direct_record.notes["scores"]


def test_repeating_runs_only_what_is_missing(run_cli, tmp_path):
    suite = write_suite(tmp_path, seeds="[0, 1]")
    earlier = evaluate()
    first, second = run_cli("sweep", suite, "--device cpu --json"), run_cli("sweep", suite, "--device cpu --json")
    assert (first.code, second.code) == (0, 0)
    assert re.findall(r"Started .* (seed \d)", first.err) == ["seed 1"]
    assert "Started" not in second.err
    assert first.json == second.json
    assert first.json[0] == earlier.model_dump(mode="json")


def test_record_matches_only_the_same_code_settings_pixels_and_split(run_cli, tmp_path):
    suite = write_suite(tmp_path)
    record = evaluate()

    def get_state(*arguments):
        return run_cli("sweep", suite, NO_PROBE, *arguments).json["runs"][0]["state"]

    assert get_state() == get_state("--preset short") == "finished"
    assert get_state("--set learning_rate=0.2") == get_state("--seed 1") == "missing"
    write_suite(tmp_path, 'variants = "@jpeg75"')
    assert get_state() == "missing"
    write_suite(tmp_path)
    with (tmp_path / "linear.py").open("a") as file:
        file.write("EDITED = True\n")
    assert get_state() == "missing"
    write_suite(tmp_path)
    path = tmp_path / "results" / record.file_name
    for invalid_text in [path.read_text().replace(record.split.fingerprint, "0" * 16), "{"]:
        path.write_text(invalid_text)
        assert get_state() == "missing"


def test_terminating_the_sweep_stops_its_run_and_starts_no_other(run_cli, tmp_path):
    suite = write_suite(tmp_path, 'vary.action = ["block", "raise"]')
    pid_file = tmp_path / "started-block-0"

    def terminate():
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=terminate, daemon=True).start()
    outcome = run_cli("sweep", suite, "--device cpu")
    assert (outcome.code, outcome.err.count("Started")) == (130, 1)
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)


def test_estimates_use_records_of_the_same_workload(run_cli, tmp_path, monkeypatch):
    suite = write_suite(tmp_path, "vary.learning_rate = [0.1, 0.2, 0.3, 0.4]", seeds="[0, 1, 2, 3]")
    record = evaluate(results="elsewhere")

    def copy_record(learning_rate, seed, seconds, device=record.device):
        changes = {
            "settings": record.settings | {"learning_rate": learning_rate},
            "seed": seed,
            "seconds": seconds,
            "device": device,
        }
        return record.model_copy(update=changes)

    for local_record in [copy_record(0.1, 0, 10), copy_record(0.1, 7, 30), copy_record(0.1, 8, 1, "NVIDIA H100")]:
        local_record.write(tmp_path / "results")
    shipped = [copy_record(0.1, 0, 99), copy_record(0.2, 0, 50), copy_record(0.3, 0, 5, "NVIDIA H100")]
    monkeypatch.setattr("harness.sweep.controller.read_bundled_records", lambda: shipped)
    preview = run_cli("sweep", suite, "--device cpu", NO_PROBE).json
    assert [(entry["seconds"], entry["source"]) for entry in preview["runs"] if entry["seed"] == 1] == [
        (20, f"2 local records on {record.device}"),
        (50, f"1 shipped record on {record.device}"),
        (5, "1 shipped record on NVIDIA H100, another kind of device"),
        (None, "no record, and probes are off"),
    ]
    assert (preview["seconds"], preview["unknown"]) == (3 * 20 + 4 * 50 + 4 * 5, 4)
    text = run_cli("sweep", suite, "--device cpu --device cpu --dry-run --probe-seconds 0").out
    assert "16 (1 finished, 15 missing)" in text
    assert "about 5 min (2 min with 2 at once), plus 4 of unknown length" in text


def test_probe_runs_once_for_all_seeds_and_is_cached(run_cli, tmp_path):
    suite = write_suite(tmp_path, "settings.steps = 100_000", 'settings.action = "sleep"', seeds="[0, 1]")
    (tmp_path / "sleep-enabled").touch()
    first, second = (run_cli("sweep", suite, "--device cpu", FULL_PROBE) for _ in range(2))
    assert (first.err.count("Probing"), second.err.count("Probing")) == (1, 0)
    assert first.json == second.json
    for entry in first.json["runs"]:
        assert entry["source"].startswith("probe on CPU")
        assert entry["seconds"] >= 100_000 * 0.2
    assert not (tmp_path / "results").exists()


def test_probe_stops_at_its_timeout(run_cli, tmp_path):
    suite = write_suite(tmp_path, 'settings.action = "block"')
    [planned_run] = run_cli("sweep", suite, "--dry-run --probe-seconds 1 --json").json["runs"]
    assert (planned_run["seconds"], planned_run["source"]) == (None, "the probe needs more than --probe-seconds 1")


def test_dry_run_downloads_neither_data_nor_weights(run_cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/weights"
        lines = ['settings.action = "fetch"', f'settings.text = "{address}"']
        suite = write_suite(tmp_path, *lines, "[[group]]", 'benchmarks = ["digits", "imagenet-2pct"]')
        weights, data = run_cli("sweep", suite, FULL_PROBE).json["runs"]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (weights["seconds"], "a dry run downloads nothing" in weights["source"]) == (None, True)
    assert (data["seconds"], data["source"]) == (None, "imagenet is not on this machine")
