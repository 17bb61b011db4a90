"""The four approaches, by whether a method uses unlabeled data and a pre-trained model."""

LABELS_ONLY = "Labels only"
UNLABELED_DATA = "Unlabeled data"
PRETRAINED_MODEL = "Pre-trained model"
BOTH = "Both"

APPROACHES = {
    (False, False): LABELS_ONLY,
    (True, False): UNLABELED_DATA,
    (False, True): PRETRAINED_MODEL,
    (True, True): BOTH,
}
"""Keyed by `(uses_unlabeled_data, is_pretrained)`."""
