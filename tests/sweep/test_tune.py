"""`harness tune`, with a method whose accuracy is a known function of its settings."""

import json
import math
import shlex
from pathlib import Path

import pytest

import harness
from harness_protocols.ssl import Standard
from support import NearestMean, write_image_directory

METHOD = """
from pathlib import Path

import torch
from pydantic import Field

import harness


class Config(harness.Config):
    offset: float = Field(0, ge=-100, le=100)
    count: int | None = 1
    sizes: tuple[int, ...] = ()
    text: str = ""


class Peak(harness.Method):
    name = "peak"
    Config = Config

    def fit(self, task):
        with Path("calls").open("a") as file:
            print(self.config.offset, file=file)
        if Path("interrupt").exists() and len(Path("calls").read_text().split()) == 10:
            raise KeyboardInterrupt
        if self.config.offset == 13:
            for step in harness.steps(2):
                step.log(loss=float("nan"))
        pixels = task.labeled.pixels(8).flatten(1).float()
        self.means = torch.stack([pixels[task.labels == label].mean(0) for label in range(task.num_known)])

    def predict(self, images):
        scores = -(images.pixels(8).flatten(1).float()[:, None] - self.means).norm(dim=2)
        scores[:, 0] += 100 * abs(self.config.offset)
        return scores
"""
TUNE = "tune --protocol ssl --method peak.py --device cpu"


@pytest.fixture(autouse=True)
def method_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("peak.py").write_text(METHOD)


def count_calls():
    return len(Path("calls").read_text().split()) if Path("calls").exists() else 0


def run_printed_command(run_cli, command):
    # A `Path` argument would be normalized, and a `str` split, so each word is wrapped.
    words = [type("Word", (), {"__str__": lambda self, word=word: word})() for word in shlex.split(command)[1:]]
    return run_cli(*words, "--seed 0 --json")


def test_grid_reports_a_diverged_trial_and_prints_a_working_command(run_cli):
    text = "it's $(a) b"
    outcome = run_cli(TUNE, "--vary offset=13,5,0 --shots 2 --seed 0 --seed 1 --set", Path(f"text={text}"))
    assert outcome.code == 0
    assert "Trial 1 failed: seed 0: training diverged" in outcome.out
    assert "Best: offset=0.0 " in outcome.out
    assert "offset is at the lower edge" in outcome.out
    records = harness.read_records("results")
    assert [record.definition.validation for record in records] == [True] * 4
    best_scores = [record.score for record in records if record.settings["offset"] == 0]
    assert f"(accuracy {sum(best_scores) / 2:.2f})" in outcome.out

    [record] = run_printed_command(run_cli, outcome.out.splitlines()[-1]).json
    assert (record["tuning_trials"], record["changed"]) == (3, {"text": text})
    assert (record["definition"]["settings"]["shots"], "validation" in record["definition"]) == (2, False)


def test_command_carries_the_data_options(run_cli, tmp_path):
    write_image_directory(tmp_path / "my pets", "ab", 12)
    arguments = ["--data", Path("my pets"), "--template", Path("a {}"), "--mirror --shots 1 --results out --json"]
    result = run_cli(TUNE, "--vary sizes=[[1,2],[3]]", *arguments).json
    assert [trial["settings"] for trial in result["trials"]] == [{"sizes": [1, 2]}, {"sizes": [3]}]
    validation_record = json.loads(Path("out", result["best"]["records"][0]).read_text())
    [record] = run_printed_command(run_cli, result["command"]).json
    assert record["definition"] | {"validation": True} == validation_record["definition"]
    assert (record["settings"], record["tuning_trials"]) == (validation_record["settings"], 2)


def test_tpe_resumes_and_extends_without_repeating_a_run(run_cli):
    command = f"{TUNE} --vary offset=0.01..10:log --vary count=1..3 --json --trials"
    Path("interrupt").touch()
    assert run_cli(command, "10").code == 130
    shorter = run_cli(command, "10").json
    assert count_calls() == 11
    longer = run_cli(command, "13").json
    assert count_calls() == 14
    assert (longer["sampler"], longer["trials"][:10]) == ("tpe", shorter["trials"])
    assert {trial["settings"]["count"] for trial in longer["trials"]} == {1, 2, 3}
    assert longer["best"]["score"] == max(trial["score"] for trial in longer["trials"])
    offsets = [trial["settings"]["offset"] for trial in longer["trials"]]
    assert sorted(offsets[8:])[2] < sorted(offsets[:8])[4]  # The median moves towards the optimum at 0.


