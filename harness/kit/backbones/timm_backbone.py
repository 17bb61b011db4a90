"""Backbones named `timm/MODEL[.TAG][@SIZE][:FILE or :random]`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
lazy import timm

from harness.api.registry import split_image_size
from harness.kit.pretrained.backbone import Backbone
from harness.kit.pretrained.description import RANDOM_WEIGHTS, Description, WeightsFile
from harness.kit.pretrained.downloads import download_weights
from harness.kit.pretrained.names import TIMM_PREFIX
from harness.utils.errors import InputError, build_unknown_name_error
from harness.utils.files import expand_user

WEIGHTS_FILENAME = "model.safetensors"


class TimmBackbone(Backbone):
    """Its features are the input of the model's classifier."""

    def build_image_encoder(self) -> nn.Module:
        overlay = {"file": str(self.weights_path), "custom_load": False, "input_size": (3, self.size, self.size)}
        try:
            # Built with its classifier, because only then does timm reject a file that lacks some of the weights.
            model = timm.create_model(
                self.description.model, self.weights_path is not None, pretrained_cfg_overlay=overlay
            )
        except Exception as error:  # Unpickling a damaged file can raise anything.
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"Cannot load the backbone {self.name}: {reason}") from None
        model.reset_classifier(0)
        # A saved model stores these attributes, and must not contain an absolute path.
        model.pretrained_cfg = model.default_cfg = model.pretrained_cfg | {"file": None}
        return model

    @property
    def _model_key(self) -> dict[str, Any]:
        return super()._model_key | {"crop_fraction": self.description.crop_fraction}


def parse_timm_name(name: str) -> Callable[[], Description]:
    """Validate `name` without any download. The returned function fetches and describes the weights."""
    sized_model, _, source = name.partition(":")
    model, size = split_image_size(sized_model)
    model = model.removeprefix(TIMM_PREFIX)
    tagged_models = timm.list_pretrained()
    if model not in tagged_models:
        if "." in model or not timm.is_model_pretrained(model):
            raise _create_unknown_model_error(model, tagged_models)
        model = f"{model}.{timm.models.get_pretrained_cfg(model).tag}"
    channel_count, height, width = timm.models.get_pretrained_cfg(model).input_size
    if channel_count != 3 or height != width:
        raise InputError(f"timm/{model} cannot be a backbone: it does not take square RGB images.")
    if source not in ("", RANDOM_WEIGHTS) and not expand_user(source).is_file():
        raise InputError(f"There is no weights file at {source}.")
    return partial(_describe_model, model, size or height, source)


def _create_unknown_model_error(model: str, tagged_models: list[str]) -> InputError:
    error = build_unknown_name_error("timm model", model, tagged_models)
    if "Did you mean" in str(error):
        return error
    return InputError(f"Unknown timm model {model!r}. timm.list_pretrained() gives all {len(tagged_models)} names.")


def _describe_model(model: str, size: int, source: str) -> Description:
    config = timm.models.get_pretrained_cfg(model)
    name = f"{TIMM_PREFIX}{model}" + (f"@{size}" if size != config.input_size[-1] else "")
    if source:
        path = None if source == RANDOM_WEIGHTS else expand_user(source)
        name += f":{expand_user(source).name}"
    elif config.hf_hub_id:
        path = download_weights(config.hf_hub_id, [WEIGHTS_FILENAME], name)
    else:
        raise InputError(
            f"{name} is not on Hugging Face. Get its weights from {config.url}, and pass "
            f"--set backbone={name}:/path/to/the/file"
        )
    warnings = []
    if config.interpolation != "bicubic" or config.crop_mode == "border" or config.crop_pct > 1:
        warnings.append(
            f"{name} was published with interpolation={config.interpolation}, crop_mode={config.crop_mode} and "
            f"crop_pct={config.crop_pct}. Here images are resized with bicubic interpolation, and without a border."
        )
    return Description(
        name=name,
        model=model,
        architecture=f"{TIMM_PREFIX}{model}" + ("" if path else f", initialized by timm {timm.__version__}"),
        weights=WeightsFile.from_path(path) if path else None,
        size=size,
        mean=config.mean,
        std=config.std,
        squash=config.crop_mode == "squash",
        crop_fraction=config.crop_pct,
        warnings=tuple(warnings),
    )
