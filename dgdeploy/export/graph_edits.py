"""Edits of ONNX graphs that quantization, frame files and the TensorRT emulator share."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from dgdeploy.export.onnx_utils import count_consumers


def copy_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a deep copy of `model`."""
    model_copy = onnx.ModelProto()
    model_copy.CopyFrom(model)
    return model_copy


def add_initializer(graph: onnx.GraphProto, name: str, values: ArrayLike) -> str:
    """Add `values` to `graph` as an initializer, and return `name`."""
    graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    return name


def replace_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Replace the nodes of `graph` with `nodes`, which may include its own."""
    new_graph = onnx.GraphProto(node=nodes)  # copies the nodes before they are deleted
    del graph.node[:]
    graph.node.extend(new_graph.node)


def remove_initializers(graph: onnx.GraphProto, names: Collection[str]) -> None:
    """Remove those of the initializers `names` that no node of `graph` reads."""
    use_counts = count_consumers(graph)
    for index in reversed(range(len(graph.initializer))):
        name = graph.initializer[index].name
        if name in names and not use_counts[name]:
            del graph.initializer[index]


def align_to_axis(scales: NDArray[Any], node: onnx.NodeProto, rank: int) -> NDArray[Any]:
    """Reshape the `scales` of the Q or DQ `node` to broadcast against its input of `rank` axes."""
    if scales.size == 1:
        return scales
    shape = [1] * rank
    shape[helper.get_node_attr_value(node, "axis")] = -1
    return scales.reshape(shape)
