"""CLIP's two towers, split into a trunk, a last block and a head, which accept learned prompts.

They are frozen, set their own precision regardless of autocast, and return float32 features that are not normalised.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from harness.api.prompts import check_distinct_prompts
from harness.kit.clip import packing
from harness.kit.clip.blocks import Block, Head, LastBlock, build_frozen_linear, convert_layer_norm
from harness.kit.clip.packing import PackedTexts
from harness.kit.pretrained.modules import disable_autocast
from harness.utils.errors import InputError


class _Tower(nn.Module):
    def __init__(self, transformer: Any, head: Head, dtype: torch.dtype) -> None:
        super().__init__()
        *trunk, last = transformer.resblocks
        self.width: int = transformer.width
        self.depth = len(trunk) + 1
        self.blocks = nn.ModuleList(Block(block, dtype) for block in trunk)
        self.last = LastBlock(last)
        self.head = head

    def trainable_last_block(self) -> LastBlock:
        """A copy of the last block, to train and to pass to `pool`."""
        return copy.deepcopy(self.last).requires_grad_(True)

    def _run_trunk(
        self, tokens: torch.Tensor, mask: torch.Tensor | None, prompts: torch.Tensor | None, start: int
    ) -> torch.Tensor:
        """`prompts[i]` overwrites the tokens from `start` on in the input of block i, for each i after the first."""
        for next_index, block in enumerate(self.blocks, 1):
            tokens = block(tokens, mask)
            if prompts is not None and next_index < len(prompts):
                tokens = _overwrite_tokens(tokens, prompts[next_index], start)
        return tokens


def _overwrite_tokens(tokens: torch.Tensor, rows: torch.Tensor, start: int) -> torch.Tensor:
    return torch.cat([tokens[:, :start], rows.expand(len(tokens), -1, -1), tokens[:, start + len(rows) :]], 1)


class ImageTower(_Tower):
    """A vision transformer that pools its class token."""

    def __init__(self, source: Any, dtype: torch.dtype) -> None:
        super().__init__(source.transformer, Head(source.ln_post, source.proj), dtype)
        self.patch, self.grid = source.patch_size[0], source.grid_size[0]
        self.embed = build_frozen_linear(source.conv1.weight.flatten(1), None, dtype)
        self.class_token = source.class_embedding
        self.positions = source.positional_embedding
        self.norm = convert_layer_norm(source.ln_pre)

    def forward(self, inputs: torch.Tensor, prompts: torch.Tensor | None = None) -> torch.Tensor:
        return self.head(self.pool(self.trunk(inputs, prompts)))

    def trunk(self, inputs: torch.Tensor, prompts: torch.Tensor | None = None) -> torch.Tensor:
        """The last block's input `[N, L, width]`, from normalised images `[N, 3, S, S]`.

        `prompts` is `[depth, P, width]`. Its first rows are appended to the patches before the first norm, and the
        others replace those P tokens in the inputs of the following blocks.
        """
        image_size = self.grid * self.patch
        if not all(image_size <= length < image_size + self.patch for length in inputs.shape[2:]):
            raise ValueError(f"Expected images of {image_size} by {image_size} pixels, got {list(inputs.shape)}")
        with disable_autocast(inputs.device):
            tokens = self._embed_patches(inputs)
            if prompts is not None:
                tokens = _overwrite_tokens(tokens, prompts[0], len(self.positions))
            return self._run_trunk(self.norm(tokens), None, prompts, len(self.positions))

    def pool(self, tokens: torch.Tensor, last: LastBlock | None = None) -> torch.Tensor:
        """The class token `[N, width]` after the last block, or after `last` if given."""
        return (last or self.last)(tokens, tokens[:, :1])[:, 0]

    def pool_with_deep_prompts(self, inputs: torch.Tensor, prompts: torch.Tensor) -> torch.Tensor:
        """The class token `[N, width]` under deep visual prompt tuning, from normalised squares of any size.

        `prompts` is `[count, P, width]`. Each of the last `count` blocks has its P rows appended to its input, and
        drops them from its output, so only their keys and values are computed, and once for the whole batch.
        """
        first_prompted_index = self.depth - len(prompts)
        with disable_autocast(inputs.device):
            tokens = self.norm(self._embed_patches(inputs))
        for block_index, block in enumerate(self.blocks):
            tokens = block(
                tokens,
                shared=prompts[block_index - first_prompted_index] if block_index >= first_prompted_index else None,
            )
        return self.pool(_overwrite_tokens(tokens, prompts[-1], tokens.shape[1]))

    def _embed_patches(self, inputs: torch.Tensor) -> torch.Tensor:
        # A matrix product over the patches, which is faster than the strided convolution that it equals.
        patches = inputs.to(self.embed.weight.dtype).unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        tokens = self.embed(patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)).float()
        return torch.cat([self.class_token.expand(len(tokens), 1, -1), tokens], 1) + self._resize_position_embeddings(
            patches.shape[2]
        )

    def _resize_position_embeddings(self, grid: int) -> torch.Tensor:
        """For `grid` patches per side. They are interpolated as by open_clip's `force_image_size`."""
        if grid == self.grid:
            return self.positions
        planes = self.positions[1:].T.unflatten(1, (self.grid, self.grid))[None]
        planes = F.interpolate(planes, (grid, grid), mode="bicubic", antialias=True)
        return torch.cat([self.positions[:1], planes[0].flatten(1).T])


