"""Splits an ONNX model at its global pooling node, in the protobuf wire format.

The `cpu` extra does not install the `onnx` package. Field numbers are those of onnx.proto.
"""

import io
from collections import defaultdict
from typing import NamedTuple

from dgdeploy.runtime.card import INPUT_NAME, LOGITS_NAME
from dgdeploy.runtime.onnx_metadata import iter_fields

_POOLING_OPERATORS = (b"GlobalAveragePool", b"ReduceMean", b"AveragePool")
_MODEL_GRAPH, _MODEL_OPSET, _MODEL_FUNCTION = 7, 8, 25
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 5, 11, 12
_NODE_INPUT, _NODE_OUTPUT, _NODE_OPERATOR = 1, 2, 4
_TENSOR_NAME = 8
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR = 1
_IR_VERSION_FIELD = b"\x08\x08"  # ModelProto.ir_version = 8
# TypeProto.Tensor.elem_type
_ELEMENT_TYPE_FIELDS = {"float32": b"\x08\x01", "uint8": b"\x08\x02", "float16": b"\x08\x0a"}

_Fields = dict[int, list[bytes]]


class SplitModel(NamedTuple):
    """The parts of a model before and after its global pooling node."""

    backbone: bytes
    """The whole model, with `feature_name` and `pooled_name` as additional outputs."""
    heads: dict[str, bytes]
    """The model from the input `pooled_name` to the logits, by the NumPy dtype of that input.

    It also takes an image batch of the same length, of which it reads only the shape.
    """
    feature_name: str
    pooled_name: str


def split_at_pooling(model: bytes) -> SplitModel | None:
    """Split `model` at the last pooling node that every path from image to logits passes.

    Returns:
        None if there is no such node, as in a transformer with a class token.
    """
    model_fields = _parse_message(model)
    graph_fields = _parse_message(b"".join(model_fields[_MODEL_GRAPH]))
    nodes = [_parse_message(node) for node in graph_fields[_GRAPH_NODE]]
    for pooling_node in reversed(nodes):
        if pooling_node[_NODE_OPERATOR][0] not in _POOLING_OPERATORS:
            continue
        feature_name = pooling_node[_NODE_INPUT][0]
        pooled_name = pooling_node[_NODE_OUTPUT][0]
        node_indices, tensor_names = _trace_head(nodes, pooled_name)
        if _reads_pixel_values([nodes[node_index] for node_index in node_indices]):
            continue

        graph = _encode_fields(_GRAPH_NODE, [graph_fields[_GRAPH_NODE][i] for i in node_indices])
        for tensor in graph_fields[_GRAPH_INITIALIZER]:
            if _parse_message(tensor)[_TENSOR_NAME][0] in tensor_names:
                graph += _encode_fields(_GRAPH_INITIALIZER, [tensor])
        graph += _encode_input(INPUT_NAME.encode(), "uint8")
        graph += _encode_outputs([LOGITS_NAME.encode()])
        header = _IR_VERSION_FIELD
        for field_number in (_MODEL_OPSET, _MODEL_FUNCTION):
            header += _encode_fields(field_number, model_fields[field_number])
        heads = {
            dtype: header
            + _encode_fields(_MODEL_GRAPH, [graph + _encode_input(pooled_name, dtype)])
            for dtype in ("float32", "float16")
        }
        # Protobuf merges a message field that occurs twice, and concatenates its lists.
        extra_outputs = _encode_fields(_MODEL_GRAPH, [_encode_outputs([feature_name, pooled_name])])
        return SplitModel(model + extra_outputs, heads, feature_name.decode(), pooled_name.decode())
    return None


def _trace_head(nodes: list[_Fields], pooled_name: bytes) -> tuple[list[int], set[bytes]]:
    """Return the nodes and tensors that the logits depend on if `pooled_name` is given.

    The image is given too. In a frame file, a node computes it.
    """
    tensor_names = {LOGITS_NAME.encode()}
    node_indices = []
    for node_index in reversed(range(len(nodes))):  # a graph is sorted topologically
        output_names = nodes[node_index][_NODE_OUTPUT]
        is_given = pooled_name in output_names or INPUT_NAME.encode() in output_names
        if not is_given and tensor_names.intersection(output_names):
            node_indices.append(node_index)
            tensor_names.update(name for name in nodes[node_index][_NODE_INPUT] if name)
    return node_indices[::-1], tensor_names


def _reads_pixel_values(nodes: list[_Fields]) -> bool:
    """Return whether the logits of `nodes` depend on more of the image than its shape."""
    tensor_names = {INPUT_NAME.encode()}
    for node in nodes:
        if node[_NODE_OPERATOR][0] != b"Shape" and tensor_names.intersection(node[_NODE_INPUT]):
            tensor_names.update(name for name in node[_NODE_OUTPUT] if name)
    return LOGITS_NAME.encode() in tensor_names


def _parse_message(message: bytes) -> _Fields:
    """Return the values of each length-delimited field, by field number."""
    file = io.BytesIO(message)
    fields = defaultdict(list)
    for field_number, field_end in iter_fields(file, len(message)):
        fields[field_number].append(file.read(field_end - file.tell()))
    return fields


def _encode_input(name: bytes, dtype: str) -> bytes:
    value_type = _encode_fields(_TYPE_TENSOR, [_ELEMENT_TYPE_FIELDS[dtype]])
    value_info = _encode_fields(_VALUE_NAME, [name]) + _encode_fields(_VALUE_TYPE, [value_type])
    return _encode_fields(_GRAPH_INPUT, [value_info])


def _encode_outputs(names: list[bytes]) -> bytes:
    return _encode_fields(_GRAPH_OUTPUT, [_encode_fields(_VALUE_NAME, [name]) for name in names])


def _encode_fields(field_number: int, values: list[bytes]) -> bytes:
    """Return each of `values` as a length-delimited field."""
    tag = _encode_varint(field_number << 3 | 2)
    return b"".join(tag + _encode_varint(len(value)) + value for value in values)


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
