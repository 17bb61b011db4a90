"""Named sets of prompt templates, and the check that every class has its own prompt."""

from collections.abc import Hashable, Sequence
from typing import Any

from harness.utils.errors import InputError

# OpenAI's selection of seven, from the 80 that it wrote for ImageNet.
OPENAI_TEMPLATES = (
    "itap of a {}.",
    "a bad photo of the {}.",
    "a origami {}.",
    "a photo of the large {}.",
    "a {} in a video game.",
    "art of the {}.",
    "a photo of the small {}.",
)
TEMPLATE_SETS = {"openai7": OPENAI_TEMPLATES}


def shorten_templates(key: str, value: Any) -> Any:
    """The name of the set that the setting `more_templates` holds. Any other value is returned unchanged."""
    names = (name for name, templates in TEMPLATE_SETS.items() if value == list(templates))
    return next(names, value) if key == "more_templates" else value


def check_distinct_prompts(names: Sequence[str], prompts: Sequence[Hashable], reason: str) -> None:
    """`prompts[i]` is what a text encoder receives for `names[i]`."""
    first_indices: dict[Hashable, int] = {}
    for index, prompt in enumerate(prompts):
        if (first_index := first_indices.setdefault(prompt, index)) != index:
            raise InputError(
                f"The classes named {names[first_index]!r} and {names[index]!r} have the same prompt: {reason}. "
                "Give them short, distinct names with --names FILE."
            )
