"""From a suite to its runs, seen through --dry-run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness.sweep.suite import list_shipped_suites
from sweep_support import write_suite

DRY_RUN = "--dry-run --probe-seconds 0 --json"
DOCS_PAGE = (Path(__file__).parents[2] / "docs" / "sweeps.md").read_text("utf-8")
SMALLER_PRESETS = {
    "digits": {"quick"},
    "frozen": {"quick", "short"},
    "hybrid": {"quick", "short"},
    "equal-terms": {"short"},
    "cifar-cpu": {"quick"},
    "cifar-gpu": {"short"},
}


@pytest.fixture
def list_runs(run_cli):
    def list_runs(*arguments):
        outcome = run_cli("sweep", *arguments, DRY_RUN)
        assert outcome.code == 0, outcome.err
        return outcome.json["runs"]

    return list_runs


@pytest.mark.parametrize("name", list_shipped_suites())
def test_every_shipped_suite_resolves_without_its_data(list_runs, name, tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    runs = list_runs(name)
    assert {entry["seed"] for entry in runs} == ({0} if name == "cifar-cpu" else {0, 1, 2})
    assert {entry["preset"] for entry in runs} == SMALLER_PRESETS.get(name, {"paper"})
    assert f"| `{name}` | {len(runs)} |" in DOCS_PAGE
    assert list(tmp_path.iterdir()) == []


def test_sweep_without_a_suite_lists_the_shipped_suites(run_cli):
    suites = run_cli("sweep --json").json
    assert {"digits", "standard", "backbones", "cscowssl-beta"} <= {entry["name"] for entry in suites}
    assert all(entry["description"] in run_cli("sweep").out for entry in suites)


def test_documented_suite_has_the_documented_run_count(list_runs, tmp_path):
    (tmp_path / "documented.toml").write_text(re.search(r"```toml\n(.*?)```", DOCS_PAGE, re.DOTALL)[1], "utf-8")
    assert f"= {len(list_runs('documented.toml'))} runs" in DOCS_PAGE


def test_varied_setting_applies_only_to_methods_that_have_it(list_runs, tmp_path):
    lines = ["vary.limit = [2, 3]", "vary.linear.steps = [7, 8]", "settings.supervised.steps = 9"]
    runs = list_runs(write_suite(tmp_path / "elsewhere", *lines, methods='["linear.py", "supervised"]', seeds="[4, 5]"))
    experiments = [("linear", {"steps": steps, "limit": limit}) for steps in (7, 8) for limit in (2, 3)]
    experiments.append(("supervised", {"steps": 9}))
    assert [(entry["method"], entry["changed"], entry["seed"]) for entry in runs] == [
        (*experiment, seed) for seed in (4, 5) for experiment in experiments
    ]


def test_group_overrides_the_suite_and_options_override_both(list_runs, tmp_path):
    lines = ["settings.linear.learning_rate = 0.2", 'settings.limit = "null"', "[[group]]", "[[group]]", "seeds = 3"]
    suite = write_suite(tmp_path, *lines, "vary.learning_rate = [0.3, 0.4]")
    assert [(entry["changed"], entry["seed"]) for entry in list_runs(suite)] == [
        ({"learning_rate": learning_rate, "limit": None}, seed)
        for learning_rate, seed in [(0.2, 0), (0.3, 3), (0.4, 3)]
    ]
    [planned_run] = list_runs(suite, "--set learning_rate=0.5 --seed 9 --preset paper")
    assert (planned_run["changed"]["learning_rate"], planned_run["seed"], planned_run["preset"]) == (0.5, 9, "paper")


def test_equivalent_settings_are_deduplicated(list_runs, tmp_path):
    runs = list_runs(write_suite(tmp_path, 'presets = ["quick", "short", "paper"]', "vary.learning_rate = [0.1, 1e-1]"))
    assert [entry["preset"] for entry in runs] == ["quick", "paper"]


def test_filters_take_names_and_wildcards(list_runs):
    runs = list_runs("resolution --method coop --method zs* --benchmark *@?6px --seed 1")
    assert [(entry["benchmark"], entry["method"]) for entry in runs] == [
        ("stl10-1000@16px", "zsclip"),
        ("stl10-1000@16px", "coop"),
    ]
    assert {entry["protocol"] for entry in list_runs("digits --protocol owssl")} == {"owssl"}


@pytest.mark.parametrize(
    ("lines", "arguments", "message"),
    [
        ('[[group]]\n[[group]]\nmethods = "fixmach"', "", "Did you mean: fixmatch"),
        ('[[group]]\nbenchmarks = "cifar10_250"', "", "Did you mean: cifar10-250"),
        ('[[group]]\nbenchmarks = "cub-half"', "", "belongs to --protocol owssl"),
        ('[[group]]\nprotocols = "owsl"', "", "Did you mean: owssl"),
        ('preset = "paper"', "", "Did you mean: presets"),
        ('presets = "papr"', "", "Did you mean: paper"),
        ("[[group]]\nseed = 1", "", "group 1 'seed'. Did you mean: seeds"),
        ("[[group]]\nseeds = []", "", "at least 1 item"),
        ("[[group]]\nseeds = true", "", "valid integer"),
        ("[[group]]\nseeds = -1", "", "A seed must lie"),
        ("group = [1]", "", "[[group]]"),
        ('variants = "jpeg75"', "", "starts with @"),
        ('variants = "@jpeg"', "", "Unknown pixel variant"),
        ("settings.learning_rat = 1", "", "Did you mean: learning_rate"),
        ("vary.linar.learning_rate = [1]", "", "Did you mean: linear.learning_rate"),
        ("vary.learning_rate = 1", "", "must be a list"),
        ('vary.learning_rate = [1, "fast"]', "", "learning_rate='fast'"),
        ("vary.learning_rate = [1]\nsettings.learning_rate = 2", "", "both"),
        ("vary.learning_rate = [1", "", "not valid TOML"),
        ("", "--method linar", "Did you mean: linear"),
        ("", "--benchmark cifar10-40", "Choose from: digits"),
        ("", "--set learning_rat=1", "Did you mean: learning_rate"),
        ("", "--device tpu", "Unknown device"),
        ('[[group]]\n[[group]]\nprotocols = "ossl"\nmethods = "coop"', "--method coop --protocol ssl", "no run"),
        ("", "--partition gpu", "go with --slurm"),
        ("", "--slurm --device cuda:1", "Slurm chooses"),
        ("", "--slurm --sbatch array=1-5", "cannot be changed"),
        ("", "--slurm --sbatch time=5", "--time MINUTES"),
    ],
)
def test_invalid_input_exits_2_before_any_run(run_cli, tmp_path, lines, arguments, message):
    outcome = run_cli("sweep", write_suite(tmp_path, lines), arguments)
    assert outcome.code == 2
    assert message in outcome.err
    assert not (tmp_path / "results").exists()


def test_missing_or_incomplete_suite_is_reported(run_cli, tmp_path):
    (tmp_path / "empty.toml").touch()
    for name, message in [
        ("open-wrld", "Did you mean: open-world"),
        ("nowhere.toml", "no file nowhere.toml"),
        ("empty.toml", "No protocols or benchmarks or methods"),
    ]:
        outcome = run_cli("sweep", name)
        assert (outcome.code, message in outcome.err) == (2, True)


def test_sbatch_option_with_a_newline_is_rejected(run_cli, tmp_path):
    outcome = run_cli("sweep", write_suite(tmp_path), "--slurm --partition", Path("gpu\necho hello"))
    assert (outcome.code, "on one line" in outcome.err) == (2, True)


def test_slurm_reports_missing_dependencies(run_cli, tmp_path, monkeypatch):
    suite = write_suite(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "has no sbatch" in run_cli("sweep", suite, "--slurm").err
    # A new process, because this one has already resolved the lazy import.
    script = "import sys; sys.modules['submitit'] = None; from harness.cli import main; main()"
    process = subprocess.run([sys.executable, "-c", script, "sweep", suite, "--slurm"], capture_output=True, text=True)
    assert (process.returncode, "pip install" in process.stderr) == (2, True)


@pytest.mark.parametrize("options", ["--sbatch mem=1G --sbatch mem=2G", "--partition a --sbatch partition=b"])
def test_sbatch_key_with_two_values_is_rejected(options, run_cli, tmp_path):
    outcome = run_cli("sweep", write_suite(tmp_path), "--slurm", options)
    assert (outcome.code, "takes one value" in outcome.err) == (2, True)
