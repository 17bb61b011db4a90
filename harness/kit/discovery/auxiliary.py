"""The frozen image-text model that the setting `auxiliary_model` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from harness.kit.backbones import Backbone, check_backbone_name, load_backbone, require_text_encoder
from harness.utils.errors import HarnessError
from harness.utils.files import expand_user

VIT_H = "ViT-H-14:laion2b_s32b_b79k"
SAME_AS_BACKBONE = "backbone"


class AuxiliaryModel:
    """The model that `setting` names. The value `backbone` stands for `text_backbone`."""

    def __init__(self, setting: str, text_backbone: str) -> None:
        self._name = text_backbone if setting == SAME_AS_BACKBONE else setting

    @property
    def record_name(self) -> str:
        """For `Advantages.auxiliary_models`: the name without the directory of a weights file."""
        return ":".join(Path(part).name if expand_user(part).is_file() else part for part in self._name.split(":", 1))

    def check_name(self) -> None:
        """Raise `InputError` for an unknown model or one without a text encoder. Nothing is downloaded."""
        require_text_encoder(self._name, "auxiliary_model")
        with _add_error_context():
            check_backbone_name(self._name)

    def load(self, device: torch.device) -> Backbone:
        with _add_error_context():
            return load_backbone(self._name, device)


@contextmanager
def _add_error_context() -> Iterator[None]:
    try:
        yield
    except HarnessError as error:
        reason = str(error).replace("backbone=", "auxiliary_model=")
        raise type(error)(
            f"The auxiliary model cannot be loaded (--set auxiliary_model=backbone needs no other model). {reason}"
        ) from None
