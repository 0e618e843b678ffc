"""Listing, validating, splitting and loading image datasets."""
