"""TensorRT's constraints on a graph, beyond those of the ONNX specification."""

import onnx
from onnx import TensorProto, numpy_helper

from dgdeploy.runtime.card import INPUT_NAME

_INTEGER_OPERATORS = ("QLinear", "QGemm", "ConvInteger", "MatMulInteger", "DynamicQuantize")


def redirect_input_to_cast(model: onnx.ModelProto) -> None:
    """Make the Cast the only consumer of the uint8 input of `model`, in place.

    A cast is the only layer for which TensorRT documents uint8 input. PyTorch also reads the batch
    size from the input, with a Shape node. That node can read the Cast's output instead.
    """
    nodes = model.graph.node
    input_casts = [node for node in nodes if node.op_type == "Cast" and node.input[0] == INPUT_NAME]
    if not input_casts:
        return
    cast_output = input_casts[0].output[0]
    for node in nodes:
        if node.op_type == "Shape" and node.input[0] == INPUT_NAME:
            node.input[0] = cast_output
    nodes.sort(key=lambda node: cast_output not in node.output)  # moves only the Cast, to index 0


def find_unsupported_quantization(model: onnx.ModelProto) -> str | None:
    """Describe the first quantization in `model` that TensorRT rejects or computes incorrectly.

    Returns:
        A noun phrase for an error message, or None if TensorRT supports all of it.
    """
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type.startswith(_INTEGER_OPERATORS):
            return f"the integer operator {node.op_type}"
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            continue
        parameters = [initializers[name] for name in node.input[1:] if name in initializers]
        if len(parameters) != 2:
            return "a scale or a zero point that is omitted or computed"
        scale, zero_point = parameters
        if zero_point.data_type != TensorProto.INT8:
            return f"{TensorProto.DataType.Name(zero_point.data_type).lower()} tensors"
        if numpy_helper.to_array(zero_point).any():
            return "a zero point other than 0"
        if not (numpy_helper.to_array(scale) > 0).all():
            return "a scale that is not positive"
    return None
