"""Defaults that `harness suggest --help` shows, in a module that imports nothing."""

DEFAULT_COUNT = 50
MAX_COUNT = 5_000
DEFAULT_BACKBONE = "dinov2-base@168"
