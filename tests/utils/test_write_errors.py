"""A write error names the directory and the option that relocates it. A complete cache may be read-only."""

import errno
import io
import os

import pytest
import torch

import harness
from data_copies import isolate_data_directory, load_test_dataset, select_images  # noqa: F401
from harness.kit.feature_cache import cached_features
from harness.utils.errors import HarnessError, report_download_failure
from harness.utils.files import write_atomically
from support import NearestMean, write_image_directory

pytestmark = pytest.mark.usefixtures("data_directory")
EVALUATE = "evaluate --protocol ssl --method method.py:Mean --shots 2 --seed 0 --data pets"


@pytest.fixture(autouse=True)
def pets(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "method.py").write_text("import support\nclass Mean(support.NearestMean):\n    name = 'mean'\n")
    return write_image_directory(tmp_path / "pets", ["cat", "dog"], 4, sizes=[(12, 9)])


def deny_writes(monkeypatch, directory, error_code=errno.EROFS):
    """Permission bits do not apply to root, so the calls that create or modify files below `directory` fail instead."""

    def patch(module, name, is_write):
        original = getattr(module, name)

        def call_unless_write(path, *arguments, **options):
            if str(path).startswith(str(directory)) and is_write(path, *arguments, **options):
                raise OSError(error_code, os.strerror(error_code), str(path))
            return original(path, *arguments, **options)

        monkeypatch.setattr(module, name, call_unless_write)

    patch(io, "open", lambda _, mode="r", *arguments, **options: bool(set(mode) & set("wax+")))
    patch(os, "open", lambda _, flags, *arguments, **options: flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT))
    patch(os, "mkdir", lambda path, *arguments, **options: not os.path.exists(path))
    patch(os, "utime", lambda *arguments, **options: True)


@pytest.mark.parametrize("command", [EVALUATE, "split --protocol ssl --shots 2 --data pets", "data verify digits"])
def test_cache_below_a_regular_file_names_its_variable(run_cli, tmp_path, monkeypatch, command):
    monkeypatch.setenv("HARNESS_CACHE", str(cache := tmp_path / "file/cache"))
    outcome = run_cli(command)
    assert outcome.code == 1
    assert (
        outcome.err == f"Error: Cannot write to {cache}: Not a directory. Choose another location with HARNESS_CACHE.\n"
    )


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("split --protocol ssl --shots 2 --data pets --export file/out/split.csv", "--export"),
        ("predict model.safetensors pets --output file/out/predictions.csv", "--output"),
        ("data pack digits --out file/out", "--out"),
        ("data download cifar10", "HARNESS_DATA"),
    ],
)
def test_output_below_a_regular_file_names_its_option(run_cli, tmp_path, monkeypatch, command, option):
    monkeypatch.setenv("HARNESS_DATA", str(tmp_path / "file/out"))
    last_line = run_cli(command).err.splitlines()[-1]
    assert last_line.startswith(f"Error: Cannot write to {tmp_path / 'file/out'}")
    assert last_line.endswith(f"with {option}.")


@pytest.mark.parametrize("error_code", [errno.ENOSPC, errno.EACCES, errno.EROFS])
@pytest.mark.parametrize(("name", "option"), [("results", "--results"), ("cache", "HARNESS_CACHE")])
def test_unwritable_directory_is_named_with_its_option(run_cli, tmp_path, monkeypatch, name, option, error_code):
    assert run_cli(EVALUATE, "--results", tmp_path / "results").code == 0
    next(tmp_path.glob("cache/images/*/*-8.u8")).unlink()
    deny_writes(monkeypatch, tmp_path / name, error_code)
    outcome = run_cli(EVALUATE, "--again --results", tmp_path / "results")
    assert outcome.code == 1
    assert f"Cannot write to {tmp_path / name}" in outcome.err
    assert f"{os.strerror(error_code)}. Choose another location with {option}." in outcome.err
    assert "Errno" not in outcome.err
    assert "Traceback" not in outcome.err


def test_complete_cache_may_be_read_only(pets, tmp_path, monkeypatch):
    def use_cache(results):
        [record] = harness.evaluate("ssl", NearestMean, data=pets, shots=2, seed=0, results=tmp_path / results)
        images = select_images(load_test_dataset(harness.Folder(pets), "@jpeg75"))
        pixels = images.pixels(4)
        features = cached_features("test", images.ids, lambda indices: pixels[indices].flatten(1), batch_size=4)
        return record.confusions, features

    confusions, features = use_cache("first")
    deny_writes(monkeypatch, tmp_path / "cache")
    read_only_confusions, read_only_features = use_cache("second")
    assert read_only_confusions == confusions
    assert torch.equal(read_only_features, features)


def test_error_for_another_path_is_not_a_write_error(tmp_path):
    with pytest.raises(FileNotFoundError), write_atomically(tmp_path / "output"):
        (tmp_path / "input").read_bytes()


def test_full_disk_during_a_hub_download_names_hf_home():
    with (
        pytest.raises(HarnessError, match=r"\(No space left on device\). Set HF_HOME"),
        report_download_failure("x", ""),
    ):
        raise OSError(errno.ENOSPC, "No space left on device")
