"""Class names that a CLIP model cannot read, or cannot tell apart."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import torch

from harness.api import registry
from harness.api.method import Task
from harness.api.prompts import check_distinct_prompts
from harness.kit.feature_cache import cached_features
from harness.kit.pretrained.description import Description
from harness.training_loop.run_metadata import warn
from harness.utils import files
lazy from harness.kit.clip.tokenizing import load_tokenizer

_MULTILINGUAL_MODEL = re.compile(r"xlm|nllb|mt5|i18n|siglip2|worldwide", re.IGNORECASE)


def check_tokens(description: Description, task: Task) -> None:
    """Reject two classes whose prompts have equal tokens, and warn of non-Latin names for an English-only model."""
    short_name = registry.shorten_backbone_name(description.name)
    reason = f"{short_name} reads them as the same tokens, after normalizing and truncating the text"
    check_distinct_prompts(task.class_names, [row.tobytes() for row in _tokenize(description, task.prompts)], reason)
    non_latin_names = [name for name in task.class_names if _is_non_latin(name)]
    if non_latin_names and not _MULTILINGUAL_MODEL.search(description.model):
        warn(
            f"The text encoder of {short_name} is English-only, and cannot read {len(non_latin_names)} of the "
            f"class names, such as {non_latin_names[0]!r}. Give English names with --names FILE, or use the "
            "multilingual backbone siglip2-base."
        )


def _tokenize(description: Description, texts: Sequence[str]) -> np.ndarray:
    """Cached, so that a run on cached features need not import open_clip."""

    def encode(indices: np.ndarray) -> torch.Tensor:
        return load_tokenizer(description.model)([texts[index] for index in indices]).float()

    ids = np.array([list(bytes.fromhex(files.hash_json(text))) for text in texts], np.uint8)
    key = {"tokens": description.model, "architecture": description.architecture}
    return cached_features(key, ids, encode, batch_size=len(texts), title="tokenizing").numpy()


def _is_non_latin(name: str) -> bool:
    letters = [character for character in unicodedata.normalize("NFKC", name) if character.isalpha()]
    return 2 * sum(unicodedata.name(letter, "").startswith("LATIN") for letter in letters) < len(letters)
