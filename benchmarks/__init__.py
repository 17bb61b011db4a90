"""Timings of the harness and of baseline implementations of the same work. See README.md in this directory."""
