"""Transformer blocks that compute what open_clip's do, with less work. The residual stream stays in float32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from harness.kit.pretrained.attention import compute_pooled_attention
from harness.kit.pretrained.int8 import quantize_blocks
from harness.kit.pretrained.modules import disable_autocast

QUICK_GELU_SLOPE = 1.702


def build_frozen_linear(
    weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype = torch.float32
) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.to(dtype).contiguous(), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.to(dtype), requires_grad=False)
    return layer


def convert_layer_norm(source: nn.Module) -> nn.Module:
    """torch's own class instead of open_clip's, so that a copy can be saved and loaded without open_clip."""
    if not isinstance(source, nn.LayerNorm):
        return source
    norm = nn.LayerNorm(source.weight.shape, source.eps, device="meta")
    norm.weight, norm.bias = source.weight, source.bias
    return norm


def _is_quick_gelu(activation: nn.Module) -> bool:
    return type(activation).__name__ == "QuickGELU"


class Block(nn.Module):
    """A frozen block whose matrices are stored in `dtype`."""

    def __init__(self, source: Any, dtype: torch.dtype) -> None:
        super().__init__()
        attention, mlp = source.attn, source.mlp
        self.heads, self.dtype, self.is_quantized = attention.num_heads, dtype, False
        self.attention_norm, self.mlp_norm = convert_layer_norm(source.ln_1), convert_layer_norm(source.ln_2)
        self.qkv = build_frozen_linear(attention.in_proj_weight, attention.in_proj_bias, dtype)
        self.out = build_frozen_linear(attention.out_proj.weight, attention.out_proj.bias, dtype)
        # x·sigmoid(ax) = silu(ax)/a. With a folded into the weights, three passes over the widest tensor become one.
        slope, activation = (QUICK_GELU_SLOPE, nn.SiLU(inplace=True)) if _is_quick_gelu(mlp.gelu) else (1, mlp.gelu)
        self.mlp = nn.Sequential(
            build_frozen_linear(mlp.c_fc.weight * slope, mlp.c_fc.bias * slope, dtype),
            activation,
            build_frozen_linear(mlp.c_proj.weight / slope, mlp.c_proj.bias, dtype),
        )

    def forward(
        self, tokens: torch.Tensor, mask: torch.Tensor | None = None, shared: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`tokens` is float32 `[N, L, W]`; `mask` is `[N, 1, L, L]`, true where a token may attend.

        `shared` is `[P, W]`: further tokens that every sequence attends to, and whose own outputs are not computed.
        """
        with disable_autocast(tokens.device):
            query, key, value = self._project(tokens)
            if shared is not None:
                _, keys, values = (part.expand(len(tokens), -1, -1, -1) for part in self._project(shared[None]))
                key, value = torch.cat([key, keys], 2), torch.cat([value, values], 2)
            attend = F.scaled_dot_product_attention if self.is_quantized else _attend
            mixed = attend(query, key, value, mask)
            tokens = tokens + self.out(mixed.transpose(1, 2).flatten(2))
            return tokens + self.mlp(self.mlp_norm(tokens).to(self.dtype))

    def quantize(self, device: torch.device) -> None:
        """Replace the float32 matrices with int8 ones for `device`. The block then passes no gradient."""
        quantize_blocks(self, device)
        self.is_quantized = True

    def _project(self, tokens: torch.Tensor) -> list[torch.Tensor]:
        """Queries, keys and values, each `[N, heads, L, W / heads]`."""
        qkv = self.qkv(self.attention_norm(tokens).to(self.dtype)).unflatten(-1, (3, self.heads, -1))
        return [part.transpose(1, 2) for part in qkv.unbind(2)]


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if mask is None and query.device.type == "cpu":
        # At an image's few hundred tokens, the CPU's fused kernel takes twice as long as these products in bf16.
        return ((query * query.shape[-1] ** -0.5) @ key.mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value, mask)


class LastBlock(nn.Module):
    """A tower's last block, computed only for the tokens that are pooled.

    Its weights are the checkpoint's own, in float32, so a copy can be trained and kept on a method.
    """

    def __init__(self, source: Any) -> None:
        super().__init__()
        attention, mlp = source.attn, source.mlp
        self.heads = attention.num_heads
        self.quick_gelu = _is_quick_gelu(mlp.gelu)
        self.attention_norm, self.mlp_norm = convert_layer_norm(source.ln_1), convert_layer_norm(source.ln_2)
        self.qkv = build_frozen_linear(attention.in_proj_weight, attention.in_proj_bias)
        self.out = build_frozen_linear(attention.out_proj.weight, attention.out_proj.bias)
        self.expand = build_frozen_linear(mlp.c_fc.weight, mlp.c_fc.bias)
        self.activation = nn.Identity() if self.quick_gelu else mlp.gelu
        self.contract = build_frozen_linear(mlp.c_proj.weight, mlp.c_proj.bias)

    def forward(self, tokens: torch.Tensor, pooled: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """The outputs `[N, Q, W]` at `pooled`, which are Q of the `tokens` `[N, L, W]`. `mask` is `[N, Q, L]`."""
        with disable_autocast(tokens.device):
            pooled = pooled.float()
            keys, queries = self.attention_norm(tokens.float()), self.attention_norm(pooled)
            pooled = pooled + self.out(compute_pooled_attention(self.qkv, self.heads, keys, queries, mask))
            hidden = self.expand(self.mlp_norm(pooled))
            hidden = hidden * torch.sigmoid(QUICK_GELU_SLOPE * hidden) if self.quick_gelu else self.activation(hidden)
            return pooled + self.contract(hidden)


class Head(nn.Module):
    """The final norm and the projection into the shared space, in float32."""

    def __init__(self, norm: nn.Module, projection: torch.Tensor) -> None:
        super().__init__()
        self.norm = convert_layer_norm(norm)
        self.projection = build_frozen_linear(projection.T, None)

    def forward(self, pooled: torch.Tensor) -> torch.Tensor:
        with disable_autocast(pooled.device):
            return self.projection(self.norm(pooled))
