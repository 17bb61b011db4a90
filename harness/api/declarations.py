"""Values for the `compare_tags` and `sort_order` that protocols and methods declare."""

DEFAULT_SORT_ORDER = 100

# The protocol tags that the core interprets. Any other tag only matches methods to protocols.
KNOWN_CLASSES = "known_classes"
"""Only the labeled classes are predicted."""
NOVEL_CLASSES = "novel_classes"
"""The pool contains classes without labels, which the method must discover."""
OUTLIERS = "outliers"
"""The pool contains images of classes that are never predicted."""
IMBALANCED = "imbalanced"
"""Some classes are rare, so a comparison ranks by balanced accuracy."""
