import gc
import importlib
import json
import os
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache

import tiny_clip
from harness import cli
from harness.api import registry

tiny_clip.register_models()
FULL_DATA = os.environ.get("HARNESS_DATA")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")


def pytest_sessionfinish():
    gc.unfreeze()  # Otherwise extension modules report the objects of `freeze_heap` as leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes minutes; pass --slow")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def temporary_directories(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARNESS_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HARNESS_DATA", str(tmp_path_factory.mktemp("data")))
        patch.delenv("HARNESS_COMPILE", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def use_tiny_rejection_backbone():
    """Otherwise, saving a model without a backbone would download one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness.runner.rejection.DEFAULT_BACKBONE", "tiny-clip:random")
        yield


@pytest.fixture(scope="module", autouse=True)
def freeze_heap():
    """Hide the imported libraries' millions of objects from garbage collections, and from each run's heap scan."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def samples_directory(tmp_path_factory):
    """A directory that holds cifar10-sample, cifar100-sample and flowers-sample."""
    archives = os.environ.get("HARNESS_TEST_SAMPLES")
    if not archives:
        pytest.skip("needs real images: set HARNESS_TEST_SAMPLES")
    directory = tmp_path_factory.mktemp("samples")
    for archive in Path(archives).glob("*-sample.tar.gz"):
        with tarfile.open(archive) as tar:
            tar.extractall(directory, filter="data")
    return directory


@pytest.fixture
def use_full_datasets(monkeypatch):
    """`use_full_datasets("cifar10")` restores the user's HARNESS_DATA, or skips the test if it lacks that directory."""

    def use_datasets(*directories):
        if not FULL_DATA or not all((Path(FULL_DATA) / directory).exists() for directory in directories):
            pytest.skip(f"needs {' and '.join(directories)} in HARNESS_DATA")
        monkeypatch.setenv("HARNESS_DATA", FULL_DATA)

    return use_datasets


@pytest.fixture(scope="session")
def clip_weights_path():
    """The file of OpenAI's ViT-B/16, if it has been downloaded."""
    path = try_to_load_from_cache("timm/vit_base_patch16_clip_224.openai", "open_clip_model.safetensors")
    if not isinstance(path, str):
        pytest.skip("needs OpenAI's ViT-B/16, which any run of zsclip downloads")
    return Path(path)


@pytest.fixture(scope="session")
def clip_b32_backbone():
    """The `backbone` setting for OpenAI's ViT-B/32, if it has been downloaded."""
    repository, filename = "timm/vit_base_patch32_clip_224.openai", "open_clip_model.safetensors"
    if not isinstance(try_to_load_from_cache(repository, filename), str):
        reason = f"needs OpenAI's ViT-B/32: run `hf download {repository} {filename}`"
        if os.environ.get("HARNESS_TEST_REQUIRE_WEIGHTS") == "1":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    return "ViT-B-32:openai"


@dataclass
class CommandResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Runs `harness` in this process, in an empty directory. A `str` argument is split at whitespace; a path is not."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        argv = [
            token
            for argument in arguments
            for token in (argument.split() if isinstance(argument, str) else [str(argument)])
        ]
        with pytest.raises(SystemExit) as exit_info:
            cli.main(argv)
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Installs a one-module plugin package, with the metadata that pip would write."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(package, source):
        (tmp_path / f"{package}.py").write_text(source)
        (dist_info := tmp_path / f"{package}-2.0.dist-info").mkdir()
        (dist_info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 2.0\n")
        (dist_info / "entry_points.txt").write_text(f"[harness]\nplugin = {package}\n")
        monkeypatch.delitem(sys.modules, package, raising=False)
        importlib.invalidate_caches()  # The directory's mtime may be unchanged since it was last listed.
        registry._discover_entries.cache_clear()

    yield install
    registry._discover_entries.cache_clear()


@pytest.fixture
def set_thread_count():
    """Sets torch's number of threads until the test ends."""
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)
