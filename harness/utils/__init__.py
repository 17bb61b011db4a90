"""Errors, files, logging and hardware. Imports nothing else from `harness`."""
