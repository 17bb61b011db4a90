"""The step iterator, its checkpoints, and the metadata that a method reports."""
