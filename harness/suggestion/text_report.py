"""What `harness suggest` prints."""

import shlex
from collections.abc import Sequence

from harness.results.markdown import escape_control_characters
from harness.suggestion.result import Suggestions


def render_suggestions(suggestions: Suggestions, compare_command: Sequence[str]) -> str:
    counts = suggestions.label_counts.values()
    labeled = (
        f"{sum(counts):,} labeled in {len(counts):,} class{'es' * (len(counts) > 1)}" if counts else "none labeled"
    )
    is_sampled = suggestions.sampled_count < suggestions.unlabeled_count - suggestions.skipped_count
    source = f" from a random sample of {suggestions.sampled_count:,}" if is_sampled else ""
    lines = [
        f"Images: {labeled}, {suggestions.unlabeled_count:,} unlabeled.",
        f"Suggested {len(suggestions.files):,}{source}, the most useful first.",
    ]
    if suggestions.skipped_count:
        lines.append(f"Empty rows in earlier tables: {suggestions.skipped_count:,}. You can still fill them in there.")
    if suggestions.replaces_table:
        lines.append(f"{suggestions.table.name} had not been filled in, so it was written again.")
    lines += [
        "",
        f"1. Look at the images in {suggestions.contact_sheet}",
        f"2. Type their classes in the column `label` of {suggestions.table}",
        "   Leave a label empty to skip an image. Save the table in that directory, as CSV or .xlsx.",
        f"3. Run: {shlex.join(compare_command)}",
    ]
    if sum(count >= 2 for count in counts) < 2:
        lines.append("   It needs at least two classes with two labels each.")
    lines.append("For more labels, run `harness suggest` again. Every round's table is read.")
    return "\n".join(map(escape_control_characters, lines))
