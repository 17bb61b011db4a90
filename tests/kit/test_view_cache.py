"""Cached views and the disk cache behind them."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import numpy as np
import pytest
import torch

import harness
from harness.kit import augment, view_cache
from harness.kit.cached_views import CachedViews
from harness.kit.classifiers import VIEW_KINDS
from harness.kit.training import Batches
from harness.utils import hardware
from support import generate_noise

CPU = torch.device("cpu")
IMAGES = harness.Images.from_tensor(generate_noise(10, 8))


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path))
    return tmp_path / "views"


class PixelBackbone:
    """Its features are the pixels, which bfloat16 holds exactly."""

    def __init__(self, key="pixels"):
        self.key, self.encoded_count = key, 0

    def encode_frozen(self, pixels, finetune):
        self.encoded_count += len(pixels)
        return pixels.flatten(1).float()


def build_provider(images=IMAGES, backbone=None, view_count=2, mirror=True, finetune="head", size=8):
    transforms = {kind: partial(function, mirror=mirror) for kind, function in VIEW_KINDS.items()}
    transforms["small_crop"] = partial(augment.small_crop, size=size, mirror=mirror)
    return CachedViews(images, size, transforms, backbone or PixelBackbone(), finetune, view_count)


def load_steps(provider, seed=0, step_count=3, **view_counts):
    torch.manual_seed(seed)
    loader = provider.build_loader(Batches(len(provider.images), 4, CPU), **view_counts or {"weak": 1, "strong": 1})
    return [loader[step] for step in range(step_count)]


def collect_views(provider, kind, seed=0):
    """Each image's id, with the set of its views."""
    views = {}
    for batch in load_steps(provider, seed, step_count=60, **{kind: 1}):
        for index, view in zip(batch.indices, provider.augment(kind, batch), strict=True):
            views.setdefault(provider.images.ids[index].tobytes(), set()).add(tuple(view.tolist()))
    return views


def assert_equal_batches(actual, expected):
    for batch, expected_batch in zip(actual, expected, strict=True):
        assert torch.equal(batch.indices, expected_batch.indices)
        assert torch.equal(batch.inputs, expected_batch.inputs)


def list_shards(directory):
    return sorted(directory.glob("*/*.safetensors"))


@pytest.mark.parametrize("kind", VIEW_KINDS)
def test_views_depend_on_neither_the_seed_nor_the_other_images(kind, tmp_path, monkeypatch):
    all_views = collect_views(build_provider(), kind)
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "empty"))
    subset_views = collect_views(build_provider(IMAGES[[7, 2, 4]]), kind, seed=1)
    assert len(subset_views) == 3
    assert subset_views.items() <= all_views.items()
    assert max(map(len, all_views.values())) == 2


def test_encoding_leaves_the_global_generator_unchanged():
    batches, state = Batches(10, 4, CPU), torch.get_rng_state()
    build_provider().build_loader(batches, **dict.fromkeys(VIEW_KINDS, 1))[0]
    assert torch.equal(torch.get_rng_state(), state)


def test_cached_views_have_the_distribution_of_fresh_ones():
    gradient = (torch.arange(64).view(1, 1, 8, 8) * torch.tensor([1, 2, 3]).view(3, 1, 1)).byte()
    pixels = gradient + generate_noise(512, 8) // 32
    provider = build_provider(harness.Images.from_tensor(pixels), view_count=1)
    torch.manual_seed(0)
    for kind, transform in provider.transforms.items():
        cached = provider.augment(kind, provider.build_loader(Batches(512, 512, CPU), **{kind: 1})[0])
        fresh = transform(pixels).flatten(1).float()
        assert (cached.mean(0) - fresh.mean(0)).abs().mean() < 3, kind
        assert 0.9 < cached.std(0).mean() / fresh.std(0).mean() < 1.1, kind


def test_each_view_belongs_to_its_index_and_kind():
    pixels = (10 * torch.arange(10)).byte().view(-1, 1, 1, 1).repeat(1, 3, 8, 8)
    provider = build_provider(harness.Images.from_tensor(pixels))
    first = provider.build_loader(Batches(3, 2, CPU), weak=2)[1]
    second = provider.build_loader(Batches(3, 2, CPU), Batches(7, 3, CPU, start=3), strong=1, weak=2)[1]
    expected = 10 * torch.cat([first.indices, second.indices]).repeat(2)
    assert (provider.augment("weak", first, second) == expected[:, None]).all()
    assert (provider.augment("strong", second) == 127).any(1).all(), "expected a cutout in every strong view"


