"""The tokenizer of an open_clip model."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import open_clip
import torch
from open_clip.tokenizer import get_clean_fn
lazy import tokenizers

from harness.kit.pretrained.downloads import download_file
from harness.utils.errors import InputError, report_download_failure

DOWNLOAD_HINT = "Check the network connection, and run the command again."


@lru_cache(2)
def load_tokenizer(model: str) -> Any:
    """A function from texts to int64 `[N, context_length]`. Any but CLIP's original one is downloaded on first use."""
    title = f"the tokenizer of {model}"
    config = open_clip.get_model_config(model).get("text_cfg", {})
    if "SigLIP2" in (repository := config.get("hf_tokenizer_name", "")):
        path = download_file(repository, ["tokenizer.json"], title=title, hint=DOWNLOAD_HINT)
        return Siglip2Tokenizer(str(path), config["context_length"])
    with report_download_failure(title, DOWNLOAD_HINT):
        try:
            return open_clip.get_tokenizer(model)
        except ImportError as error:
            raise InputError(f"Cannot load {title}: {' '.join(str(error).split())}") from None


class Siglip2Tokenizer:
    """open_clip loads this tokenizer through `transformers`, which fails on a repository without `config.json`."""

    def __init__(self, path: str, context_length: int) -> None:
        self.tokenizer, self.context_length = tokenizers.Tokenizer.from_file(path).compile(), context_length

    def __call__(self, texts: Sequence[str]) -> torch.Tensor:
        rows = torch.zeros(len(texts), self.context_length, dtype=torch.int64)  # The padding token is 0.
        for row, text in zip(rows, texts, strict=True):
            *token_ids, end_token_id = self.tokenizer.encode(get_clean_fn("canonicalize")(text)).ids
            token_ids = [*token_ids[: self.context_length - 1], end_token_id]
            row[: len(token_ids)] = torch.tensor(token_ids)
        return rows
