from enum import StrEnum
from typing import Any

lazy from tabulate import tabulate

from harness.cli import options
from harness.utils.logging import logger
lazy from harness.api import registry
lazy from harness.api.settings import Advantages


class Kind(StrEnum):
    methods = "methods"
    protocols = "protocols"
    benchmarks = "benchmarks"
    datasets = "datasets"
    backbones = "backbones"
    trackers = "trackers"


def list_entries(kind: Kind, as_json: options.Json = False) -> None:
    """List what is installed, and its packages."""
    entries = registry.list_entries(kind.value)
    rows = [{"name": entry.name, **_get_details(kind, entry), "package": entry.package} for entry in entries]
    if as_json:
        options.print_json(rows)
        return

    for row in rows:
        if advantages := row.get("advantages"):
            row["advantages"] = ", ".join(Advantages(**advantages).describe()) or "none"
        if "settings" in row:
            row["settings"] = " ".join(f"{key}={_abbreviate(value)}" for key, value in row["settings"].items())
            row["fingerprints"] = "pinned" if row["fingerprints"] else "unpinned"
        if kind == Kind.backbones:
            row["parameters"] = f"{row['parameters'] / 1e6:.3g}M" if row["parameters"] else ""
            row["text_encoder"] = "yes" if row["text_encoder"] else "no"
    print(tabulate(rows, headers="keys", disable_numparse=True))


def _get_details(kind: Kind, entry: registry.Entry) -> dict[str, Any]:
    item = entry.item
    if kind == Kind.benchmarks:
        return item.model_dump(mode="json", include={"protocol", "data", "settings", "fingerprints"})
    if kind == Kind.backbones:
        return {
            "parameters": item.parameter_count,
            "image_size": item.image_size,
            "license": item.license,
            "text_encoder": item.has_text_encoder,
            "summary": entry.summary,
        }
    if kind != Kind.methods:
        return {"summary": entry.summary}
    try:
        advantages = (item() if isinstance(item, type) else item).advantages.model_dump(mode="json")
    except Exception as error:
        logger.warning(f"The method {entry.name!r} of the package {entry.package} cannot be built: {error}")
        advantages = None
    return {"summary": entry.summary, "advantages": advantages}


def _abbreviate(value: object) -> object:
    return f"[{len(value)} classes]" if isinstance(value, list) else value
