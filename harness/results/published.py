"""Figures quoted from papers. They are data with a source, and are never ranked."""

import re
import tomllib
from pathlib import Path

from harness.api.settings import Config, validate_settings
from harness.utils.errors import InputError

FILE_NAME = "published.toml"
_NUMBER = r"\s*(-?\d+(?:\.\d+)?)\s*"


class QuotedResult(Config):
    protocol: str
    method: str
    source: str
    note: str = ""
    metric: str | None = None
    """What the figures measure, if not the benchmark's headline."""
    figures: dict[str, str]
    """By benchmark, as the source prints them."""

    def describe_source(self) -> str:
        return "; ".join(filter(None, [self.source, self.note]))


def parse_figure(figure: str) -> tuple[float | str, float | None]:
    """The mean and the deviation of a figure such as `86.19 ± 3.37`. Any other text is returned as the mean."""
    if not (match := re.fullmatch(f"{_NUMBER}(?:±{_NUMBER})?", figure)):
        return figure, None
    return float(match[1]), float(match[2]) if match[2] else None


def read_quoted_results(path: Path) -> list[QuotedResult]:
    if not path.exists():
        return []
    try:
        tables = tomllib.loads(path.read_text("utf-8")).get("quoted", [])
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path.name} is not valid TOML: {error}") from None
    return [validate_settings(QuotedResult, table, path.name) for table in tables]
