"""Map the labels that a user typed to class names."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from harness.data.readers.class_names import normalize_spaces

# Written by pandas or a spreadsheet for a missing value, or typed to say so.
MISSING_MARKERS = ("nan", "<na>", "#n/a", "unlabeled", "unlabelled")
# These are also class names, so they mark a missing value only among numbers.
NUMERIC_MISSING_MARKERS = ("na", "n/a", "null", "?", "-")
_FULLWIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_INTEGER = re.compile(r"(0|-?[1-9][0-9]*)(?:\.0+|,0)?")


def normalize_labels(labels: Iterable[str]) -> dict[str, str]:
    """Each distinct label's class name, or "" if it marks an unlabeled image."""
    counts = Counter(label for label in labels if label)
    missing = _find_missing_markers(set(counts))
    names = {label: _strip_zero_fraction(label) for label in counts if label not in missing}
    if not missing and len(set(names.values())) == len(names):
        # Fingerprints cover class names, so a column that needs no repair keeps its spelling.
        names = {label: label for label in names}
    spellings = merge_spellings(Counter(names[label] for label in counts.elements() if label in names))
    return {"": ""} | dict.fromkeys(missing, "") | {label: spellings[name] for label, name in names.items()}


def merge_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Map names that differ only in case, spacing, width or a final period to their most frequent spelling."""
    preferred_spellings = {
        fold_label(name): name
        for name in sorted(counts, key=lambda name: (counts[name], -len(name), name.isascii(), name))
    }
    return {name: preferred_spellings[fold_label(name)] for name in counts}


def fold_label(label: str) -> str:
    """A comparison key. Single letters keep their case, since `a` and `A` are two classes in an alphabet."""
    text = " ".join(normalize_spaces(label).translate(_FULLWIDTH_TO_ASCII).split())
    return re.sub(r"((?:[^\W\d_]-)?[^\W\d_]{2,})(?:\.$)?", lambda word: word[1].lower(), text)


def _strip_zero_fraction(label: str) -> str:
    return match[1] if (match := _INTEGER.fullmatch(label)) else label


def _find_missing_markers(labels: set[str]) -> set[str]:
    missing = {label for label in labels if label.lower() in MISSING_MARKERS}
    optional = {label for label in labels if label.lower() in NUMERIC_MISSING_MARKERS}
    minus_ones = {label for label in labels if _strip_zero_fraction(label) == "-1"}
    classes = {_strip_zero_fraction(label) for label in labels - missing - optional - minus_ones}
    if len(classes) >= 2 and all(map(_INTEGER.fullmatch, classes)):
        missing |= optional
    elif optional and "none" in map(str.lower, classes):
        # A program writes one marker. Beside `NA` and `None`, `nan` is one more name.
        missing = {label for label in missing if label.lower() != "nan"}
    # -1 is a class in {-1, 1}, and on a scale with other negative values.
    if len(classes) >= 2 and not any(re.match(r"-\d", name) for name in classes):
        missing |= minus_ones
    return missing