class ImageTrunk(nn.Module):
    """An image tower's `trunk` as a module."""

    def __init__(self, tower: ImageTower) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.tower.trunk(inputs)


class ClassTokenEncoder(nn.Module):
    """An image tower's last block and head: the trunk's tokens to features."""

    def __init__(self, last: LastBlock, head: Head) -> None:
        super().__init__()
        self.last, self.head = last, head

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.last(tokens, tokens[:, :1])[:, 0])


class TextTower(_Tower):
    """A causal transformer that pools its end token."""

    def __init__(self, source: Any, tokenizer: Any, dtype: torch.dtype) -> None:
        super().__init__(source.transformer, Head(source.ln_final, source.text_projection), dtype)
        self.tokenizer = tokenizer
        self.embedding = source.token_embedding
        self.positions = source.positional_embedding

    def pack(self, texts: Sequence[str], context: int = 0) -> PackedTexts:
        """Tokenise and pack texts, leaving `context` positions for prompts after the start token.

        As in open_clip, a text that is too long is truncated, and keeps its end token.
        """
        max_length = len(self.positions) - context
        if max_length < 3:
            raise InputError(f"{context} prompt tokens leave no room for a name in {len(self.positions)} positions")
        rows = self.tokenizer(list(texts), context_length=max_length)
        ends = rows.argmax(1).tolist()
        sequences = [(row[0], *[0] * context, *row[1 : end + 1]) for row, end in zip(rows.tolist(), ends, strict=True)]
        if context:
            # Texts behind prompt tokens are class names, and are truncated earlier than in a template.
            truncated = {
                text: row for text, row, end in zip(texts, sequences, ends, strict=True) if end == max_length - 1
            }
            reason = f"they are truncated to {max_length - 2} tokens"
            check_distinct_prompts(list(truncated), list(truncated.values()), reason)
        return packing.pack_texts(sequences, self.positions.device)

    def encode(self, texts: Sequence[str]) -> torch.Tensor:
        return self(self.pack(texts))

    def word_embeddings(self, text: str) -> torch.Tensor:
        """`[tokens, width]`, without the start and end tokens: an initial value for prompts."""
        return self.embedding(
            torch.tensor(self.tokenizer.encode(text), dtype=torch.int64, device=self.positions.device)
        )

    def forward(self, texts: PackedTexts, prompts: torch.Tensor | None = None) -> torch.Tensor:
        return self.head(self.pool(self.trunk(texts, prompts), texts))

    def trunk(self, texts: PackedTexts, prompts: torch.Tensor | None = None) -> torch.Tensor:
        """The last block's input `[G, L, width]`.

        `prompts` is `[depth, context, width]`. Its first rows stand for word embeddings, and the others replace the
        same positions in the inputs of the following blocks.
        """
        tokens = self.embedding(texts.tokens)
        if prompts is not None:
            tokens = _overwrite_tokens(tokens, prompts[0], 1)
        return self._run_trunk(tokens + self.positions[texts.positions], texts.mask, prompts, 1)

    def pool(self, tokens: torch.Tensor, texts: PackedTexts, last: LastBlock | None = None) -> torch.Tensor:
        """Each text's end token `[texts, width]` after the last block, or after `last` if given."""
        ends = tokens.take_along_dim(texts.ends[:, :, None], 1)
        return (last or self.last)(tokens, ends, texts.end_mask).flatten(0, 1).index_select(0, texts.order)
