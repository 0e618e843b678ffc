"""The format version check that model cards, runs, bundles and recipes share."""

from pathlib import Path

import msgspec

from dgdeploy.errors import DgdeployError


class _VersionedDocument(msgspec.Struct):
    format: int = 1


def decode_format_version(content: bytes) -> int:
    """Return the `format` key of a JSON object, or 1 if the key is absent.

    No other key is validated, so this also reads a document with a newer schema.

    Raises:
        msgspec.DecodeError: `content` is not a JSON object, or `format` is not an integer.
    """
    return msgspec.json.decode(content, type=_VersionedDocument).format


def check_format_version(version: int, supported: int, source: Path | str) -> None:
    """Reject a document that a later release wrote.

    Args:
        version: The format version that the document states.
        supported: The highest format version that this release reads.
        source: The document's path or description, for the error message.

    Raises:
        DgdeployError: `version` is greater than `supported`.
    """
    if version > supported:
        raise DgdeployError(
            f"{source} has format {version}, and this dgdeploy reads up to {supported}. "
            "Upgrade dgdeploy."
        )
