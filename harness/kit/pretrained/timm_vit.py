"""Split a timm vision transformer, such as DINOv2 or SigLIP's image tower, before its last block."""

from typing import Any

import torch
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer, global_pool_nlc
from torch import Tensor, nn

from harness.kit.pretrained.attention import compute_pooled_attention
from harness.kit.pretrained.modules import disable_autocast


def find_transformer(encoder: nn.Module) -> Any:
    """The `VisionTransformer` that `encoder` is, or that it wraps as open_clip's `trunk`; otherwise `None`."""
    transformer: Any = getattr(encoder, "trunk", encoder)
    return transformer if type(transformer) is VisionTransformer and len(transformer.blocks) > 1 else None


def cast_trunk(transformer: Any, dtype: torch.dtype) -> None:
    """Store the frozen blocks' matrices in `dtype`. Autocast would otherwise convert them for every batch."""
    for module in transformer.blocks[:-1].modules():
        if type(module) is nn.Linear:
            module.to(dtype)


class TimmTrunk(nn.Module):
    """Normalized images to the last block's input tokens."""

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, inputs: Tensor) -> Tensor:
        [tokens] = self.transformer.forward_intermediates(
            inputs, [-2], return_prefix_tokens=True, stop_early=True, output_fmt="NLC", intermediates_only=True
        )
        return torch.cat(tokens[::-1], 1) if self.transformer.num_prefix_tokens else tokens


class TimmLastBlock(nn.Module):
    """The last block, the final norm and the pooling: tokens to float32 features."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        transformer = find_transformer(encoder)
        self.block, self.norm, self.attention_pool = transformer.blocks[-1], transformer.norm, transformer.attn_pool
        self.pool_type = transformer.global_pool
        self.first_pooled_index = 0 if transformer.pool_include_prefix else transformer.num_prefix_tokens
        self.head = nn.Sequential(transformer.fc_norm, transformer.head)
        if encoder is not transformer:
            self.head.append(encoder.head)
        self.class_token_only = self.pool_type == "token" and _has_standard_attention(self.block)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.float()
        if self.class_token_only:
            with disable_autocast(tokens.device):
                return self.head(self.norm(self._compute_class_token(tokens)))
        tokens = self.norm(self.block(tokens))
        if self.attention_pool is None:
            return self.head(global_pool_nlc(tokens, self.pool_type, self.first_pooled_index)).float()
        return self.head(self.attention_pool(tokens[:, self.first_pooled_index :])).float()

    def _compute_class_token(self, tokens: Tensor) -> Tensor:
        block, normalized = self.block, self.block.norm1(tokens)
        attended = compute_pooled_attention(block.attn.qkv, block.attn.num_heads, normalized, normalized[:, :1])
        class_token = tokens[:, 0] + block.ls1(block.attn.proj(attended[:, 0]))
        return class_token + block.ls2(block.mlp(block.norm2(class_token)))


def _has_standard_attention(block: Any) -> bool:
    if type(block) is not Block or type(attention := block.attn) is not Attention:
        return False
    has_no_norms = all(isinstance(norm, nn.Identity) for norm in (attention.q_norm, attention.k_norm, attention.norm))
    return has_no_norms and attention.gate is None and attention.qkv.bias is not None
