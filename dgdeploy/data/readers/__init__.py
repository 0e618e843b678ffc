"""Readers that list the samples of a directory, a manifest or a new site."""
