"""Reads an ONNX file's metadata from the protobuf wire format, before the model is loaded.

The weights are skipped with `seek`, and a device does not need the `onnx` package.
"""

import os
from collections.abc import Iterator
from typing import BinaryIO

# For each message type: the field numbers in onnx.proto that lead to a tensor, and their types.
_TENSOR_FIELD_TYPES: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "external data"},
}
_METADATA_PROPS_FIELD = 14
_KEY_FIELD = 1
_VALUE_FIELD = 2

_VARINT_WIRE_TYPE = 0
_LENGTH_DELIMITED_WIRE_TYPE = 2
_FIXED_SIZE_BY_WIRE_TYPE = {1: 8, 5: 4}
_WIRE_TYPES = (_VARINT_WIRE_TYPE, _LENGTH_DELIMITED_WIRE_TYPE, *_FIXED_SIZE_BY_WIRE_TYPE)
_MAX_VARINT_BYTES = 10


def read_metadata(file: BinaryIO) -> dict[bytes, bytes]:
    """Return the `metadata_props` of the ONNX model in `file`.

    Raises:
        ValueError: The file is truncated or is not a protobuf message.
    """
    metadata = {}
    for field_number, field_end in iter_fields(file, _rewind_file(file)):
        if field_number == _METADATA_PROPS_FIELD:
            values = {
                number: file.read(value_end - file.tell())
                for number, value_end in iter_fields(file, field_end)
            }
            metadata[values.get(_KEY_FIELD, b"")] = values.get(_VALUE_FIELD, b"")
    return metadata


def has_external_data(file: BinaryIO) -> bool:
    """Return whether any tensor of the ONNX model in `file` is stored in another file.

    Raises:
        ValueError: The file is truncated or is not a protobuf message.
    """

    def search_message(message_type: str, message_end: int) -> bool:
        if message_type == "external data":
            return True
        field_types = _TENSOR_FIELD_TYPES[message_type]
        return any(
            search_message(field_types[field_number], field_end)
            for field_number, field_end in iter_fields(file, message_end)
            if field_number in field_types
        )

    return search_message("model", _rewind_file(file))


def _rewind_file(file: BinaryIO) -> int:
    """Seek to the start of `file`, and return its size."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


def iter_fields(file: BinaryIO, message_end: int) -> Iterator[tuple[int, int]]:
    """Yield the number and end offset of each length-delimited field, with `file` at its value."""
    while file.tell() < message_end:
        field_number, wire_type = divmod(_read_varint(file), 8)  # the type is in the low 3 bits
        if wire_type not in _WIRE_TYPES or field_number == 0:
            raise ValueError("not a protobuf message")
        if wire_type == _VARINT_WIRE_TYPE:
            _read_varint(file)
            continue
        size = _FIXED_SIZE_BY_WIRE_TYPE.get(wire_type) or _read_varint(file)
        field_end = file.tell() + size
        if field_end > message_end:
            raise ValueError("the file is truncated")
        if wire_type == _LENGTH_DELIMITED_WIRE_TYPE:
            yield field_number, field_end
        file.seek(field_end)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for byte_index in range(_MAX_VARINT_BYTES):
        byte = file.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << (7 * byte_index)
        if byte[0] < 0x80:  # the high bit marks a continuation
            return value
    raise ValueError("the file is truncated")
