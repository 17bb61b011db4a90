"""The shipped methods, and settings that make each run in a second."""

import tomllib
from pathlib import Path

import pytest

from harness.api import registry

BUILTIN_METHODS = {
    entry.name: entry for entry in registry.list_entries("methods") if entry.package == "fewshot-ssl-harness"
}
parametrize_methods = pytest.mark.parametrize("name", BUILTIN_METHODS)
BACKBONE = "tiny-clip:random"
# Covers every method that trains from scratch and every `finetune` depth, without the full Cartesian product.
FINETUNE_CASES = [
    ("supervised", "all"),
    ("fixmatch", "head"),
    ("freematch", "last_block"),
    ("owmatch", "last_block"),
    ("ccl", "head"),
    ("dwd", "head"),
]


def load_tiny_settings(name):
    return tomllib.loads((Path(__file__).parent / "tiny_settings" / f"{name}.toml").read_text())


def get_backbone_settings(name, finetune):
    settings = load_tiny_settings(name) | {"backbone": BACKBONE, "finetune": finetune}
    return settings | {"owmatch": {"simclr_steps": 0, "small_crops": 1}, "dwd": {"autoencoder_steps": 0}}.get(name, {})
