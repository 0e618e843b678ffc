"""File system and progress helpers."""
