from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch

from harness.kit import feature_cache
from harness.kit.feature_cache import cached_features

IDS = np.random.default_rng(0).integers(256, size=(20, 16), dtype=np.uint8)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path))


def compute_expected_features(ids):
    return torch.from_numpy(ids).float().view(-1, 2, 8) / 7


def list_cache_misses(ids, key="encoder", before_batch=lambda encoded_count: None):
    """Assert that `cached_features` returns the expected values, and return the indices of the cache misses."""
    encoded_indices = []

    def encode(indices):
        before_batch(len(encoded_indices))
        encoded_indices.extend(indices.tolist())
        return compute_expected_features(ids[indices])

    assert torch.equal(cached_features(key, ids, encode, batch_size=4), compute_expected_features(ids))
    return encoded_indices


def test_each_input_is_encoded_once_in_any_order_and_batch():
    assert list_cache_misses(IDS[[5, 3, 5, 9, 3]]) == [0, 1, 3]
    assert list_cache_misses(IDS[:7]) == [0, 1, 2, 4, 6]
    assert list_cache_misses(IDS[[9, 0, 0, 5]]) == []


def test_ids_that_end_in_zeros_stay_distinct():
    ids = np.zeros((3, 16), np.uint8)
    ids[1, 0], ids[2, 15] = 1, 1
    assert list_cache_misses(ids) == [0, 1, 2]
    assert list_cache_misses(ids[::-1].copy()) == []


def test_different_key_misses_the_cache():
    list_cache_misses(IDS, {"precision": "bf16"})
    assert len(list_cache_misses(IDS, {"precision": "fp32"})) == len(IDS)


def test_interrupted_encoding_resumes():
    def interrupt(encoded_count):
        if encoded_count == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list_cache_misses(IDS, before_batch=interrupt)
    assert list_cache_misses(IDS) == list(range(8, 20))


def test_shards_are_flushed_during_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "FLUSH_SECONDS", 0)
    shard_counts = []
    list_cache_misses(IDS, before_batch=lambda encoded_count: shard_counts.append(len(list(tmp_path.rglob("*.npz")))))
    assert shard_counts == [0, 1, 2, 3, 4]


def test_concurrent_writers_use_one_directory():
    barrier = Barrier(2, timeout=30)
    with ThreadPoolExecutor(2) as executor:
        list(
            executor.map(
                lambda ids: list_cache_misses(ids, before_batch=lambda encoded_count: barrier.wait()),
                [IDS[:12], IDS[8:]],
            )
        )
    assert list_cache_misses(IDS) == []


@pytest.mark.parametrize("corruption", ["emptied", "truncated", "value", "id"])
def test_corrupt_shard_is_deleted_and_recomputed(corruption, tmp_path):
    list_cache_misses(IDS[:8])
    [shard] = tmp_path.rglob("*.npz")
    list_cache_misses(IDS)
    data = bytearray(shard.read_bytes())
    if corruption in ("emptied", "truncated"):
        del data[0 if corruption == "emptied" else len(data) // 2 :]
    else:
        data[data.index((IDS[3] if corruption == "id" else compute_expected_features(IDS)[3].numpy()).tobytes())] ^= 1
    shard.write_bytes(data)
    assert list_cache_misses(IDS) == list(range(8))
    assert not shard.exists()
    assert list_cache_misses(IDS) == []


def test_wrong_row_count_is_rejected_and_nothing_is_stored(tmp_path):
    with pytest.raises(ValueError, match="1 features for 4 inputs"):
        cached_features("encoder", IDS, lambda indices: torch.zeros(1, 3), batch_size=4)
    assert not list(tmp_path.rglob("*.npz"))


def test_small_shards_are_merged_without_data_loss(tmp_path):
    ids = np.random.default_rng(1).integers(256, size=(100, 16), dtype=np.uint8)
    assert [list_cache_misses(ids[[row]]) for row in range(100)] == [[0]] * 100
    assert len(list(tmp_path.rglob("*.npz"))) <= feature_cache.MAX_SMALL_SHARD_COUNT
    assert list_cache_misses(ids) == []
