"""Whether anyone can install the code that a leaderboard's record ran."""

from collections.abc import Iterator

from harness.results.package_source import format_reinstall_command
from harness.results.record import Record
from harness.runner.benchmark_lookup import is_registered
from harness.utils.files import DISTRIBUTION_NAME

_EXAMPLE_REQUIREMENT = "git+https://HOST/OWNER/REPOSITORY"


def find_source_errors(record: Record) -> Iterator[str]:
    """Call it within `registry.exclude_plugins`."""
    has_method_source = any("method" in source.provides for source in record.sources)
    if is_registered("methods", record.method):
        if has_method_source or record.package != DISTRIBUTION_NAME:
            yield f"{record.method} is the name of a shipped method, but it ran other code; rename the method"
        # `weights` has the full name of an open_clip or timm model, and the short name of a plugin's class.
        backbone = record.settings.get("backbone")
        is_short_name = isinstance(backbone, str) and backbone in record.weights and not set(backbone) & set(":/#")
        if is_short_name and not any("backbone" in source.provides for source in record.sources):
            yield f"it names no public source for the backbone {backbone}. Install it by URL, and evaluate again"
    elif record.package == DISTRIBUTION_NAME:
        yield f"it claims that {record.method} ships with the harness, which has no such method"
    elif not has_method_source:
        yield (
            f"it names no public source for the method {record.method}. Make it a plugin (`harness new-plugin`), "
            f"push that to a public repository, run `pip install {_EXAMPLE_REQUIREMENT}`, and evaluate it by name"
        )
    for source in record.sources:
        if not source.requirement:
            command = format_reinstall_command(source.package, _EXAMPLE_REQUIREMENT)
            # Only `origin` makes the new run differ from the finished one, and it does not cover a fixed backbone.
            suffix = " with a new --results directory" * (source.provides == ("fixed_backbone",))
            yield (
                f"it names no public source for the package {source.package}, which was local, private or modified. "
                f"Push it to a public repository, run `{command}`, and evaluate again{suffix}"
            )


def has_public_sources(record: Record) -> bool:
    has_method = record.package == DISTRIBUTION_NAME or any("method" in source.provides for source in record.sources)
    return has_method and all(source.requirement for source in record.sources)
