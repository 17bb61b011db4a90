"""Exact nearest neighbours among unit features, a chunk of queries at a time."""

from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
import torch.nn.functional as F

from harness.utils import hardware

# The number of similarities in memory at once.
CHUNK_SIZES = {"cpu": 1 << 24, "cuda": 1 << 28}
# Candidates beyond `count`, so that the rounding bound seldom forces a float32 search.
EXTRA_CANDIDATE_COUNT = 8
# `topk` is slow on long rows. The minimum of each group of this size selects the groups to search.
GROUP_SIZE = 32
# Rows per block of a symmetric search. The similarities of two blocks fit in the processor's cache.
BLOCK_SIZE = 1024


class Neighbours(NamedTuple):
    similarities: torch.Tensor
    """float32 cosines `[queries, count]`, largest first."""
    indices: torch.Tensor
    """int64 `[queries, count]`: indices into the keys."""


@torch.no_grad()
def nearest(
    queries: torch.Tensor, keys: torch.Tensor | None = None, *, count: int, dtype: torch.dtype | None = None
) -> Neighbours:
    """The `count` keys nearest to each query, or all if there are fewer. Rows are float32 and of unit length.

    Without `keys`, they are the other queries: no row is its own neighbour. `dtype` is that of the search, by default
    the fastest for the device. It changes the result no more than float32's own rounding does.
    """
    exclude_self, keys = keys is None, queries if keys is None else keys
    count = max(0, min(count, len(keys) - exclude_self))
    if torch.compiler.is_exporting() and not exclude_self:
        # A traced graph cannot loop over a variable number of chunks.
        return Neighbours(*(queries @ keys.T).topk(count))
    search_count = count + exclude_self
    similarities = queries.new_empty(len(queries), search_count)
    indices = torch.empty_like(similarities, dtype=torch.int64)
    if count == 0 or len(queries) == 0:
        return Neighbours(similarities[:, :count], indices[:, :count])

    candidate_count = search_count + search_count // 4 + EXTRA_CANDIDATE_COUNT
    use_bfloat16 = (dtype or hardware.compute_dtype(queries.device)) == torch.bfloat16 and len(
        keys
    ) >= 2 * GROUP_SIZE * candidate_count
    rounded = _RoundedKeys(keys) if use_bfloat16 else None
    rows = max(1, CHUNK_SIZES[queries.device.type] // len(keys))
    with torch.autocast(queries.device.type, enabled=False):
        pending = torch.arange(len(queries), device=queries.device)
        if rounded is not None:
            is_exact = torch.empty_like(pending, dtype=torch.bool)
            for chunk in pending.split(rows):
                similarities[chunk], indices[chunk], is_exact[chunk] = rounded.search(
                    queries[chunk], search_count, candidate_count
                )
            pending = pending[~is_exact]
        elif exclude_self and queries.device.type == "cpu" and len(keys) > BLOCK_SIZE:
            return _search_symmetric(keys, count)
        for chunk in pending.split(rows):
            similarities[chunk], indices[chunk] = (queries[chunk] @ keys.T).topk(search_count)

    if exclude_self:
        # Among duplicates a row need not come first in its own list, nor be in it.
        is_self = indices == torch.arange(len(queries), device=queries.device)[:, None]
        others = is_self.byte().argsort(dim=1, stable=True)[:, :count]
        similarities, indices = similarities.gather(1, others), indices.gather(1, others)
    return Neighbours(similarities, indices)


def _search_symmetric(features: torch.Tensor, count: int) -> Neighbours:
    """Each row's nearest other rows. One product serves both orders of a pair, which halves the work."""
    best = Neighbours(
        features.new_full((len(features), count), -torch.inf), torch.zeros(len(features), count, dtype=torch.int64)
    )

    def merge_block(cosines: torch.Tensor, row_maxima: torch.Tensor, row_start: int, column_start: int) -> None:
        # After a few blocks, few rows still find a nearer key, and only those need the slow `topk`.
        improved = (row_maxima > best.similarities[row_start : row_start + len(cosines), -1]).nonzero()[:, 0]
        values, columns = cosines[improved].topk(min(count, cosines.shape[1]))
        rows = improved + row_start
        best.similarities[rows], order = torch.cat([best.similarities[rows], values], 1).topk(count)
        best.indices[rows] = torch.cat([best.indices[rows], columns + column_start], 1).gather(1, order)

    for first, second in combinations_with_replacement(range(0, len(features), BLOCK_SIZE), 2):
        cosines = features[first : first + BLOCK_SIZE] @ features[second : second + BLOCK_SIZE].T
        if first == second:
            cosines.fill_diagonal_(-torch.inf)
        else:
            merge_block(cosines.T, cosines.amax(0), second, first)
        merge_block(cosines, cosines.amax(1), first, second)
    return best


class _RoundedKeys:
    """Finds candidates in bf16, and ranks them in float32.

    bf16 would round cosines near 1 to steps of 0.004. So the product is made to give half the squared distance between
    centred features, which is small, and therefore finely rounded, just where the neighbours are.
    """

    def __init__(self, keys: torch.Tensor) -> None:
        self.keys, self.center = keys, keys.mean(0)
        features, half_square, errors = self._round(keys)
        self.error = errors.max()
        columns = torch.cat([-features, half_square, torch.ones_like(half_square)], 1)
        self.columns = F.pad(columns, (0, 0, 0, -len(keys) % GROUP_SIZE))
        self.columns[len(keys) :, features.shape[1]] = 100  # The padding is farther than any unit vector.

    def search(self, queries: torch.Tensor, count: int, candidate_count: int) -> tuple[torch.Tensor, ...]:
        """Similarities, indices, and for each query whether it is certain that no other key is nearer."""
        features, half_square, errors = self._round(queries)
        rows = torch.cat([features, torch.ones_like(half_square), half_square], 1)
        # Read as integers, positive floats keep their order, and are compared several times as fast.
        half_distances = (rows @ self.columns.T).view(torch.int16).unflatten(1, (GROUP_SIZE, -1))
        groups = half_distances.amin(1).topk(candidate_count, largest=False).indices
        min_distances, flat_indices = (
            half_distances.gather(2, groups[:, None].expand(-1, GROUP_SIZE, -1))
            .flatten(1)
            .topk(candidate_count, 1, False)
        )
        key_indices = flat_indices // candidate_count * half_distances.shape[2] + groups.gather(
            1, flat_indices % candidate_count
        )
        similarities, order = (F.embedding(key_indices, self.keys) @ queries[:, :, None])[..., 0].topk(count)

        # By the triangle inequality, no rejected key is nearer than this.
        last = min_distances[:, -1].view(torch.bfloat16).float() * (1 - 2**-8) - 1e-5
        rejected_distance_bound = (2 * last).clamp(min=0).sqrt() - errors - self.error
        return (
            similarities,
            key_indices.gather(1, order),
            (2 - 2 * similarities[:, -1]).clamp(min=0).sqrt() < rejected_distance_bound,
        )

    def _round(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Centred features, half their squared length as the sum of two columns, and the rounding error."""
        centered = features - self.center
        rounded = centered.bfloat16()
        half_square = rounded.float().square().sum(1) / 2
        coarse = half_square.bfloat16()
        return rounded, torch.stack([coarse, (half_square - coarse).bfloat16()], 1), (centered - rounded).norm(dim=1)
