"""A record's `sources`, and what `rerun`, `submit` and the leaderboard do with them."""

import base64
import hashlib
import importlib
import json
import os
import shlex
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

import harness
from harness.api import registry
from harness.kit import backbones
from harness.leaderboard import plots
from support import NearestMean, add_source

COMMIT = "0123456789abcdef" * 2 + "01234567"
URL = "https://github.com/lab/plugin"
REQUIREMENT = f"lab-plugin @ git+{URL}@{COMMIT}"
EDITABLE = {"url": "file:///home/alice/plugin", "dir_info": {"editable": True}}
PLUGIN = """
import harness
from support import NearestMean


class MyMethod(NearestMean):
    name = "my_method"

    class Config(harness.Config):
        size: int = 8


@harness.hookimpl
def harness_methods():
    return [MyMethod]


@harness.hookimpl
def harness_benchmarks():
    return [harness.Benchmark(name="lab", protocol="ssl", data="digits", settings={"shots": 2})]
"""


BACKBONE_PLUGIN = """
import torch

import harness
from harness.kit import backbones


class Flatten(backbones.PluginBackbone):
    def build_image_encoder(self):
        return torch.nn.Flatten()

    @classmethod
    def find_weights(cls):
        return __file__


@harness.hookimpl
def harness_backbones():
    return [harness.BackboneSpec(name="flatten", target="lab_plugin:Flatten", image_size=16)]
"""


def describe_git_url(url=URL, commit=COMMIT, **fields):
    return {"url": url, "vcs_info": {"vcs": "git", "commit_id": commit}, **fields}


@pytest.fixture
def install(install_plugin, tmp_path):
    """Writes the metadata that pip would for `direct_url`, which is `None` for a package from an index."""
    dist_info = tmp_path / "lab_plugin-2.0.dist-info"

    def install(direct_url, source=PLUGIN):
        shutil.rmtree(dist_info, ignore_errors=True)
        install_plugin("lab_plugin", source)
        digest = base64.urlsafe_b64encode(hashlib.sha256(source.encode()).digest()).rstrip(b"=").decode()
        (dist_info / "RECORD").write_text(f"lab_plugin.py,sha256={digest},{len(source)}\n")
        if direct_url:
            (dist_info / "direct_url.json").write_text(json.dumps(direct_url))
        # A file that is newer than the process gets a random source hash.
        os.utime(tmp_path / "lab_plugin.py", (0, 0))
        return dist_info

    return install


@pytest.fixture
def evaluate(tmp_path):
    def evaluate(method="my_method", **options):
        return harness.evaluate("ssl", method, **{"seed": 0, "results": tmp_path / "results"} | options)

    return evaluate


@pytest.fixture
def clone(tmp_path):
    for name in (".git", "leaderboard/results"):
        (tmp_path / "my clone" / name).mkdir(parents=True)
    return tmp_path / "my clone"


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """Of a method that has no package."""
    return harness.evaluate("ssl", NearestMean, results=tmp_path_factory.mktemp("records"))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("direct_url", "expected_requirement"),
    [
        (None, "lab-plugin==2.0"),
        (describe_git_url(subdirectory="./src/plugin/"), f"{REQUIREMENT}#subdirectory=src/plugin"),
        (describe_git_url("https://alice:secret@GitHub.com/lab/plugin/?token=secret#alice"), REQUIREMENT),
        (describe_git_url("ssh://alice@github.com/lab/plugin"), REQUIREMENT),
        (describe_git_url("ssh://alice@git.example.org/home/alice/plugin"), None),
        (describe_git_url("https://alice.internal/plugin"), None),
        (describe_git_url("https://alice/plugin"), None),
        (describe_git_url("https://192.0.2.1/alice"), None),
        (describe_git_url("https://git.example.org:8443/alice"), None),
        (describe_git_url("file:///home/alice/plugin"), None),
        ({"url": "https://example.org/secret/plugin.whl", "archive_info": {}}, None),
        (EDITABLE, None),
    ],
)
def test_record_names_only_a_public_source(install, evaluate, direct_url, expected_requirement):
    install(direct_url)
    [record] = evaluate()
    assert [(source.package, source.requirement) for source in record.sources] == [("lab-plugin", expected_requirement)]
    assert not any(word in record.model_dump_json() for word in ("alice", "secret"))


@pytest.mark.parametrize("fault", ["edited", "shadowed", "source tree"])
def test_code_that_differs_from_the_installation_has_no_source(install, evaluate, tmp_path, monkeypatch, fault):
    dist_info = install(None)
    if fault == "source tree":
        (dist_info / "RECORD").unlink()
    else:
        (directory := tmp_path / ("copy" if fault == "shadowed" else ".")).mkdir(exist_ok=True)
        (directory / "lab_plugin.py").write_text(PLUGIN.replace("= 8", "= 16"))
        monkeypatch.syspath_prepend(directory)
    [record] = evaluate()
    assert (record.origin, record.sources[0].requirement) == (None, None)


