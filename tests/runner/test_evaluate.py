import getpass
import io
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from harness import cli
from harness.results import rendering
from harness.runner.configured_method import replace_paths_with_hashes, strip_directories
from support import NearestMean, write_image_directory

METHODS = """
import pathlib, sys, torch, harness
from support import NearestMean

class Valid(NearestMean):
    name = "valid"
    class Config(harness.Config):
        size: int = 1
        tags: list[str] = []
        file: pathlib.Path | None = None
    presets = {"quick": harness.Preset({"size": 2}, protocols={"ossl": {"size": 3}}, datasets={"folder": {"size": 4}})}
    def fit(self, task):
        print("fit output")
        super().fit(task)

class TooFewOutputs(NearestMean):
    name = "too_few_outputs"
    def predict(self, images):
        return torch.zeros(len(images), 3)

class NotANumber(NearestMean):
    name = "nan"
    def predict(self, images):
        return super().predict(images).index_fill(1, torch.tensor([3]), torch.nan)

class ReturnsNone(NearestMean):
    name = "returns_none"
    def predict(self, images):
        pass

class OutOfMemory(NearestMean):
    name = "out_of_memory"
    def fit(self, task):
        raise torch.OutOfMemoryError("CUDA out of memory")

class ExitsInFit(NearestMean):
    name = "exits"
    def fit(self, task):
        sys.exit()

class ExitsInPredict(NearestMean):
    name = "exits"
    def predict(self, images):
        sys.exit(0)

class Interrupted(NearestMean):
    name = "interrupted"
    def fit(self, task):
        raise KeyboardInterrupt

class Constant(NearestMean):
    name = "constant"
    def predict(self, images):
        return torch.zeros(len(images), 10)
"""
EVALUATE = "evaluate --protocol ssl --seed 0 --json --method methods.py:Valid"


@pytest.fixture(autouse=True)
def method_file(tmp_path, monkeypatch):
    (tmp_path / "methods.py").write_text(METHODS)
    monkeypatch.setattr(rendering, "read_bundled_records", list)


def test_several_methods_and_seeds_give_records_and_a_table(run_cli, tmp_path):
    outcome = run_cli("evaluate --protocol ssl --method methods.py:Valid --method methods.py:Constant")
    assert outcome.code == 0
    records = harness.read_records(tmp_path / "results")
    assert sorted((record.method, record.seed) for record in records) == [
        (method, seed) for method in ("constant", "valid") for seed in range(3)
    ]
    scores = torch.tensor([record.metrics["accuracy"] for record in records if record.method == "valid"])
    assert scores.min() > 70
    for table in (outcome.out, (tmp_path / "results" / "leaderboard.md").read_text()):
        assert table.index(f"{scores.mean():.2f} ± {scores.std():.2f}") < table.index("10.00 ± 0.00")
        assert "constant: One class was predicted for every test image." in table
        assert all(record.split.fingerprint in table for record in records)


def test_terminal_table_fits_120_columns_without_truncation(run_cli, monkeypatch):
    output = run_cli("evaluate --protocol ltssl --method methods.py:Valid --set file=a[red]").out
    records = harness.read_records(Path("results"))
    assert max(map(len, output.splitlines())) <= 120
    for metric in ("accuracy", "head", "middle", "tail"):
        assert rendering.format_mean_std([record.metrics[metric] for record in records]) in output

    baseline = {
        "method": "a_method_with_a_name",
        "device": "NVIDIA RTX PRO 6000 Blackwell Server Edition",
        "weights": {"ViT-B-16-quickgelu:openai": "0" * 64},
        "advantages": harness.Advantages(pretrained=True, novel_class_names=True),
    }
    monkeypatch.setattr(
        rendering, "read_bundled_records", lambda: [record.model_copy(update=baseline) for record in records]
    )
    output = rendering.render_tables(records)
    assert max(map(len, output.splitlines())) <= 120
    assert all(text in output for text in ("[red]", "(shipped)", "clip-b16", "pre-trained", "CPU"))


def test_table_is_printed_to_an_ascii_stream(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(buffer := io.BytesIO(), "ascii", write_through=True))
    with pytest.raises(SystemExit, match="0"):
        cli.main(["evaluate", "--protocol", "ssl", "--method", "methods.py:Constant"])
    assert rb"10.00 \xb1 0.00" in buffer.getvalue()


