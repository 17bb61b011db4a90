"""The pixels that methods get, and the cache that they come from."""

import io
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image

import harness
from data_copies import isolate_data_directory, load_test_dataset, make_photo, save_image, select_images  # noqa: F401
from harness.data import store
from harness.utils import hardware
from support import write_image_directory

pytestmark = pytest.mark.usefixtures("data_directory")


@pytest.fixture
def photos(tmp_path):
    for number in range(8):
        save_image(
            make_photo(150 + 17 * number, 260 - 13 * number, number),
            tmp_path / f"photos/{'ab'[number % 2]}/{number}.jpg",
        )
    return harness.Folder(tmp_path / "photos")


@pytest.fixture
def small_images(tmp_path):
    return harness.Folder(write_image_directory(tmp_path / "small_images", ["a", "b"], 4, sizes=[(32, 32)]))


@pytest.fixture(params=["photos", "small_images"])
def any_dataset(request):
    return request.getfixturevalue(request.param)


def copy_subset(source, target, count):
    for directory in sorted(source.iterdir()):
        (target / directory.name).mkdir(parents=True)
        for file in sorted(directory.iterdir())[:count]:
            shutil.copy(file, target / directory.name)
    return harness.Folder(target)


def preprocess_with_open_clip(data):
    transform = open_clip.image_transform(224, is_train=False, mean=(0, 0, 0), std=(1, 1, 1))
    return torch.stack([transform(Image.open(path)) for path in data.stores[0].paths]).mul(255).round()


def test_photos_equal_open_clip_preprocessing(samples_directory, tmp_path):
    data = load_test_dataset(copy_subset(samples_directory / "flowers-sample", tmp_path / "flowers", 4))
    assert torch.equal(select_images(data).pixels(224).float(), preprocess_with_open_clip(data))


def test_small_images_approximate_open_clip_preprocessing(samples_directory, tmp_path):
    data = load_test_dataset(copy_subset(samples_directory / "cifar10-sample/test", tmp_path / "cifar", 5))
    difference = (select_images(data).pixels(224).float() - preprocess_with_open_clip(data)).abs()
    assert difference.max() <= 2
    assert difference.mean() < 0.01


def test_jpeg75_is_a_pillow_round_trip_that_keeps_the_split(any_dataset):
    original, variant = load_test_dataset(any_dataset), load_test_dataset(any_dataset, "@jpeg75")
    pixels, shapes = select_images(variant).uncropped()
    for image, (height, width), path in zip(pixels[:], shapes, original.stores[0].paths, strict=True):
        Image.open(path).save(encoded := io.BytesIO(), "JPEG", quality=75)
        assert np.array_equal(image[:, :height, :width].permute(1, 2, 0), np.asarray(Image.open(encoded)))
    for field in ("ids", "labels", "train", "test"):
        assert np.array_equal(getattr(original.catalog, field), getattr(variant.catalog, field))


def test_size_variant_equals_pillow_bicubic_resize(small_images):
    expected = [
        Image.open(path).resize((16, 16), Image.Resampling.BICUBIC)
        for path in load_test_dataset(small_images).stores[0].paths
    ]
    assert np.array_equal(
        select_images(load_test_dataset(small_images, "@16px")).pixels().permute(0, 2, 3, 1), np.stack(expected)
    )


def test_variants_have_distinct_ids(small_images):
    ids = [
        select_images(load_test_dataset(small_images, suffix)).ids
        for suffix in ("", "@jpeg75", "@16px", "@16px@jpeg75")
    ]
    assert len(np.unique(np.concatenate(ids), axis=0)) == 4 * 8


def test_streamed_equals_resident(any_dataset, monkeypatch):
    images, index = select_images(load_test_dataset(any_dataset)), torch.tensor([5, 0, 5, 2])
    resident = images.at(48), images.uncropped(64)[0]
    monkeypatch.setattr(hardware, "RESIDENT_CPU_BYTES", 0)
    for resident_pixels, streamed in zip(resident, (images.at(48), images.uncropped(64)[0]), strict=True):
        assert isinstance(resident_pixels, torch.Tensor)
        assert not isinstance(streamed, torch.Tensor)
        assert torch.equal(streamed[index], resident_pixels[index])


