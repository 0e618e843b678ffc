"""A fast CPU emulation of a TensorRT int8 graph, for the parity check at export.

ONNX Runtime computes that graph in float. OpenVINO has int8 kernels, but without VNNI they are
inexact for signed activations. After a ReLU, int8 values are 0 to 127, which uint8 holds too, and
whose products with 8-bit weights cannot saturate. So those convolutions run exactly in uint8.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from dgdeploy.array_types import FloatArray
from dgdeploy.artifacts.reference_set import ReferenceSet
from dgdeploy.data.index import find_hash_indices
from dgdeploy.data.loader import sample_stratified
from dgdeploy.errors import ModelError
from dgdeploy.export.graph_edits import add_initializer, align_to_axis, replace_nodes
from dgdeploy.runtime.backends.base import Backend
from dgdeploy.runtime.backends.openvino import OpenVinoBackend

_MIN_IMAGE_COUNT = 1000  # with fewer, compiling and checking the emulator saves little time
_CHECKED_IMAGE_COUNT = 64
_MAX_ERROR_DEVIATION = 0.15  # of the emulator's mean logit error from the file's, as a fraction
_QDQ_OPERATORS = ("QuantizeLinear", "DequantizeLinear")
_INT8_MAX = np.iinfo(np.int8).max


class TensorRTEmulator(OpenVinoBackend):
    """Runs the result of `convert_to_unsigned` in place of the `cpu` backend."""

    name = "cpu"
    precisions = ("int8-trt",)  # type: ignore[assignment]

    def __init__(self, model: onnx.ModelProto) -> None:
        with TemporaryDirectory() as directory:
            path = Path(directory, "model.onnx")
            onnx.save(model, path)
            super().__init__(path, None)
        self.version += ", emulated"


def open_emulator(
    model_path: Path, backend: Backend, reference_set: ReferenceSet
) -> TensorRTEmulator | None:
    """Open an emulator for a TensorRT int8 file, and compare it with `backend` on a sample.

    Args:
        model_path: The file.
        backend: The `cpu` backend, which runs the unmodified file.
        reference_set: The images that the file is to be checked on.

    Returns:
        None if OpenVINO is not installed, would save little time, or differs from `backend`.
    """
    index = reference_set.index
    if len(index) < _MIN_IMAGE_COUNT or TensorRTEmulator.get_unavailable_reason():
        return None
    model = onnx.load(model_path)
    if not convert_to_unsigned(model.graph):
        return None
    sample = sample_stratified(index, _CHECKED_IMAGE_COUNT)
    sample_indices = find_hash_indices(sample.file_hash, index.file_hash.tolist())
    reference_logits = reference_set.logits[sample_indices]
    batches = list(reference_set.read_batches(sample, backend.card.pixels, 1))
    logits = np.concatenate([backend.infer(batch).logits for batch in batches])
    try:
        emulator = TensorRTEmulator(model)
    except ModelError:  # an imported graph may have an operator that OpenVINO lacks
        return None
    emulated_logits = np.concatenate([emulator.infer(batch).logits for batch in batches])
    if has_equivalent_errors(logits - reference_logits, emulated_logits - reference_logits):
        return emulator
    emulator.close()
    return None


def has_equivalent_errors(file_errors: FloatArray, emulated_errors: FloatArray) -> bool:
    """Return whether two sets of logit errors have the same magnitude, and are correlated.

    They cannot be equal, because one activation that rounds differently affects all later layers.
    Independent errors would differ by 1.4 times their magnitude.
    """
    if not np.isfinite(file_errors).all():
        return False
    magnitude = np.abs(file_errors).mean()
    deviation = abs(np.abs(emulated_errors).mean() - magnitude)
    difference = np.abs(emulated_errors - file_errors).mean()
    return bool(deviation <= _MAX_ERROR_DEVIATION * magnitude and difference <= magnitude)


def convert_to_unsigned(graph: onnx.GraphProto) -> int:
    """Rewrite a symmetric int8 `graph` in place, without changing its function.

    Non-negative activations are quantized to uint8, and clipped to the maximum of int8. Each
    layer with a signed input gets dequantized weights, so that it is computed in float.

    Returns:
        The number of convolutions that have a uint8 input.
    """
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    unsigned_names = _find_non_negative_tensors(graph)
    unsigned_convolutions = [
        node for node in graph.node if node.op_type == "Conv" and node.input[0] in unsigned_names
    ]
    integer_weight_names = {node.input[1] for node in unsigned_convolutions}

    nodes = []
    for node in graph.node:
        output_name = node.output[0]
        is_weight = node.op_type == "DequantizeLinear" and node.input[0] in tensors
        if node.op_type in _QDQ_OPERATORS and output_name in unsigned_names:
            node.input[2] = add_initializer(
                graph, f"{output_name}/zero_point", np.zeros((), np.uint8)
            )
            if node.op_type == "QuantizeLinear":
                scale = numpy_helper.to_array(tensors[node.input[1]])
                clip_inputs = [
                    node.input[0],
                    add_initializer(graph, f"{output_name}/min", np.zeros((), scale.dtype)),
                    add_initializer(
                        graph, f"{output_name}/max", np.array(_INT8_MAX * scale, scale.dtype)
                    ),
                ]
                node.input[0] = f"{output_name}/clipped"
                nodes.append(helper.make_node("Clip", clip_inputs, [node.input[0]]))
        elif is_weight and output_name not in integer_weight_names:
            add_initializer(graph, output_name, _dequantize_weights(node, tensors))
            continue
        nodes.append(node)
    replace_nodes(graph, nodes)
    graph.ClearField("value_info")  # it has the former types
    return len(unsigned_convolutions)


def _find_non_negative_tensors(graph: onnx.GraphProto) -> set[str]:
    """Return the outputs of each Relu, and of the pooling and Q/DQ nodes after it."""
    names = set()
    for node in graph.node:
        keeps_sign = node.op_type in ("MaxPool", *_QDQ_OPERATORS)
        if node.op_type == "Relu" or (keeps_sign and node.input[0] in names):
            names.add(node.output[0])
    return names


def _dequantize_weights(node: onnx.NodeProto, tensors: dict[str, onnx.TensorProto]) -> NDArray[Any]:
    """Return the output of the DequantizeLinear `node`, whose zero points are 0."""
    weights, scales = (numpy_helper.to_array(tensors[name]) for name in node.input[:2])
    return np.asarray(weights * align_to_axis(scales, node, weights.ndim), scales.dtype)