def test_registered_class_and_benchmark_are_attributed_to_their_package(install, evaluate):
    install(describe_git_url())
    [record] = evaluate(registry.find_entry("methods", "my_method").load(), benchmark="lab")
    assert [(source.provides, source.requirement) for source in record.sources] == [
        (("benchmark", "method"), REQUIREMENT)
    ]


def test_backbone_needs_a_source_whether_a_setting_or_the_code_names_it(install, evaluate, clone):
    class FixedBackbone(NearestMean):
        advantages = harness.Advantages(pretrained=True)

        def fit(self, task):
            backbones.load_backbone("flatten", "cpu")
            super().fit(task)

    install(EDITABLE, BACKBONE_PLUGIN)
    assert evaluate(FixedBackbone)[0].sources[0].provides == ("fixed_backbone",)
    with pytest.raises(harness.InputError, match="no public source for the package lab-plugin"):
        harness.submit(evaluate("linear_probe", settings={"backbone": "flatten"}), clone)
    install(describe_git_url(), BACKBONE_PLUGIN)
    [record] = evaluate("linear_probe", settings={"backbone": "flatten"})
    assert (record.origin, record.sources[0].provides) == ("github.com/lab/plugin", ("backbone",))
    with pytest.raises(harness.InputError, match="no public source for the backbone flatten"):
        harness.submit(record.model_copy(update={"origin": None, "sources": []}), clone)
    assert harness.submit(record, clone).files[0].is_file()


@pytest.mark.parametrize(
    "fields",
    [
        {"package": "--pre"},
        {"package": "plugin\n"},
        {"package": "fewshot-ssl-harness"},
        {"url": f"{URL}\n--pre"},
        {"url": f"{URL};id"},
        {"url": f"{URL})[x]("},
        {"url": f"{URL}/../other"},
        {"url": "https://alice:secret@github.com/lab/plugin"},
        {"url": "file:///home/alice/plugin"},
        {"commit": "main"},
        {"commit": None},
        {"subdirectory": "../other"},
        {"subdirectory": "a&egg=b"},
        {"version": "1.0"},
        {"url": None, "commit": None, "version": "1.0 --pre"},
    ],
)
def test_malformed_source_is_rejected_when_read(run_cli, records, fields):
    content = add_source(records[0]).model_dump(mode="json")
    content["sources"][0] |= fields
    Path("record.json").write_text(json.dumps(content))
    outcome = run_cli("rerun --requirements record.json")
    assert (outcome.code, outcome.out, "not a valid record: sources.0" in outcome.err) == (2, "", True)


def test_two_labs_with_identical_code_have_their_own_files_rows_and_links(
    run_cli, install, evaluate, clone, monkeypatch
):
    monkeypatch.setattr(plots, "render_plot", lambda tables: "")  # It takes a second.
    for direct_url in (describe_git_url(), None):
        install(direct_url)
        evaluate(seed=None)
    assert len({record.source_hash for record in harness.read_records("results")}) == 1
    assert len(harness.submit("results", clone).files) == 6
    assert run_cli("leaderboard --results", clone / "leaderboard").code == 0
    page = (clone / "leaderboard" / "ssl.md").read_text()
    assert f"[github.com/lab/plugin 0123456]({URL}/tree/{COMMIT})" in page
    assert "(https://pypi.org/project/lab-plugin/2.0/)" in page
    overall = (clone / "leaderboard" / "README.md").read_text().split("## Overall")[1]
    for text in (page, overall, run_cli("table results").out):
        assert "my_method from github.com/lab/plugin" in text
        assert "my_method from pypi.org/project/lab-plugin" in text


def test_editable_run_is_refused_and_the_advice_leads_to_a_submission(run_cli, install, evaluate, clone):
    install(EDITABLE)
    evaluate()
    outcome = run_cli("submit results --clone", clone)
    assert (outcome.code, read_files(clone)) == (2, {})
    assert "pip uninstall --yes lab-plugin && pip install git+https://" in outcome.err

    install(describe_git_url())
    [record] = evaluate()
    evaluate(validate=True)
    output = run_cli("submit results --json --clone", clone).json
    assert read_files(clone) == {record.file_name: Path("results", record.file_name).read_bytes()}
    assert shlex.split(output["commands"][1]) == [
        "git",
        "-C",
        str(clone),
        "add",
        f"leaderboard/results/{record.file_name}",
    ]
    # Another commit of the same code is the same experiment.
    install(describe_git_url(commit="f" * 40))
    assert evaluate() == [record]


def test_submit_selects_rows_and_checks_them_without_plugins(run_cli, install, evaluate, clone):
    install(describe_git_url())
    [record] = evaluate()
    evaluate(settings={"size": 4})
    evaluate(benchmark="lab")
    evaluate(shots=3)
    for options, reason in [
        ("", "ssl: lab comes from the plugin lab-plugin"),
        ("--benchmark digits", "it has shots=3 in place of 4"),
        ("--method other", "No record passes"),
        ("--code x", "No record passes"),
    ]:
        outcome = run_cli("submit results", options, "--clone", clone)
        assert (outcome.code, reason in outcome.err, read_files(clone)) == (2, True, {})
    options = f"--method my_* --shots 4 --set size=8 --code {record.source_hash[:6]}"
    assert run_cli("submit results", options, "--clone", clone).code == 0
    assert list(read_files(clone)) == [record.file_name]
    assert "--clone" in run_cli("submit results").err