def test_seeds_may_be_numpy_integers(tmp_path):
    for seed, expected in [(np.int64(1), [1]), (np.arange(2), [0, 1])]:
        assert [record.seed for record in harness.evaluate("ssl", NearestMean, seed=seed, results=tmp_path)] == expected


def test_tilde_without_a_user_is_a_literal_character(run_cli, tmp_path):
    (tmp_path / "~methods.py").write_text(METHODS)
    (tmp_path / "~suite.toml").write_text('protocols = "ssl"\nbenchmarks = "digits"\nmethods = "~methods.py:Valid"')
    assert run_cli("evaluate --protocol ssl --seed 0 --method ~methods.py:Valid --results ~my-results").code == 0
    assert len(harness.read_records(tmp_path / "~my-results")) == 1
    preview = run_cli("sweep ~suite.toml --seed 0 --results ~my-results --device cpu --dry-run --json").json
    assert [planned_run["state"] for planned_run in preview["runs"]] == ["finished"]


def test_rerun_accepts_skip_unreadable(run_cli, tmp_path):
    (write_image_directory(tmp_path / "photos", "ab", 8) / "a" / "corrupt.png").write_text("not an image")
    options = "--data photos --skip-unreadable"
    run_cli(EVALUATE, options)
    [file] = (tmp_path / "results").glob("*.json")
    output = run_cli("rerun --json --method methods.py:Valid", options, file).json
    assert output["difference"] == {"accuracy": 0, "ece": 0}
    assert "split" not in output["also_differs"]


def test_json_output_equals_the_record_and_has_no_private_data(run_cli, tmp_path):
    (tmp_path / "words.txt").write_text("words")
    [record] = run_cli(EVALUATE, "--set", Path(f"file={tmp_path}/words.txt")).json
    [file] = (tmp_path / "results").glob("*.json")
    assert json.loads(file.read_text()) == record
    assert (record["schema_version"], record["benchmark"], record["preset"]) == (1, "digits", "quick")
    assert record["split"]["counts"] == {"labeled": 40, "unlabeled": 1257, "test": 500}
    assert record["settings"]["file"].startswith("words.txt#")
    for private in (str(tmp_path), f'"{getpass.getuser()}"', f'"{socket.gethostname()}"'):
        assert private not in file.read_text()


def test_strip_directories_removes_only_absolute_directories():
    message = r"see /home/a b/x.png, 'C:\Users\me\y.txt' and https://a.org/b/c, 1/2 of train/cat/z"
    assert strip_directories(message) == "see x.png, 'y.txt' and https://a.org/b/c, 1/2 of train/cat/z"


def test_finished_run_is_skipped_until_its_settings_or_code_change(run_cli, tmp_path):
    def is_executed(*arguments):
        return "fit output" in run_cli(EVALUATE, *arguments).err

    assert [is_executed(), is_executed(), is_executed("--set size=2"), is_executed("--set size=5")] == [
        True,
        False,
        False,
        True,
    ]
    (tmp_path / "words.txt").write_text("one")
    assert [is_executed("--set file=words.txt"), is_executed("--set file=words.txt")] == [True, False]
    (tmp_path / "words.txt").write_text("two")
    assert is_executed("--set file=words.txt")

    (tmp_path / "methods.py").write_text(METHODS + "import my_parts")
    for text in ("A = 1", "A = 2"):
        (tmp_path / "my_parts.py").write_text(text)
        assert [is_executed(), is_executed()] == [True, False]


def test_again_numbers_the_attempt_and_the_table_shows_the_first(run_cli, tmp_path):
    run_cli(EVALUATE)
    assert run_cli(EVALUATE, "--again").json[0]["attempt"] == 2
    [second] = (tmp_path / "results").glob("*.2.json")
    second.write_text(json.dumps(json.loads(second.read_text()) | {"metrics": {"accuracy": 99.99}}))
    assert run_cli(EVALUATE).json[0]["attempt"] == 1
    assert "99.99" not in (tmp_path / "results" / "leaderboard.md").read_text()


