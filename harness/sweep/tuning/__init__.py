"""Searching a method's settings on validation images: what `harness tune` does."""
