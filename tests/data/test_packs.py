"""Packs: written from a local data set, and read without it."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from data_copies import isolate_data_directory, load_test_dataset, select_images  # noqa: F401
from harness.data import decode
from harness.data.datasets.digits import Digits
from harness.data.datasets.fine_grained import Cub
from harness.data.datasets.imagenet import ImageNet30
from harness.runner.dataset_management import DatasetVariant
from support import write_image_directory

SPLIT = "split --protocol ssl --json --benchmark"


@pytest.fixture
def replace_with_pack(run_cli, data_directory, tmp_path, monkeypatch):
    """Packs a data set, then deletes its source and switches to an empty cache."""

    def replace_with_pack(name):
        outcome = run_cli("data pack", name, "--out", tmp_path / "remote")
        assert outcome.out == f"{tmp_path / 'remote' / name}.pack\n"
        monkeypatch.setenv("HARNESS_DATA", str(tmp_path / "remote"))
        monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "remote-cache"))
        monkeypatch.setattr(Digits, "read", lambda _: pytest.fail("read the source"))
        shutil.rmtree(data_directory)
        return tmp_path / "remote" / f"{name}.pack"

    return replace_with_pack


def rewrite_header(pack, **changes):
    header, _, rest = gzip.decompress(pack.read_bytes()).partition(b"\n")
    pack.write_bytes(gzip.compress(json.dumps(json.loads(header) | changes).encode() + b"\n" + rest))


@pytest.mark.parametrize(
    ("pack_suffix", "suffix"), [("", ""), ("@jpeg75", "@jpeg75"), ("", "@jpeg75"), ("@4px", "@4px@jpeg75")]
)
def test_pack_keeps_fingerprint_and_pixels(run_cli, replace_with_pack, pack_suffix, suffix):
    summary, images = run_cli(SPLIT, f"digits{suffix}").json, select_images(load_test_dataset("digits", suffix))
    pixels = images.pixels()
    replace_with_pack(f"digits{pack_suffix}")
    assert run_cli(SPLIT, f"digits{suffix}").json == summary
    packed_images = select_images(load_test_dataset("digits", suffix))
    assert torch.equal(packed_images.pixels(), pixels)
    assert np.array_equal(packed_images.ids, images.ids)
    assert "all 12 pinned" in run_cli(f"data verify digits{suffix}").out


@pytest.mark.parametrize("suffix", ["", "@jpeg75"])
def test_pack_of_photos_keeps_names_and_unlabeled_images(
    run_cli, replace_with_pack, data_directory, monkeypatch, suffix
):
    monkeypatch.setattr(Cub, "expected_counts", {})
    for seed, part in enumerate(["train", "test", "unlabeled"]):
        write_image_directory(
            data_directory / "cub" / part, ["001.Sooty_Albatross", "002.Ani"], 2, [(150, 140), (20, 30)], seed
        )
    before = load_test_dataset("cub", suffix)
    pixels = select_images(before).pixels(32)
    replace_with_pack(f"cub{suffix}")
    after = load_test_dataset("cub", suffix)
    assert torch.equal(select_images(after).pixels(32), pixels)
    assert after.names == ("Sooty Albatross", "Ani")
    for field in ("ids", "labels", "train", "test", "extra"):
        assert np.array_equal(getattr(after.catalog, field), getattr(before.catalog, field))
    assert "unpinned" in run_cli("data verify", f"cub{suffix}").out


def test_variant_pack_is_not_used_for_original(run_cli, replace_with_pack, data_directory, monkeypatch):
    monkeypatch.setattr(ImageNet30, "expected_counts", {})
    for seed, part in enumerate(["train", "test"]):
        write_image_directory(data_directory / "imagenet30" / part, ImageNet30().list_classes(), 2, seed=seed)
    replace_with_pack("imagenet30@jpeg75")
    assert run_cli("split --protocol ossl --benchmark imagenet30@jpeg75").code == 0
    assert "imagenet30 is not in" in run_cli("split --protocol ossl --benchmark imagenet30").err


def test_renamed_variant_pack_is_refused(run_cli, replace_with_pack):
    pack = replace_with_pack("digits@jpeg75")
    pack = pack.rename(pack.with_name("digits.pack"))
    assert "holds digits@jpeg75, not digits" in run_cli(SPLIT, "digits").err
    rewrite_header(pack, suffix="", alteration="")
    outcome = run_cli(SPLIT, "digits")
    assert (outcome.code, "not the published one" in outcome.err) == (2, True)


def test_different_jpeg_library_is_recorded_and_changes_ids(replace_with_pack, monkeypatch):
    original_ids, jpeg_library = select_images(load_test_dataset("digits", "@jpeg75")).ids, decode.get_jpeg_library()
    replace_with_pack("digits@jpeg75")
    monkeypatch.setattr(decode, "get_jpeg_library", lambda: "libjpeg 9")
    data = load_test_dataset("digits", "@jpeg75")
    assert data.stores[0].variant_description == f"jpeg75 by {jpeg_library}, decoded by libjpeg 9"
    assert not np.array_equal(select_images(data).ids, original_ids)


def test_corrupt_pack_is_refused_with_its_path(run_cli, replace_with_pack):
    pack = replace_with_pack("digits")
    content = pack.read_bytes()
    for damaged in (content[:-3], content[:5000], content[:9000] + bytes(4) + content[9004:], b"", b"PK\3\4"):
        pack.write_bytes(damaged)
        outcome = run_cli(SPLIT, "digits")
        assert (outcome.code, f"{pack} is damaged" in outcome.err) == (2, True)
    for changes, expected_text in (
        ({"format": 2}, "format 2"),
        ({"version": "0"}, "version 0"),
        ({"classes": 3}, "damaged"),
    ):
        pack.write_bytes(content)
        rewrite_header(pack, **changes)
        outcome = run_cli(SPLIT, "digits")
        assert (outcome.code, expected_text in outcome.err) == (2, True)


def test_jpeg_headers_are_stored_once(samples_directory, data_directory, tmp_path):
    (data_directory / "cifar10").symlink_to(samples_directory / "cifar10-sample")
    pack = DatasetVariant.parse("cifar10@jpeg75").write_pack(tmp_path)
    assert pack.stat().st_size / 3000 < 500  # As a file, each takes about 920 bytes.


@pytest.mark.parametrize("suffix", ["", "@2px"])
def test_format_1_pack_loads_completely(monkeypatch, suffix):
    """The stored files are never regenerated. Each of their images has one color."""

    class StoredDataset(Digits):
        name, version = "stored", "1"

    monkeypatch.setenv("HARNESS_DATA", str(Path(__file__).parents[1] / "stored" / "1"))
    data = load_test_dataset(StoredDataset(), suffix)
    catalog, colors = data.catalog, select_images(data).pixels(2)[:, :, 0, 0].tolist()
    parts = [catalog.train, catalog.extra, catalog.test]
    assert (catalog.classes, data.names) == (("a", "é"), ("ant", "élan"))
    assert catalog.compute_fingerprint(catalog.classes, catalog.labels, parts) == "4fd99eb9cf8f9a12"
    assert [sorted((catalog.labels[i], *colors[i]) for i in part) for part in parts] == [
        [(0, 10, 11, 12), (1, 20, 21, 22)],
        [(-1, 50, 51, 52)],
        [(0, 30, 31, 32), (1, 40, 41, 42)],
    ]
    assert sorted(data.sizes.tolist()) == ([[2, 2]] * 5 if suffix else [[3, 2]] * 4 + [[200, 100]])
