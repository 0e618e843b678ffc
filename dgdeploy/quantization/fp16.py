"""Mixed-precision conversion for GPUs: fp16 wherever the measured values are within its range.

The parity check cannot replace the measurement. A CPU may compute an fp16 graph in fp32, and so
hide an overflow that a GPU turns into infinity.

ONNX Runtime's `convert_float_to_float16` is unsuitable. It casts the output of every node in
`node_block_list` back to fp16, so a value overflows between two fp32 nodes. It also keeps only an
fp16 copy of a weight that fp16 and fp32 nodes both read.
"""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from dgdeploy.array_types import FloatArray, ImageArray
from dgdeploy.export.graph_edits import copy_model
from dgdeploy.export.onnx_utils import WEIGHTED_OPERATORS
from dgdeploy.quantization.calibration import measure_abs_max

logger = logging.getLogger(__name__)

OVERFLOW_MARGIN = 8
"""The factor by which an unseen domain's activations may exceed the measured ones."""
_FP16_MIN_NORMAL = float(np.finfo(np.float16).tiny)
_FP16_MAX = float(np.finfo(np.float16).max)
_MIN_COMPRESSED_WEIGHT_COUNT = 4096
# These square their input internally, where calibration cannot measure the result.
_SQUARING_OPERATORS = {
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "LpNormalization",
    "ReduceL2",
}


def to_fp16(model: onnx.ModelProto, batches: Iterable[ImageArray]) -> onnx.ModelProto:
    """Convert to fp16 each node whose values are within its range.

    Args:
        model: The fp32 graph. It is not modified.
        batches: The images to measure on. A black, a white and a noise image are added.

    Returns:
        The converted graph. The other nodes, their weights and the graph's outputs stay in fp32.
    """
    abs_max = measure_abs_max(model, chain(batches, generate_extreme_images(model)))
    fp16_mask = select_fp16_nodes(model, abs_max)
    opset_version = _get_opset_version(model)
    supported_count = sum(_supports_fp16(node, abs_max, opset_version) for node in model.graph.node)
    if fp32_count := supported_count - sum(fp16_mask):
        logger.info(
            f"{fp32_count} of {supported_count} operations stay in fp32: "
            "their values may be outside the range of fp16."
        )
    return convert_nodes(model, fp16_mask, set(abs_max))


def select_fp16_nodes(model: onnx.ModelProto, abs_max: dict[str, float]) -> list[bool]:
    """Return whether each node can run in fp16, given the `abs_max` of every fp32 tensor."""
    opset_version = _get_opset_version(model)
    return [
        _supports_fp16(node, abs_max, opset_version) and _is_in_fp16_range(node, abs_max)
        for node in model.graph.node
    ]


def store_weights_in_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` that stores large fp32 weights in fp16, and still computes in fp32.

    Runtimes fold the added Cast nodes when they load the graph.
    """
    compressed_model = copy_model(model)
    graph = compressed_model.graph
    weight_names = {node.input[1] for node in graph.node if node.op_type in WEIGHTED_OPERATORS}
    for tensor in graph.initializer:
        if tensor.name not in weight_names or tensor.data_type != TensorProto.FLOAT:
            continue
        values = numpy_helper.to_array(tensor)
        if values.size < _MIN_COMPRESSED_WEIGHT_COUNT or not _fits_fp16_storage(values):
            continue
        stored_name = f"{tensor.name}/fp16"
        cast_node = helper.make_node(
            "Cast", [stored_name], [tensor.name], name=f"{stored_name}/cast", to=TensorProto.FLOAT
        )
        graph.node.insert(0, cast_node)
        tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), stored_name))
    return compressed_model


def _fits_fp16_storage(weights: FloatArray) -> bool:
    return bool(_FP16_MIN_NORMAL <= np.abs(weights).max() <= _FP16_MAX)


def _get_opset_version(model: onnx.ModelProto) -> int:
    return int(next(opset.version for opset in model.opset_import if not opset.domain))


def generate_extreme_images(model: onnx.ModelProto) -> Iterator[ImageArray]:
    """Yield a black, a white and a noise image, as from a covered, saturated or faulty camera."""
    input_dimensions = model.graph.input[0].type.tensor_type.shape.dim
    shape = (1, *(dimension.dim_value for dimension in input_dimensions[1:]))
    yield np.zeros(shape, np.uint8)
    yield np.full(shape, 255, np.uint8)
    yield np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def _supports_fp16(node: onnx.NodeProto, abs_max: dict[str, float], opset_version: int) -> bool:
    """Return whether `node` accepts fp16 for all its float inputs, and then outputs fp16."""
    float_input_indices = [index for index, name in enumerate(node.input) if name in abs_max]
    if not float_input_indices or node.op_type == "Cast":
        return False
    parameters = onnx.defs.get_schema(node.op_type, opset_version).inputs
    last_index = len(parameters) - 1  # a variadic parameter covers all remaining inputs
    return all(
        "tensor(float16)" in parameters[min(index, last_index)].types
        for index in float_input_indices
    )


def _is_in_fp16_range(node: onnx.NodeProto, abs_max: dict[str, float]) -> bool:
    magnitudes = [abs_max[name] for name in (*node.input, *node.output) if name in abs_max]
    if node.op_type in _SQUARING_OPERATORS:
        magnitudes.append(abs_max[node.input[0]] ** 2)
    return all(
        magnitude == 0 or _FP16_MIN_NORMAL <= magnitude <= _FP16_MAX / OVERFLOW_MARGIN
        for magnitude in magnitudes
    )


def convert_nodes(
    model: onnx.ModelProto, fp16_mask: list[bool], float_names: set[str]
) -> onnx.ModelProto:
    """Convert the nodes that `fp16_mask` selects, and insert a Cast at each precision boundary."""
    converted_model = copy_model(model)
    graph = converted_model.graph
    del graph.node[:]
    del graph.initializer[:]
    del graph.value_info[:]
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    defined_names = {value.name for value in graph.input}
    defined_names.add("")  # an omitted optional input

    def get_tensor_name(name: str, is_fp16: bool) -> str:
        return f"{name}/fp16" if is_fp16 and name in float_names else name

    def define_tensor(name: str, is_fp16: bool) -> str:
        """Add tensor `name` in the requested precision if it is missing, and return its name."""
        target_name = get_tensor_name(name, is_fp16)
        if target_name in defined_names:
            return target_name
        defined_names.add(target_name)
        if name in weights:
            values = numpy_helper.to_array(weights[name])
            if target_name != name:
                values = values.astype(np.float16)
            graph.initializer.append(numpy_helper.from_array(values, target_name))
        else:
            cast_node = helper.make_node(
                "Cast",
                inputs=[get_tensor_name(name, not is_fp16)],
                outputs=[target_name],
                name=f"{target_name}/cast",
                to=TensorProto.FLOAT16 if is_fp16 else TensorProto.FLOAT,
            )
            graph.node.append(cast_node)
        return target_name

    for node, is_fp16 in zip(model.graph.node, fp16_mask, strict=True):
        input_names = [define_tensor(name, is_fp16) for name in node.input]
        graph.node.append(node)
        converted_node = graph.node[-1]
        converted_node.input[:] = input_names
        converted_node.output[:] = [get_tensor_name(name, is_fp16) for name in node.output]
        defined_names.update(converted_node.output)
    for output in graph.output:
        define_tensor(output.name, is_fp16=False)
    return converted_model