def test_submit_never_overwrites_or_copies_part_of_a_row(records, clone):
    first, second, third = map(add_source, records)
    assert harness.submit(first, clone) == harness.submit(first, clone)
    expected_files = read_files(clone)
    with pytest.raises(harness.InputError, match="never replaced"):
        harness.submit([second, first.model_copy(update={"seconds": 99.0})], clone)
    with pytest.raises(harness.InputError, match="seed 1 is missing"):
        harness.submit(third, clone)
    with pytest.raises(harness.InputError, match="no public source for the method nearest_mean"):
        harness.submit(records, clone)
    assert read_files(clone) == expected_files


def test_rerun_names_the_command_for_a_missing_or_different_plugin(run_cli, install, evaluate):
    install(describe_git_url())
    evaluate()
    assert run_cli("rerun --requirements results").out == f"{REQUIREMENT}\n"
    assert "Warning" not in run_cli("rerun results").err

    dist_info = install(describe_git_url(commit="f" * 40))
    outcome = run_cli("rerun results --json")
    assert f"pip uninstall --yes lab-plugin && pip install '{REQUIREMENT}'\n" in outcome.err
    assert (outcome.code, list(outcome.json[0]["also_differs"])) == (0, ["sources.lab-plugin"])

    shutil.rmtree(dist_info)
    importlib.invalidate_caches()
    outcome = run_cli("rerun results")
    assert (outcome.code, f"\n  pip install '{REQUIREMENT}'\n" in outcome.err) == (2, True)


def test_requirements_refuse_records_of_different_labs(run_cli, records, tmp_path):
    for url in (URL, "https://github.com/other/plugin"):
        add_source(records[0], url).write(tmp_path / "records")
    outcome = run_cli("rerun --requirements records")
    assert (outcome.code, outcome.out, "separately" in outcome.err) == (2, "", True)


def test_rerun_continues_after_failures_and_exits_1_outside_the_tolerance(run_cli, install, evaluate, tmp_path):
    install(describe_git_url())
    first, second = evaluate(seed=[0, 1])
    second.model_copy(update={"metrics": {"accuracy": second.score + 1.5}}).write(tmp_path / "results")
    Path("damaged.json").write_text("{")
    first_path, second_path = (tmp_path / "results" / record.file_name for record in (first, second))
    outcome = run_cli("rerun --json damaged.json", second_path, first_path)
    assert outcome.code == 1
    assert [(item["reproduced"], bool(item["error"])) for item in outcome.json] == [
        (False, True),
        (False, False),
        (True, False),
    ]
    outcome = run_cli("rerun --json", second_path)
    assert (outcome.code, list(outcome.json)) == (1, ["difference", "also_differs", "record"])
    assert outcome.json["difference"] == {"accuracy": -1.5}
    assert run_cli("rerun --tolerance 1.5", second_path).code == 0
    for arguments in ("results --tolerance -1", "results --tolerance nan", "missing"):
        assert run_cli("rerun", arguments).code == 2


@pytest.mark.parametrize(
    "options", [{"validate": True}, {"shots": 2, "tuning_trials": 5}, {"data": "digits", "shots": 2}]
)
def test_python_rerun_repeats_the_same_experiment(evaluate, options):
    [record] = evaluate(NearestMean, **options)
    [rerun] = harness.rerun(record, method=NearestMean, tolerance=0)
    assert rerun.is_reproduced
    assert (rerun.repeated.key, rerun.repeated.tuning_trials) == (record.key, record.tuning_trials)


def test_add_reruns_accepts_only_the_requested_records_once(run_cli, records, tmp_path):
    original = add_source(records[0])
    original.write(tmp_path / "leaderboard" / "results")

    def add_reruns(*reruns):
        shutil.rmtree("reruns", ignore_errors=True)
        Path("reruns").mkdir()
        for rerun in reruns:
            rerun.write(Path("reruns"))
        return run_cli(f"leaderboard --add-reruns reruns leaderboard/results/{original.file_name}")

    assert "it has no rerun" in add_reruns().err
    assert "it repeats none" in add_reruns(add_source(records[0], commit="f" * 40)).err
    assert "confusion matrices give" in add_reruns(original.model_copy(update={"metrics": {"accuracy": 1.0}})).err
    assert not Path("leaderboard/reproduced").exists()
    backdated = original.model_copy(update={"finished": original.finished - timedelta(days=1), "source_hash": "0"})
    assert (add_reruns(original).code, add_reruns(backdated).code) == (0, 0)
    assert harness.read_records("leaderboard/reproduced") == [original]