def test_size_that_would_fill_the_disk_is_not_cached(photos, tmp_path, monkeypatch):
    images = select_images(load_test_dataset(photos))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        uncached = images.pixels(48)
    assert not list(tmp_path.glob("cache/images/*/centre-48.u8"))
    assert torch.equal(images.pixels(48), uncached)
    assert list(tmp_path.glob("cache/images/*/centre-48.u8"))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_data_loader_with_workers_gives_the_same_pixels(any_dataset, start_method):
    if start_method not in torch.multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {start_method}")
    images = select_images(load_test_dataset(any_dataset))
    loader = torch.utils.data.DataLoader(images, batch_size=3, num_workers=2, multiprocessing_context=start_method)
    assert torch.equal(torch.cat(list(loader)), images.pixels())


def test_second_use_decodes_nothing(any_dataset, monkeypatch):
    pixels = select_images(load_test_dataset(any_dataset)).pixels()
    monkeypatch.setattr(Image, "open", lambda *_: pytest.fail("decoded again"))
    assert torch.equal(select_images(load_test_dataset(any_dataset)).pixels(), pixels)


def invert_bytes(content):
    return content[: len(content) // 3] + bytes(~byte & 255 for byte in content[len(content) // 3 :])


@pytest.mark.parametrize("damage", [invert_bytes, lambda content: content[:-40], lambda _: b"", None])
@pytest.mark.parametrize(
    ("source", "suffix", "pattern"),
    [
        ("small_images", "", "pixels.u8"),
        ("small_images", "", "index.npz"),
        ("photos", "", "centre-48.u8"),
        ("photos", "@jpeg75", "files/*/*"),
    ],
)
def test_damaged_cache_entry_is_recomputed(request, tmp_path, source, suffix, pattern, damage):
    dataset = request.getfixturevalue(source)
    before = select_images(load_test_dataset(dataset, suffix))
    expected = before.pixels(48), before.pixels(24)
    file = next(tmp_path.glob(f"cache/images/*/{pattern}"))
    if damage:
        later_mtime = file.stat().st_mtime + 2  # A coarse file system would give both writes the same time.
        file.write_bytes(damage(file.read_bytes()))
        os.utime(file, (later_mtime, later_mtime))
    else:
        file.unlink()
    next(tmp_path.glob("cache/images/*/centre-24.u8"), tmp_path / "none").unlink(missing_ok=True)
    store._open_store_cached.cache_clear()  # As in a new process.
    after = select_images(load_test_dataset(dataset, suffix))
    assert torch.equal(after.pixels(48), expected[0])
    assert torch.equal(after.pixels(24), expected[1])


def test_two_processes_share_a_cache_and_one_of_them_decodes(run_cli, tmp_path):
    root = write_image_directory(tmp_path / "pets", ["cat", "dog"], 300)
    command = [sys.executable, "-m", "harness", "split", "--protocol", "ssl", "--json", "--data", str(root)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    outputs, errors = zip(*(process.communicate() for process in processes), strict=True)
    assert json.loads(outputs[0]) == json.loads(outputs[1]) == run_cli("split --protocol ssl --json --data", root).json
    assert sorted(errors) == ["", "Decoding pets, once.\n"]


@pytest.mark.parametrize(
    ("sample", "expected_text"),
    [
        (harness.Sample(np.zeros((4, 4, 3), np.float32), 0), "use uint8"),
        (harness.Sample(np.zeros((4, 4), np.uint8), 2), "the label 2"),
        (harness.Sample(np.zeros((4, 4), np.uint8), None), "the label None"),
        (harness.Sample(np.zeros((4, 4), np.uint8), 0, "val"), "val part"),
    ],
)
def test_invalid_sample_raises_input_error(sample, expected_text):
    class InvalidDataset(harness.Dataset):
        name = "faulty"

        def read(self):
            return harness.Listing(["a", "b"], [sample])

    with pytest.raises(harness.InputError, match=expected_text):
        load_test_dataset(InvalidDataset())
