import subprocess
import sys
from importlib.metadata import version

import pytest

from support import write_image_directory

FULL_PLUGIN = """
import numpy as np, harness
from support import NearestMean
from harness_protocols.ssl import Standard

class Shades(harness.Dataset):
    name = "shades"
    def read(self):
        shades = [*range(40), *range(200, 240)]
        images = [harness.Sample(np.full((8, 8), shade, np.uint8), shade // 200) for shade in shades]
        return harness.Listing(["dark", "light"], images)

class Errors(Standard):
    name = "errors"
    headline = "wrong"
    default_benchmark = "shades-2"
    @classmethod
    def metrics(cls, confusions, split):
        return {"wrong": 100 - super().metrics(confusions, split)["accuracy"]}

@harness.hookimpl
def harness_methods(): return [NearestMean]
@harness.hookimpl
def harness_protocols(): return [Errors]
@harness.hookimpl
def harness_datasets(): return [Shades]
@harness.hookimpl
def harness_benchmarks():
    shared = {"protocol": "errors", "data": "shades", "settings": {"shots": 2}}
    pinned = harness.Benchmark(name="pinned", fingerprints=["0"], **shared)
    return [harness.Benchmark(name="shades-2", **shared), pinned]
"""
PLUGIN_WITHOUT_SETTINGS = """
import harness
from harness_protocols.ssl import Standard

class Everything(Standard):
    name = "everything"
    Config = harness.Config
    def split(self, catalog, seed):
        return harness.Split(labeled=catalog.train, unlabeled=catalog.extra, test=catalog.test, known=range(2))

@harness.hookimpl
def harness_protocols(): return [Everything]
"""
METHOD_PLUGIN = "import harness\n@harness.hookimpl\ndef harness_methods(): return [{}]"


def test_plugin_registers_methods_protocols_datasets_and_benchmarks(run_cli, install_plugin):
    install_plugin("third_party", FULL_PLUGIN)
    for kind, name in [("methods", "nearest_mean"), ("protocols", "errors"), ("benchmarks", "shades-2")]:
        assert {entry["name"]: entry["package"] for entry in run_cli("list --json", kind).json}[name] == "third_party"
    [record] = run_cli("evaluate --protocol errors --method nearest_mean --seed 0 --json").json
    assert (record["metrics"]["wrong"], record["versions"]["third_party"], record["pinned"]) == (0, "2.0", False)
    refused = run_cli("split --protocol errors --benchmark pinned")
    assert refused.code == 2
    assert "is not the published one" in refused.err


def test_protocol_without_shots_accepts_user_data(run_cli, install_plugin, tmp_path):
    install_plugin("third_party", PLUGIN_WITHOUT_SETTINGS)
    pets = write_image_directory(tmp_path / "pets", ["cat", "dog"], 8)
    assert run_cli("split --protocol everything --json --data", pets).json["per_class"]["labeled"] == [6, 6]
    assert run_cli("split --protocol everything --shots 2 --data", pets).code == 2


@pytest.mark.parametrize(
    "source",
    [
        "import not_installed",
        "raise SystemExit",
        METHOD_PLUGIN.format("1 / 0"),
        METHOD_PLUGIN.format("'text'"),
        METHOD_PLUGIN.format("").replace("harness_methods", "harness_metods"),
        "def harness_methods(): return []",
    ],
)
def test_broken_plugin_is_reported_and_others_load(run_cli, install_plugin, source):
    install_plugin("faulty", source)
    outcome = run_cli("list methods --json")
    assert "of the package faulty is broken" in outcome.err
    assert "fixmatch" in [entry["name"] for entry in outcome.json]


def test_lazy_method_that_cannot_be_imported_is_named(run_cli, install_plugin):
    install_plugin("faulty", METHOD_PLUGIN.format("harness.Lazy('late', 'not_installed:Late')"))
    outcome = run_cli("evaluate --protocol ssl --method late")
    assert outcome.code == 2
    assert "late of the package faulty cannot be imported" in outcome.err


def test_duplicate_method_name_error_names_both_packages(run_cli, install_plugin):
    install_plugin("duplicate", METHOD_PLUGIN.format("harness.Lazy('fixmatch', 'support:NearestMean')"))
    assert run_cli("evaluate --protocol ssl --seed 0 --method supervised --set steps=2").code == 0
    outcome = run_cli("evaluate --protocol ssl --method fixmatch")
    assert outcome.code == 2
    assert all(package in outcome.err for package in ("duplicate", "fewshot-ssl-harness"))


def test_version_option_prints_the_installed_version(run_cli):
    outcome = run_cli("--version")
    assert (outcome.code, outcome.out, outcome.err) == (0, f"harness {version('fewshot-ssl-harness')}\n", "")


@pytest.mark.parametrize("command", ["--help", "list methods", "list protocols", "list benchmarks", "list datasets"])
def test_listing_does_not_import_numerical_libraries(command):
    assert not list_imported_packages("-m", "harness", *command.split()) & {"torch", "numpy", "pandas", "sklearn"}


@pytest.mark.parametrize("command", ["split --protocol ssl", "data verify digits"])
def test_data_commands_do_not_import_torch(command):
    assert "torch" not in list_imported_packages("-m", "harness", *command.split())


def test_subclassing_method_does_not_import_torch():
    assert "torch" not in list_imported_packages("-c", "import harness\nclass Mine(harness.Method): pass")


def list_imported_packages(*arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in process.stderr.splitlines()}
    assert "pydantic" in packages or "typer" in packages
    return packages
