"""The type of a setting that names a backbone."""

from typing import Annotated

from pydantic import AfterValidator, PlainSerializer, StringConstraints

from harness.api.registry import expand_backbone_name, find_backbone
from harness.api.settings import BackboneSetting
from harness.utils.errors import InputError

DEFAULT_BACKBONE = "ViT-B-16-quickgelu:openai"
TIMM_PREFIX = "timm/"


def is_open_clip_name(name: str) -> bool:
    """Whether `name` is left to open_clip: it names neither a timm model nor a plugin's own class."""
    name = expand_backbone_name(name)
    return not name.startswith(TIMM_PREFIX) and find_backbone(name) is None


def _validate_name(name: str) -> str:
    try:
        return expand_backbone_name(name)
    except InputError as error:
        raise ValueError(str(error)) from None


# pydantic does not validate defaults, so the serializer expands short names too.
BackboneName = Annotated[
    str,
    StringConstraints(min_length=1),
    AfterValidator(_validate_name),
    PlainSerializer(expand_backbone_name),
    BackboneSetting(),
]