def test_corrupt_record_is_reported_and_preserved_and_its_run_repeated(run_cli, tmp_path):
    [first] = run_cli(EVALUATE).json
    [file] = (tmp_path / "results").glob("*.json")
    file.write_text("{")
    outcome = run_cli(EVALUATE)
    assert outcome.json[0]["metrics"] == first["metrics"]
    assert file.name in outcome.err
    assert file.read_text() == "{"


def test_presets_resolve_by_protocol_and_dataset_and_overrides_take_precedence(run_cli, tmp_path):
    def resolve_settings(options):
        [record] = run_cli("evaluate --seed 0 --json --device cpu --method methods.py:Valid", options).json
        return record["settings"]["size"], record["changed"]

    write_image_directory(tmp_path / "photos", "abcd", 8)
    assert resolve_settings("--protocol ssl --preset paper") == (1, {})
    assert resolve_settings("--protocol ssl") == (2, {})
    assert resolve_settings("--protocol ossl") == (3, {})
    assert resolve_settings("--protocol ossl --data photos") == (4, {})
    assert resolve_settings('--protocol ossl --set valid.size=7 --set size=6 --set tags=["a"]') == (
        7,
        {"size": 7, "tags": ["a"]},
    )
    assert 'quick, size=7, tags=\\["a"\\]' in (tmp_path / "results" / "leaderboard.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--protocol sssl --method fixmatch", "Did you mean: ssl"),
        ("--protocol ssl --method fixmach", "Did you mean: fixmatch"),
        ("--protocol ssl --method fixmatch --benchmark cifar10-41", "Did you mean: cifar10-40"),
        ("--protocol ssl --method fixmatch --benchmark cifar10-half", "belongs to --protocol owssl"),
        ("--protocol ssl --method fixmatch --benchmark digits@jpg", "@jpeg75"),
        ("--protocol ssl --method fixmatch --preset quik", "Did you mean: quick"),
        ("--protocol ssl --method fixmatch --set treshold=0.9", "Did you mean: threshold"),
        ("--protocol ssl --method fixmatch --set threshold=2", "threshold='2'"),
        ("--protocol ssl --method fixmatch --set learning_rate=nan", "learning_rate='nan'"),
        ("--protocol ssl --method fixmatch --set steps", "key=value"),
        ("--protocol ssl --method fixmatch --preset quick --preset=paper", "takes one value, but got quick and paper"),
        ("--protocol ssl --protocol ossl --method fixmatch", "--protocol takes one value"),
        ("--protocol ssl --method fixmatch --set steps=1 --set steps=2", "--set steps takes one value"),
        ("--protocol ssl --method fixmatch --data . --shots 3 --split shots=5", "contradicts --split shots=5"),
        ("--protocol ssl --method fixmatch --seed -1", "seed must lie"),
        ("--protocol ssl --method fixmatch --mirror", "go with --data"),
        ("--protocol ssl --method fixmatch --data nowhere", "nowhere is not a directory"),
        ("--protocol ssl --method fixmatch --data . --benchmark digits", "not both"),
        ("--protocol ssl --method fixmatch --device cuda:99", "--device cpu"),
        ("--protocol ssl --method fixmatch --device tpu", "Unknown device"),
        ("--protocol ssl --method fixmatch --results methods.py", "is not a directory"),
        ("--protocol ssl --method methods.py:Vallid", "Did you mean: Valid"),
        ("--protocol ssl --method other.py:Valid", "no file other.py"),
    ],
)
def test_invalid_options_exit_2_without_a_traceback(run_cli, tmp_path, options, message):
    outcome = run_cli("evaluate", options)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err.splitlines()[-1]
    assert "Traceback" not in outcome.err
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        ("TooFewOutputs", "too_few_outputs.predict returned scores of shape [500, 3]; expected [500, 10]"),
        ("NotANumber", "nan.predict returned NaN"),
        ("ReturnsNone", "returns_none.predict returned NoneType; expected a tensor [500, 10]"),
        ("ExitsInFit", "seed 0 failed: exits.fit called sys.exit()"),
        ("ExitsInPredict", "seed 0 failed: exits.predict called sys.exit(0)"),
        ("OutOfMemory", "out_of_memory seed 0 failed: out of memory"),
    ],
)
def test_failed_run_writes_no_record_and_other_runs_continue(run_cli, tmp_path, cls, message):
    outcome = run_cli(f"evaluate --protocol ssl --seed 0 --json --method methods.py:{cls} --method methods.py:Valid")
    assert outcome.code == 1
    assert message in outcome.err
    assert "Traceback" not in outcome.err
    assert [record["method"] for record in outcome.json] == ["valid"]
    assert [record.method for record in harness.read_records(tmp_path / "results")] == ["valid"]


