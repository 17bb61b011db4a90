"""Resolve an open_clip backbone's name to its architecture, activation, input size and weights file."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
from open_clip.transform import PreprocessCfg, merge_preprocess_dict

from harness.api import registry
from harness.kit.clip import weights
from harness.kit.pretrained.description import RANDOM_WEIGHTS, Description, WeightsFile
from harness.utils import files
from harness.utils.errors import InputError, build_unknown_name_error
from harness.utils.files import expand_user

QUICK_GELU_SUFFIX = "-quickgelu"
WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
RESNET_STRIDE = 32


def parse_name(name: str) -> Callable[[], Description]:
    """Validate `MODEL[@SIZE][:TAG or :FILE or :random]` or `FILE`. The returned function reads the weights."""
    model_name, _, source = name.partition(":")
    if model_name in ("hf-hub", "local-dir"):
        raise InputError(f"{model_name}: is not supported. Name the backbone as MODEL:TAG or MODEL:/path/to/weights.")
    if _is_path(name) and not find_architecture(name) and (not source or os.path.exists(name)):
        return partial(_describe_file, name, _find_file(name), None, None, named_quick_gelu=False)
    model_name, size = registry.split_image_size(model_name.replace("@336px", "-336"))
    model = _find_model(model_name)
    if model is None:
        short_names = [entry.name for entry in registry.list_entries("backbones")]
        raise build_unknown_name_error("backbone", model_name, [*short_names, *open_clip.list_models()])
    config = open_clip.get_model_config(model)
    _check_size(model, config, size)
    named_quick_gelu = model_name.lower().endswith(QUICK_GELU_SUFFIX) or config.get("quick_gelu", False)
    tags = open_clip.list_pretrained_tags_by_model(model)
    if source == RANDOM_WEIGHTS:
        return partial(_describe_model, model, size, named_quick_gelu, RANDOM_WEIGHTS, {})
    if not source and "openai" not in tags:
        choices = ", ".join([*tags, "the path of a weights file"])
        raise InputError(
            f"Say which weights of {model} to use, as in backbone={model}:WEIGHTS. Choose from: {choices}."
        )
    tag = (source or "openai").lower().replace("-", "_")
    if tag in tags:
        return partial(_describe_tag, model, size, tag)
    if _is_path(source):
        return partial(_describe_file, source, _find_file(source), model, size, named_quick_gelu)
    raise build_unknown_name_error(f"weights of {model}", source, [*tags, RANDOM_WEIGHTS])


def find_architecture(name: str) -> str | None:
    """open_clip's name for the architecture in a backbone's `name`, or `None` if it has none, as for a file alone."""
    return _find_model(name.partition(":")[0].replace("@336px", "-336").partition("@")[0])


def _is_path(text: str) -> bool:
    has_path_syntax = text.endswith(WEIGHTS_SUFFIXES) or os.path.isabs(text) or text.startswith(("~", "."))
    return has_path_syntax or os.path.exists(text)


def _find_model(model_name: str) -> str | None:
    """open_clip's name without the activation, also from OpenAI's spelling (`ViT-B/16`) and in any letter case."""
    model_name = model_name.replace("/", "-")
    models = open_clip.list_models()
    if model_name.removesuffix(QUICK_GELU_SUFFIX) in models:
        return model_name.removesuffix(QUICK_GELU_SUFFIX)
    # Only a unique match, since ViT-g-14 and ViT-G-14 could be different models.
    matches = [model for model in models if model.lower() == model_name.lower().removesuffix(QUICK_GELU_SUFFIX)]
    return matches[0] if len(matches) == 1 else None


def _check_size(model: str, config: dict[str, Any], size: int | None) -> None:
    vision_config = config.get("vision_cfg", {})
    is_resnet = isinstance(vision_config.get("layers"), list)
    stride = RESNET_STRIDE if is_resnet else vision_config.get("patch_size") or 1
    if size and size % stride:
        raise InputError(f"{model}@{size}: the image size must be a multiple of {stride}.")


def _format_model(model: str, quick_gelu: bool) -> str:
    needs_suffix = quick_gelu and not open_clip.get_model_config(model).get("quick_gelu")
    return model + QUICK_GELU_SUFFIX if needs_suffix else model


def _describe_tag(model: str, size: int | None, tag: str) -> Description:
    tag_config = open_clip.get_pretrained_cfg(model, tag)
    quick_gelu = tag_config.get("quick_gelu", False)
    path = weights.download_tag(_format_model(model, quick_gelu), tag_config)
    return _describe_model(model, size, quick_gelu, tag, tag_config, path, weights.read_state(path))


def _find_file(source: str) -> Path:
    path = expand_user(source).absolute()
    if not path.is_file():
        raise InputError(f"There is no weights file at {source}" + (": it is a directory." if path.is_dir() else "."))
    return path


def _describe_file(source: str, path: Path, model: str | None, size: int | None, named_quick_gelu: bool) -> Description:
    state = weights.read_state(path)
    is_openai = weights.is_openai_checkpoint(state)
    if model is None:
        matches = weights.find_matching_models(state)
        if not matches:
            raise InputError(f"Cannot tell which open_clip model {path.name} holds. Name it: backbone=MODEL:{source}")
        if len(matches) > 1 or not is_openai:
            raise InputError(
                f"{path.name} has the shapes of {' or '.join(matches)}, but does not tell which activation it was "
                f"trained with. Use backbone={_format_model(matches[0], True)}:{source} for QuickGELU (OpenAI's "
                f"weights, and those fine-tuned from them) or backbone={matches[0]}:{source} for GELU."
            )
        model = matches[0]
    quick_gelu = is_openai or named_quick_gelu
    tag_configs = [open_clip.get_pretrained_cfg(model, tag) for tag in open_clip.list_pretrained_tags_by_model(model)]
    warnings = []
    if not quick_gelu and any(tag_config.get("quick_gelu") for tag_config in tag_configs):
        warnings.append(
            f"{path.name} runs with GELU, as {model} does. If it derives from OpenAI's weights, name "
            f"{model}{QUICK_GELU_SUFFIX}."
        )
    # A file has no preprocessing constants, so use the most common ones among the architecture's published tags.
    candidates = [merge_preprocess_dict({}, tag_config) for tag_config in tag_configs] or [{}]
    preprocessing = max(candidates, key=candidates.count)
    return _describe_model(model, size, quick_gelu, path.name, preprocessing, path, state, warnings)


def _describe_model(
    model: str,
    size: int | None,
    quick_gelu: bool,
    source: str,
    tag_config: dict[str, Any],
    path: Path | None = None,
    state: weights.State | None = None,
    warnings: Sequence[str] = (),
) -> Description:
    config = open_clip.get_model_config(model)
    default_size = config.get("vision_cfg", {}).get("image_size", 224)
    if "vision_cfg" not in config or not isinstance(default_size, int):
        raise InputError(f"{model} cannot be a backbone: it has no image tower for square images.")
    size = size or default_size
    name = _format_model(model, quick_gelu) + (f"@{size}" if size != default_size else "") + f":{source}"
    preprocessing = merge_preprocess_dict(PreprocessCfg(), tag_config)
    interpolation, resize_mode = preprocessing["interpolation"], preprocessing["resize_mode"]
    if interpolation != "bicubic" or resize_mode == "longest":
        warnings = [
            *warnings,
            f"{name} was published with interpolation={interpolation} and resize_mode={resize_mode}. Here images are "
            "resized with bicubic interpolation, and without a border.",
        ]
    log_scale = (state or {}).get("logit_scale", config.get("init_logit_scale", math.log(1 / 0.07)))
    return Description(
        name=name,
        model=model,
        architecture=files.hash_json({key: value for key, value in config.items() if key != "quick_gelu"}),
        weights=WeightsFile.from_path(path) if path else None,
        size=size,
        mean=preprocessing["mean"],
        std=preprocessing["std"],
        squash=resize_mode == "squash",
        quick_gelu=quick_gelu,
        logit_scale=math.exp(float(log_scale)),
        warnings=tuple(warnings),
    )