def test_two_views_of_one_kind_differ():
    for batch in load_steps(provider := build_provider(), strong=2):
        first, second = provider.augment("strong", batch).chunk(2)
        assert (first != second).any(1).all()


def test_only_missing_views_are_encoded():
    load_steps(build_provider(IMAGES[:6]))
    load_steps(build_provider(IMAGES + IMAGES[8:], backbone := PixelBackbone()))
    assert backbone.encoded_count == 1 + 4 * 4, "one view to measure, and four views of four new images"
    load_steps(build_provider(IMAGES, backbone := PixelBackbone()), seed=1)
    assert backbone.encoded_count == 0


@pytest.mark.parametrize(
    "change", [{"mirror": False}, {"finetune": "last_block"}, {"size": 16}, {"backbone": PixelBackbone("other")}]
)
def test_changed_setting_does_not_reuse_views(change):
    load_steps(build_provider())
    load_steps(provider := build_provider(**change))
    assert provider.backbone.encoded_count > 40


@pytest.mark.parametrize("storage", ["warm", "streamed", "over budget"])
def test_batches_do_not_depend_on_the_storage(storage, tmp_path, monkeypatch, capsys):
    expected = load_steps(build_provider())
    if storage == "streamed":
        monkeypatch.setattr(hardware, "RESIDENT_CPU_BYTES", 0)
    elif storage == "over budget":
        monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "empty"))
        monkeypatch.setenv("HARNESS_VIEW_CACHE_GB", "0.00001")
    assert_equal_batches(load_steps(build_provider()), expected)
    assert ("HARNESS_VIEW_CACHE_GB" in capsys.readouterr().err) == (storage == "over budget")
    assert not list_shards(tmp_path / "empty" / "views")


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content[: len(content) // 2],
        lambda content: content.replace(b"values", b"valuez"),
        lambda content: b"",
    ],
    ids=["flipped bit", "truncated", "header", "empty"],
)
def test_damaged_shard_is_recomputed(damage, cache_directory, capsys):
    expected = load_steps(build_provider())
    path = list_shards(cache_directory)[0]
    path.write_bytes(damage(path.read_bytes()))
    assert_equal_batches(load_steps(provider := build_provider()), expected)
    assert provider.backbone.encoded_count == 1 + 10
    assert not path.exists()
    assert "damaged" in capsys.readouterr().err


def load_table(key, before_encode=lambda: None):
    """Ten rows of 2,000 bytes, each filled with its index."""

    def encode(rows):
        before_encode()
        return rows[:, None].repeat(1, 1000).to(view_cache.DTYPE)

    return view_cache.load_rows([key], np.arange(10, dtype=np.uint8)[:, None], encode, batch_size=5)


def read_first_column(table):
    return table.read_rows(torch.arange(10))[:, 0].tolist()


def test_least_recently_used_shard_is_evicted_and_stays_readable(cache_directory, monkeypatch):
    monkeypatch.setenv("HARNESS_VIEW_CACHE_GB", "0.00005")
    load_table("first")
    [first_path] = list_shards(cache_directory)
    os.utime(first_path, (1, 1))
    second_table = load_table("second")
    [second_path] = set(list_shards(cache_directory)) - {first_path}
    os.utime(second_path, (2, 2))
    load_table("first")
    load_table("third")
    assert (first_path.exists(), second_path.exists(), len(list_shards(cache_directory))) == (True, False, 2)
    assert read_first_column(second_table) == list(range(10))


def test_concurrent_writers_of_the_same_views_agree(monkeypatch):
    monkeypatch.setattr(view_cache, "SHARD_BYTES", 1)
    barrier = Barrier(2, timeout=120)
    with ThreadPoolExecutor(2) as executor:
        tables = list(executor.map(load_table, ["key"] * 2, [barrier.wait] * 2))
    tables.append(load_table("key", partial(pytest.fail, "expected every row on disk")))
    assert list(map(read_first_column, tables)) == [list(range(10))] * 3


@pytest.mark.parametrize("text", ["20GB", "-1", "nan", "inf"])
def test_invalid_budget_is_rejected(text, monkeypatch):
    monkeypatch.setenv("HARNESS_VIEW_CACHE_GB", text)
    with pytest.raises(harness.InputError, match="HARNESS_VIEW_CACHE_GB"):
        load_table("key")
