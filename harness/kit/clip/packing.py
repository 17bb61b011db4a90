"""Many short texts in a few sequences, without padding and with each common prefix stored once.

Under a causal mask a token's activations depend only on the tokens before it. So texts form a tree of prefixes, each
token attends to its ancestors, and the result is that of encoding each text alone.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from harness.utils import hardware

# Attention is quadratic in a group's length, and each further group repeats the shared prefix.
GROUP_TOKENS = 128

Tokens = tuple[int, ...]


class PackedTexts(NamedTuple):
    """G groups of L tokens, each holding up to Q texts. Build it once for a label space, with `TextTower.pack`."""

    tokens: torch.Tensor
    """int64 `[G, L]`."""
    positions: torch.Tensor
    """int64 `[G, L]`: each token's position in its text. A group begins with the whole of its first text."""
    mask: torch.Tensor
    """bool `[G, 1, L, L]`: which tokens each may attend to."""
    ends: torch.Tensor
    """int64 `[G, Q]`: the indices of the end tokens."""
    end_mask: torch.Tensor
    """bool `[G, Q, L]`: the rows of `mask` at `ends`."""
    order: torch.Tensor
    """int64 `[texts]`: each text's index among the G·Q ends."""


def pack_texts(texts: Sequence[Tokens], device: torch.device) -> PackedTexts:
    groups = _split_into_groups(sorted(set(texts)))
    length, max_text_count = max(_count_tokens(group) for group in groups), max(map(len, groups))
    tokens, positions = np.zeros((2, len(groups), length), np.int64)
    # Unused slots attend to themselves, which keeps their softmax finite.
    mask = np.tile(np.eye(length, dtype=bool), (len(groups), 1, 1))
    ends = np.zeros((len(groups), max_text_count), np.int64)
    end_indices = {}
    for group_index, group in enumerate(groups):
        slots: dict[Tokens, int] = {}
        for rank, text in enumerate(group):
            path = [slots.setdefault(text[: i + 1], len(slots)) for i in range(len(text))]
            tokens[group_index, path], positions[group_index, path] = text, range(len(text))
            mask[group_index][np.ix_(path, path)] = np.tri(len(text), dtype=bool)
            ends[group_index, rank], end_indices[text] = path[-1], group_index * max_text_count + rank
    end_mask = np.take_along_axis(mask, ends[:, :, None], 1)
    order = np.array([end_indices[text] for text in texts])
    arrays = tokens, positions, mask[:, None], ends, end_mask, order
    return PackedTexts(*(hardware.upload(torch.from_numpy(array), device) for array in arrays))


def _split_into_groups(texts: list[Tokens]) -> list[list[Tokens]]:
    """As few groups as `GROUP_TOKENS` allows, as short as they can be: all are padded to the longest."""
    added_counts = _count_added_tokens(texts)

    def find_group_starts(limit: int) -> list[int]:
        starts, token_count = [], limit
        for index, (text, added_count) in enumerate(zip(texts, added_counts, strict=True)):
            token_count += added_count
            if token_count > limit:
                starts.append(index)
                token_count = len(text)
        return starts

    min_group_count = len(find_group_starts(GROUP_TOKENS))
    boundaries = find_group_starts(
        bisect_left(range(GROUP_TOKENS), True, key=lambda limit: len(find_group_starts(limit)) <= min_group_count)
    )
    return [texts[start:stop] for start, stop in zip(boundaries, [*boundaries[1:], len(texts)], strict=True)]


def _count_added_tokens(texts: list[Tokens]) -> list[int]:
    """How many tokens each sorted text adds to the tree: those after its common prefix with the previous text."""
    return [
        len(text) - _get_common_prefix_length(previous, text)
        for previous, text in zip([(), *texts], texts, strict=False)
    ]


def _get_common_prefix_length(first: Tokens, second: Tokens) -> int:
    return next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))


def _count_tokens(group: list[Tokens]) -> int:
    return sum(_count_added_tokens(group))
