"""Structured pruning and input size search: all of `shrink`."""
