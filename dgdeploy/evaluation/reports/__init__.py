"""Rendering of results as HTML, CSV, Markdown and plots."""
