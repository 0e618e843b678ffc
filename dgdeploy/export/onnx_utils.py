"""Inspect, modify and save ONNX graphs. Shared by export, import and quantization."""

from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from dgdeploy.array_types import FloatArray
from dgdeploy.runtime.card import LABELS_METADATA_KEY, METADATA_KEY, ModelCard

WEIGHTED_OPERATORS = ("Conv", "Gemm", "MatMul")


def map_producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    """Return the node that computes each tensor, by tensor name."""
    return {name: node for node in graph.node for name in node.output}


def count_consumers(graph: onnx.GraphProto) -> Counter[str]:
    """Return the number of node inputs that read each tensor, by tensor name."""
    return Counter(name for node in graph.node for name in node.input)


def set_weight(tensor: TensorProto, values: FloatArray) -> None:
    """Replace the data of the initializer `tensor` with `values` in fp32. Its name is kept."""
    tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32), tensor.name))


def find_last_layer(graph: onnx.GraphProto, tensor_name: str) -> onnx.NodeProto | None:
    """Return the nearest weighted node before `tensor_name`: for the logits, the classifier."""
    producers = map_producers(graph)
    node = producers.get(tensor_name)
    while node and node.op_type not in WEIGHTED_OPERATORS:
        node = next((producers[name] for name in node.input if name in producers), None)
    return node


def list_float_tensors(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the fp32 tensors that `graph` computes. It must have inferred types."""
    producers = map_producers(graph)
    return sorted(
        {
            value.name
            for value in (*graph.value_info, *graph.output)
            if value.name in producers and value.type.tensor_type.elem_type == TensorProto.FLOAT
        }
    )


def save_model(model: onnx.ModelProto, card: ModelCard, path: Path) -> None:
    """Store `card` in the metadata of `model`, in place, and write `model` to `path`."""
    metadata = {METADATA_KEY: msgspec.json.encode(card).decode()}
    if card.frame:  # for a program without a JSON parser
        metadata[LABELS_METADATA_KEY] = card.format_labels()
    onnx.helper.set_model_props(model, metadata)
    model.producer_name = "dgdeploy"
    model.producer_version = card.provenance.dgdeploy
    path.write_bytes(model.SerializeToString())
