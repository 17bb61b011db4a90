import pytest
import torch
import torch.nn.functional as F

from harness.kit import neighbours
from harness.kit.neighbours import nearest

every_precision = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def generate_features(count, seed, noise_std=0.3):
    """Two clusters of unit vectors. With a small `noise_std`, cosines within one differ by less than bf16 resolves."""
    noise = torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))
    return F.normalize(noise_std * noise + 1 - 2 * (torch.arange(count) % 2)[:, None], dim=1)


def assert_top_k(result, cosines, count):
    torch.testing.assert_close(result.similarities, cosines.topk(count).values, atol=1e-6, rtol=0)
    torch.testing.assert_close(result.similarities, cosines.gather(1, result.indices), atol=1e-6, rtol=0)
    assert (result.indices.sort().values.diff() > 0).all()


@every_precision
@pytest.mark.parametrize("noise_std", [0.003, 0.3, 30])
@pytest.mark.parametrize("count", [1, 20])
def test_chunked_search_matches_the_full_similarity_matrix(dtype, noise_std, count, monkeypatch):
    monkeypatch.setitem(neighbours.CHUNK_SIZES, "cpu", 200_000)
    queries, keys = generate_features(300, 0, noise_std), generate_features(2501, 1, noise_std)
    with torch.autocast("cpu", torch.bfloat16):
        result = nearest(queries, keys, count=count, dtype=dtype)
    assert_top_k(result, queries @ keys.T, count)


@every_precision
def test_self_matches_are_excluded_even_among_duplicates(dtype):
    features = generate_features(1500, 0)
    features[:40] = features[0]
    assert_top_k(nearest(features, count=3, dtype=dtype), (features @ features.T).fill_diagonal_(-2), 3)


@pytest.mark.parametrize("count", [1, 5, 70, 128])
def test_search_among_the_rows_matches_the_full_similarity_matrix(count, monkeypatch):
    monkeypatch.setattr(neighbours, "BLOCK_SIZE", 64)
    features = generate_features(129, 0)
    result = nearest(features, count=count, dtype=torch.float32)
    assert_top_k(result, (features @ features.T).fill_diagonal_(-2), count)


@pytest.mark.parametrize(
    ("queries", "keys", "shape"), [(4, 2, (4, 2)), (4, 0, (4, 0)), (0, 9, (0, 3)), (3, None, (3, 2)), (1, None, (1, 0))]
)
def test_neighbour_count_is_capped_by_the_key_count(queries, keys, shape):
    result = nearest(generate_features(queries, 0), None if keys is None else generate_features(keys, 1), count=3)
    assert result.similarities.shape == result.indices.shape == shape