def test_sys_exit_on_import_is_an_input_error(run_cli, tmp_path):
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    outcome = run_cli("evaluate --protocol ssl --method script.py")
    assert (outcome.code, "cannot be imported: SystemExit" in outcome.err) == (2, True)


def test_sys_exit_in_a_signal_handler_ends_the_command(tmp_path):
    class Signaled(NearestMean):
        def fit(self, task):
            signal.raise_signal(signal.SIGTERM)

    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with pytest.raises(SystemExit, match="143"):
            harness.evaluate("ssl", Signaled, seed=0, results=tmp_path)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def test_option_may_be_repeated_with_the_same_value(run_cli):
    assert run_cli(EVALUATE, "--protocol ssl --json --set size=3 --set size=3").code == 0


def test_ctrl_c_keeps_finished_runs(run_cli, tmp_path):
    outcome = run_cli(EVALUATE, "--method methods.py:Interrupted")
    assert outcome.code == 130
    assert outcome.err.splitlines()[-1].startswith("Interrupted.")
    assert "valid" in (tmp_path / "results" / "leaderboard.md").read_text()


def test_user_written_table_is_not_overwritten(run_cli, tmp_path):
    (tmp_path / "leaderboard.md").write_text("user text")
    assert run_cli(EVALUATE, "--results .").code == 2
    assert (tmp_path / "leaderboard.md").read_text() == "user text"


def test_user_text_is_escaped_in_markdown(tmp_path):
    class WithMarkupInName(NearestMean):
        name = "a|b <b>*c*</b> _d_ e_f\n# g"

    harness.evaluate(
        "ssl", WithMarkupInName, data=write_image_directory(tmp_path / "[x](y)", "ab", 8), seed=0, results=tmp_path
    )
    page = (tmp_path / "leaderboard.md").read_text()
    assert r"| a\|b &lt;b&gt;\*c\*&lt;/b&gt; \_d\_ e_f \# g |" in page
    assert r"\[x\](y)" in page


def test_uninformative_class_names_warn_unless_replaced(run_cli, tmp_path):
    write_image_directory(tmp_path / "photos", ["n01440764", "n01443537"], 8)
    (tmp_path / "names.txt").write_text("\ufeffn01440764 = tench\r\n\r\nn01443537=goldfish\r\n", "utf-8")
    command = "evaluate --protocol ssl --seed 0 --json --data photos --method zsclip --set backbone=tiny-clip:random"
    unnamed, named = run_cli(command), run_cli(command, "--names names.txt")
    assert "--names" in unnamed.err
    assert "--names" not in named.err
    assert unnamed.json[0]["split"] == named.json[0]["split"]
    assert len(harness.read_records(tmp_path / "results")) == 2
    assert "RANDOM WEIGHTS" in (tmp_path / "results" / "leaderboard.md").read_text()


def test_concurrent_commands_share_a_results_directory_and_a_cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    command = [sys.executable, "-m", "harness", *EVALUATE.split(), "--seed", "1"]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: subprocess.run(command, cwd=tmp_path, capture_output=True, check=True), "ab")
    assert json.loads(first.stdout) == json.loads(second.stdout)
    assert (first.stderr + second.stderr).count(b"fit output") == len(harness.read_records(tmp_path / "results")) == 2


SCALED = """
import scale_factor
from support import NearestMean

class Scaled(NearestMean):
    def predict(self, images):
        return scale_factor.FACTOR * super().predict(images)
"""


