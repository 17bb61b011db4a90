"""Build the towers of an open_clip model, each without the other."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import open_clip
import torch
from open_clip.model import _build_text_tower, _build_vision_tower
from open_clip.transformer import ResidualAttentionBlock, TextTransformer, VisionTransformer
from torch import nn
from torch.overrides import TorchFunctionMode

from harness.kit.clip.tokenizing import load_tokenizer
from harness.kit.clip.towers import TextTower
from harness.kit.pretrained.backbone import isolate_construction
from harness.kit.pretrained.description import Description
from harness.utils import hardware
from harness.utils.errors import InputError

STOCK_TEXT_BATCH_SIZE = 64


class _SkipInitialization(TorchFunctionMode):
    """Random initialization takes most of the loading time, and the checkpoint overwrites it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


@contextmanager
def _prepare_construction(description: Description) -> Iterator[None]:
    with isolate_construction(), _SkipInitialization() if description.weights else nullcontext():
        try:
            yield
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"Cannot load the backbone {description.name}: {reason}") from None


def build_stock_model(description: Description, size: int | None = None) -> Any:
    """open_clip's own model with both towers: frozen, in float32, on the CPU."""
    with _prepare_construction(description):
        model = open_clip.create_model(
            description.model,
            description.weights.path if description.weights else None,
            force_quick_gelu=description.quick_gelu,
            force_image_size=size,
            pretrained_text=False,
        )
    return model.eval().requires_grad_(False)


def build_image_tower(description: Description) -> nn.Module:
    """open_clip's own image tower, for inputs of `description.size`."""
    if description.weights is None:
        return build_stock_model(description, description.size).visual
    config = open_clip.get_model_config(description.model)
    vision_config = config["vision_cfg"]
    # open_clip resizes the position embeddings of its own towers while loading, and timm does so afterwards.
    is_timm_model = "timm_model_name" in vision_config
    with _prepare_construction(description):
        overrides = {"timm_model_pretrained": False} if is_timm_model else {"image_size": description.size}
        tower = _build_vision_tower(config["embed_dim"], vision_config | overrides, description.quick_gelu)
        _load_weights(nn.ModuleDict({"visual": tower}), description.weights.path)
    if is_timm_model and description.size != vision_config.get("image_size", 224):
        tower.set_input_size(description.size)
    return tower


def build_text_encoder(description: Description, dtype: torch.dtype) -> TextTower | StockTextEncoder:
    """The fast tower if the architecture is CLIP's own, and otherwise open_clip's."""
    tokenizer, config = load_tokenizer(description.model), open_clip.get_model_config(description.model)
    if description.weights is None or "multimodal_cfg" in config:
        model = build_stock_model(description)
        del model.visual
        tower = getattr(model, "text", model)
    else:
        with _prepare_construction(description):
            text_config = config["text_cfg"] | {"hf_model_pretrained": False}
            model = tower = _build_text_tower(config["embed_dim"], text_config, description.quick_gelu)
            _load_weights(nn.ModuleDict({"text": tower}), description.weights.path)
        tower.eval().requires_grad_(False)
    if type(tokenizer) is open_clip.SimpleTokenizer and _is_standard_text_tower(tower):
        return TextTower(tower, tokenizer, dtype)
    return StockTextEncoder(model, tokenizer, dtype)


def _load_weights(model: nn.Module, path: str) -> None:
    """Load one tower's weights from the checkpoint of the whole model."""
    missing_keys, unexpected_keys = open_clip.load_checkpoint(model, path, strict=False)
    prefixes = tuple(f"{name}." for name, _ in model.named_children())
    if mismatched_keys := [*missing_keys, *(key for key in unexpected_keys if key.startswith(prefixes))]:
        raise RuntimeError(f"{len(mismatched_keys)} tensors are missing or unexpected, such as {mismatched_keys[0]}")


class StockTextEncoder(nn.Module):
    """Runs open_clip's own code. `source` is a text tower, or a model with `encode_text`."""

    def __init__(self, source: nn.Module, tokenizer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.source: Any = source
        self.tokenizer, self.dtype = tokenizer, dtype

    def encode(self, texts: Sequence[str]) -> torch.Tensor:
        device = next(self.parameters()).device
        batches = self.tokenizer(list(texts)).to(device).split(STOCK_TEXT_BATCH_SIZE)
        with hardware.autocast(device, self.dtype):
            return torch.cat([self(token_ids).float() for token_ids in batches])

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        if hasattr(self.source, "encode_text"):
            return self.source.encode_text(token_ids, normalize=False)
        return self.source(token_ids)


def has_standard_tower(model: str, kind: str) -> bool:
    """Whether the `image` or `text` tower of an architecture is CLIP's own. No weights are read or allocated."""
    config = open_clip.get_model_config(model)
    tower_config = config.get("vision_cfg" if kind == "image" else "text_cfg", {})
    if not tower_config or any(map(tower_config.get, ("timm_model_name", "hf_model_name", "hf_tokenizer_name"))):
        return False
    with torch.device("meta"), _SkipInitialization():
        if kind == "image":
            return is_standard_image_tower(_build_vision_tower(config["embed_dim"], tower_config))
        return _is_standard_text_tower(_build_text_tower(config["embed_dim"], tower_config))


def _has_standard_blocks(transformer: Any) -> bool:
    return all(
        type(block) is ResidualAttentionBlock and isinstance(block.ls_1, nn.Identity) for block in transformer.resblocks
    )


def is_standard_image_tower(tower: Any) -> bool:
    return (
        type(tower) is VisionTransformer
        and tower.pool_type == "tok"
        and tower.attn_pool is None
        and _has_standard_blocks(tower.transformer)
    )


def _is_standard_text_tower(tower: Any) -> bool:
    if type(tower) is open_clip.CLIP:
        pools_end_token = tower.text_pool_type == "argmax"
    else:
        pools_end_token = type(tower) is TextTransformer and tower.pool_type == "argmax" and tower.cls_emb is None
    return (
        pools_end_token
        and tower.attn_mask is not None
        and isinstance(tower.text_projection, nn.Parameter)
        and _has_standard_blocks(tower.transformer)
    )