def test_first_trials_cover_each_quarter_of_a_range():
    tuning = harness.tune("ssl", "peak.py", vary={"offset": "1e-3..10:log"}, trials=4, device="cpu")
    assert sorted(math.floor(math.log10(trial.settings["offset"])) for trial in tuning.trials) == [-3, -2, -1, 0]


@pytest.mark.parametrize(("sampler", "size"), [("random", 3), ("tpe", 11)])
def test_search_ends_only_when_the_space_is_exhausted(sampler, size):
    tuning = harness.tune("ssl", "peak.py", vary={"count": f"1..{size}"}, sampler=sampler, trials=15, device="cpu")
    assert sorted(trial.settings["count"] for trial in tuning.trials) == list(range(1, size + 1))
    assert tuning.command.endswith(f"--tuning-trials {size}")


def test_lower_is_better_metric_is_minimized_for_classes_from_python():
    class ErrorProtocol(Standard):
        name, headline, lower_is_better, shown = "error", "error", ("error",), ("error",)

        @classmethod
        def metrics(cls, confusions, split):
            return {"error": 100 * (1 - confusions["test"].trace() / confusions["test"].sum())}

    class Flipped(NearestMean):
        class Config(harness.Config):
            sign: int = 1

        def predict(self, images):
            return self.config.sign * super().predict(images)

    options = {"data": "digits", "vary": {"sign": [-1, 1]}}
    tuning = harness.tune(ErrorProtocol, Flipped, device="cpu", **options)
    assert (tuning.settings, tuning.command) == ({"sign": 1}, None)
    assert tuning.best.score < tuning.trials[0].score
    with pytest.raises(harness.InputError, match="cannot import this method"):
        harness.tune(ErrorProtocol, Flipped, device=["cpu", "cpu"], **options)


def test_search_fails_if_every_trial_does(run_cli):
    outcome = run_cli(TUNE, "--vary count=1,2 --set offset=13")
    assert (outcome.code, outcome.out, "Every trial failed" in outcome.err) == (1, "", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--vary ofset=1,2", "Did you mean: offset"),
        ("--vary offset=1,a", "offset='a'"),
        ("--vary offset=0..101", "offset=101"),
        ("--vary offset=1", "two or more values"),
        ("--vary offset=2..1", "first below the second"),
        ("--vary offset=0..1:log", "above 0"),
        ("--vary offset=1..2:exp", "only scale"),
        ("--vary count=0.5..2", "is an integer"),
        ("--vary sizes=1..2", "int or float"),
        ("--vary offset=1..2 --sampler grid", "needs lists"),
        ("--vary offset=1..2 --sampler bayes", "Unknown sampler"),
        ("--vary offset=1..2 --trials 0", "at least 1"),
        ("--vary offset=1,2 --set peak.offset=3", "both --set and --vary"),
        ("--vary offset=1,2 --shots 5000", "5000"),
        ("--vary offset=1,2 --partition gpu", "go with --slurm"),
    ],
)
def test_invalid_search_is_refused_before_any_run(run_cli, arguments, message):
    outcome = run_cli(TUNE, arguments)
    assert (outcome.code, count_calls()) == (2, 0)
    assert message in outcome.err


@pytest.mark.slow
def test_worker_processes_run_trials_on_user_data(run_cli, tmp_path):
    write_image_directory(tmp_path / "pets", "ab", 12)
    command = f"{TUNE} --data pets --shots 1 --mirror --vary offset=50,0 --json"
    parallel = run_cli(command, "--device cpu")
    assert (parallel.err.count("Started"), parallel.json["settings"]) == (2, {"offset": 0})
    assert run_cli(command).json == parallel.json
    assert count_calls() == 2


@pytest.mark.parametrize(("text", "expected"), [("null", """'text="null"'"""), ("{} photo", "'text={} photo'")])
def test_command_quotes_a_text_that_would_be_read_as_json(text, expected):
    tuning = harness.tune("ssl", "peak.py", vary={"offset": [0, 1]}, settings={"text": text}, device="cpu")
    assert f"--set {expected}" in tuning.command
