"""Self-attention for a transformer's last block, where only a few tokens' outputs are used."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def compute_pooled_attention(
    qkv: nn.Linear, head_count: int, tokens: Tensor, pooled: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Attention from `pooled` `[N, Q, W]` to `tokens` `[N, L, W]`, before the output projection. `mask` is `[N, Q, L]`.

    The key and value matrices are applied to the Q queries instead of the L tokens: q·(Kx) = (Kᵀq)·x, and
    Σ p(Vx) = V(Σ px). The key bias adds a constant to a query's scores, which the softmax cancels.
    """
    query_weight, key_weight, value_weight = qkv.weight.chunk(3)
    query_bias, _, value_bias = qkv.bias.chunk(3)
    head_shape = (head_count, -1)
    queries = F.linear(pooled, query_weight, query_bias).unflatten(-1, head_shape)
    queries = torch.einsum("nqhd,hdw->nqhw", queries * queries.shape[-1] ** -0.5, key_weight.unflatten(0, head_shape))
    scores = torch.einsum("nqhw,nlw->nqhl", queries, tokens)
    if mask is not None:
        scores = scores.masked_fill(~mask[:, :, None], -torch.inf)
    attended = torch.einsum("nqhl,nlw->nqhw", scores.softmax(-1), tokens)
    return torch.einsum("nqhw,hdw->nqhd", attended, value_weight.unflatten(0, head_shape)).flatten(2) + value_bias
