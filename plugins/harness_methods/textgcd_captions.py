"""TextGCD's captions: retrieval from a lexicon, typos for augmentation, and their tokens for the last text block."""

import csv
import io
import random
import string
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import harness
from harness.kit.backbones import Backbone
from harness.kit.clip import Clip
from harness.kit.discovery.text_files import read_text

TAG_PREFIX = "a photo of a "
# The words before a caption's entries, in order of decreasing similarity.
TAG_QUALIFIERS = ("most likely", "probably", "perhaps")
ATTRIBUTE_QUALIFIERS = ("Likely", "Perhaps", "Could be")
RETRIEVAL_BATCH_SIZE = 1024


def read_lexicon(path: Path, setting: str) -> list[str]:
    """The lines of a text file, or the first column of a `.csv` file. Blank entries are skipped."""
    text = read_text(path, setting)
    try:
        lines = [row[0] for row in csv.reader(io.StringIO(text)) if row] if path.suffix == ".csv" else text.splitlines()
    except csv.Error as error:
        raise harness.InputError(f"Cannot read {setting}={path}: {error}.") from None
    if not (entries := [line.strip() for line in lines if line.strip()]):
        raise harness.InputError(f"{setting}={path} has no entries.")
    return entries


def find_nearest_texts(model: Backbone, image_features: Tensor, texts: Sequence[str], count: int) -> list[list[int]]:
    """For each image, the indices of up to `count` texts, nearest first."""
    text_features = model.text_features(texts)
    batches = image_features.split(RETRIEVAL_BATCH_SIZE)
    return torch.cat([(batch @ text_features.T).topk(min(count, len(texts))).indices for batch in batches]).tolist()


def format_caption(opening: str, tags: Sequence[str], attributes: Sequence[str]) -> str:
    tag_phrases = [f"{qualifier} {tag}" for qualifier, tag in zip(TAG_QUALIFIERS, tags, strict=False)]
    sentences = [f"{qualifier} {text}" for qualifier, text in zip(ATTRIBUTE_QUALIFIERS, attributes, strict=False)]
    return ". ".join([", ".join([opening, *tag_phrases]), *sentences]) + "."


def add_typos(text: str, probability: float) -> str:
    """With `probability` per word, replace or delete an inner letter, or insert one. Uses the `random` module."""
    return " ".join(
        _add_typo(word) if random.random() < probability and len(word) > 2 else word for word in text.split()
    )


def _add_typo(word: str) -> str:
    index, letter = random.randrange(1, len(word) - 1), random.choice(string.ascii_lowercase)
    return word[:index] + random.choice([letter, "", letter + word[index]]) + word[index + 1 :]


@torch.no_grad()
def encode_text_tokens(model: Clip, texts: Sequence[str]) -> Tensor:
    """The last text block's input `[len(texts), context_length, W]`, padded with rows of zeros.

    Tokens are reversed, so that the pooled end token comes first. The block's pooled output ignores their order.
    """
    tower = model.text_tower
    packed = tower.pack(texts)
    context_length, group_length = len(tower.positions), packed.tokens.shape[1]
    # Within a packed group, a text's tokens are those that its end token attends to, and the end token is the last.
    token_mask = packed.end_mask.flatten(0, 1)[packed.order]
    one_based_indices = token_mask * torch.arange(1, group_length + 1, device=model.device)
    selected = one_based_indices.topk(min(context_length, group_length))
    group_indices = packed.order // packed.ends.shape[1]
    tokens = tower.trunk(packed)[group_indices[:, None], selected.indices] * (selected.values > 0)[:, :, None]
    return F.pad(tokens, (0, 0, 0, context_length - tokens.shape[1]))