def test_method_files_import_helper_modules_from_their_directory(run_cli, tmp_path):
    for directory, factor in {"a": "+1", "b": "-1"}.items():
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "method.py").write_text(SCALED)
        (tmp_path / directory / "scale_factor.py").write_text(f"FACTOR = {factor}")
    command = "evaluate --protocol ssl --seed 0 --json --method"
    assert [run_cli(command, f"{name}/method.py").json[0]["metrics"]["accuracy"] > 50 for name in "aba"] == [
        True,
        False,
        True,
    ]
    assert "both imported as scale_factor" in run_cli(command, "a/method.py --method b/method.py").err


def test_method_file_may_be_in_a_package_or_beside_a_module_named_like_its_directory(run_cli, tmp_path):
    for directory in ("one", "methods"):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "method.py").write_text(METHODS)
    command = "evaluate --protocol ssl --seed 0 --json --method one/method.py:Valid --method methods/method.py:Constant"
    assert [record["method"] for record in run_cli(command).json] == ["valid", "constant"]

    (tmp_path / "methods.py").unlink()
    for directory in ("one", "methods"):
        (tmp_path / directory / "__init__.py").touch()
    assert [record["method"] for record in run_cli(command).json] == ["valid", "constant"]


def test_code_edited_after_import_does_not_get_the_new_source_hash(run_cli, tmp_path, monkeypatch):
    (tmp_path / "imported.py").write_text(METHODS)
    monkeypatch.syspath_prepend(tmp_path)
    imported = __import__("imported")
    (tmp_path / "imported.py").write_text(METHODS.replace("fit output", "edited fit output"))
    harness.evaluate("ssl", imported.Valid, seed=0)
    assert "edited fit output" in run_cli("evaluate --protocol ssl --seed 0 --method imported.py:Valid").err


def test_directory_settings_are_hashed_by_content(run_cli, tmp_path):
    for name in ("one", "two"):
        (tmp_path / name / "best").mkdir(parents=True)
        (tmp_path / name / "best" / "weights").write_text(name)
        assert "fit output" in run_cli(EVALUATE, "--set", Path(f"file={tmp_path / name / 'best'}")).err


class WithPaths(NearestMean):
    class Config(harness.Config):
        start: Path | None = None
        text: str = ""
        backbone: str = ""


@pytest.mark.parametrize(
    ("key", "value"),
    [("start", "best"), ("start", "./best"), ("text", "./best"), ("backbone", "best"), ("backbone", "RN50:best")],
)
def test_file_setting_without_a_directory_is_hashed_by_content(tmp_path, monkeypatch, key, value):
    monkeypatch.chdir(tmp_path)
    stored = []
    for content in ("abc", "abd"):
        (tmp_path / "best").write_text(content)
        stored += [record.settings[key] for record in harness.evaluate("ssl", WithPaths, seed=0, settings={key: value})]
    assert stored[0].endswith("best#ba7816bf8f01cfea")
    assert stored[1] != stored[0]
    assert replace_paths_with_hashes("best") == "best"


@pytest.mark.parametrize(
    "command",
    [
        "split --protocol ssl --data ~photos",
        "predict ~model ~photos",
        "evaluate --protocol ssl --method zsclip --set backbone=ViT-B-16:~weights.bin",
        "evaluate --protocol ssl --method linear_probe --set backbone=timm/resnet18:~weights.bin",
    ],
)
def test_missing_path_with_a_tilde_is_reported(run_cli, command):
    outcome = run_cli(command)
    assert (outcome.code, "~" in outcome.err) == (2, True)


def test_weights_file_after_a_model_name_is_recorded_by_its_hash(tmp_path):
    (tmp_path / "weights.bin").write_text("abc")
    assert replace_paths_with_hashes(f"ViT-B-16:{tmp_path}/weights.bin") == "ViT-B-16:weights.bin#ba7816bf8f01cfea"
    assert replace_paths_with_hashes("ViT-B-16:openai") == "ViT-B-16:openai"


def test_results_directory_is_never_read_as_a_class(tmp_path, monkeypatch):
    monkeypatch.chdir(write_image_directory(tmp_path / "pets", ["cat", "dog"], 8))
    first, second = (harness.evaluate("ssl", NearestMean, data=".", seed=0) for _ in range(2))
    assert first == second == harness.read_records(".results")
    with pytest.raises(harness.InputError, match="would be read as a class"):
        harness.evaluate("ssl", NearestMean, data=".", results="out")
