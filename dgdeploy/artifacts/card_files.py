"""A model card as plain files, for a runtime that cannot read an ONNX file's metadata."""

from pathlib import Path

import msgspec

from dgdeploy.runtime.card import ModelCard


def write_card_files(directory: Path, card: ModelCard) -> None:
    """Write `labels.txt`, with one line for each class, and `card.json`, with the exact names."""
    (directory / "labels.txt").write_bytes(card.format_labels().encode())
    (directory / "card.json").write_bytes(msgspec.json.format(msgspec.json.encode(card)))
