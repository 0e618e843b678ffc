"""Convert an imported ONNX graph to `OPSET` and to a dynamic batch size."""

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from dgdeploy.export.onnx_export import OPSET

_DEFAULT_DOMAINS = ("", "ai.onnx")


def convert_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` at `OPSET`, without functions, and with inferred shapes.

    Raises:
        ValueError: An operator or attribute has no equivalent in `OPSET`.
    """
    model = onnx.inliner.inline_local_functions(model)
    version = max(opset.version for opset in model.opset_import if opset.domain in _DEFAULT_DOMAINS)
    if version <= OPSET:
        model = onnx.version_converter.convert_version(model, OPSET)
    else:
        # ONNX's converter lacks most downward adapters. A newer operator, such as Gelu, is
        # replaced by its definition. Other operators gained only types and optional attributes.
        newer_operators = {
            ("", node.op_type)
            for node in model.graph.node
            if node.domain in _DEFAULT_DOMAINS and not _is_in_opset(node.op_type)
        }
        model = onnx.inliner.inline_selected_functions(
            onnx.shape_inference.infer_shapes(model, data_prop=True),
            sorted(newer_operators),
            inline_schema_functions=True,
        )
        _remove_newer_attributes(model.graph, version)
        for opset in model.opset_import:
            if opset.domain in _DEFAULT_DOMAINS:
                opset.version = OPSET
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def _is_in_opset(operator: str) -> bool:
    return onnx.defs.has(operator, OPSET) and not onnx.defs.get_schema(operator, OPSET).deprecated


def _remove_newer_attributes(graph: onnx.GraphProto, version: int) -> None:
    """Remove the attributes that `OPSET` lacks. Each must have its default value."""
    for node in graph.node:
        if node.domain not in _DEFAULT_DOMAINS:
            continue
        if not _is_in_opset(node.op_type):
            raise ValueError(f"opset {OPSET} has no operator {node.op_type}")
        supported = onnx.defs.get_schema(node.op_type, OPSET).attributes
        for attribute in list(node.attribute):
            if attribute.HasField("g"):
                _remove_newer_attributes(attribute.g, version)
            if attribute.name in supported:
                continue
            value = helper.get_attribute_value(attribute)
            schema = onnx.defs.get_schema(node.op_type, version).attributes[attribute.name]
            if attribute.name == "dilations":  # its default is implicit
                is_default = set(value) == {1}
            else:
                is_default = value == helper.get_attribute_value(schema.default_value)
            if not is_default:
                raise ValueError(f"opset {OPSET} has no {node.op_type} with {attribute.name}")
            node.attribute.remove(attribute)


def get_shape(value: onnx.ValueInfoProto) -> list[int]:
    """Return the shape of `value`, with 0 for a dynamic dimension."""
    return [max(0, dimension.dim_value) for dimension in value.type.tensor_type.shape.dim]


def make_batch_dynamic(graph: onnx.GraphProto, graph_input: onnx.ValueInfoProto) -> None:
    """Remove the traced batch size of `graph_input` from the constants of `graph`, in place.

    The rewrites assume that the batch is the first axis. The caller must verify the result.
    """
    batch_size = get_shape(graph_input)[0]
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
    value_infos = (*graph.value_info, *graph.output, graph_input)
    shapes = {value.name: get_shape(value) for value in value_infos}
    shapes |= {name: list(tensor.dims) for name, tensor in constants.items()}

    batched_tensors = {graph_input.name}
    nodes = []
    for node in graph.node:
        batched_inputs = [name for name in node.input if name in batched_tensors]
        if not batched_inputs or node.op_type == "Shape":
            nodes.append(node)
            continue
        batched_tensors.update(node.output)
        prefix = f"{node.output[0]}/dynamic"
        operand = None
        if node.op_type in ("Reshape", "Squeeze") and node.input[-1] in constants:
            operand = numpy_helper.to_array(constants[node.input[-1]]).reshape(-1).tolist()

        if node.op_type == "Reshape" and batch_size and operand:
            node.input[1] = _add_constant(graph, prefix, _make_shape_dynamic(operand, batch_size))
            del node.attribute[:]  # without `allowzero`, 0 copies the input's dimension
        elif node.op_type == "Squeeze":
            _preserve_batch_axis(graph, node, shapes.get(node.input[0], []), operand, prefix)
        elif node.op_type == "Concat" and batch_size and node.attribute[0].i != 0:
            # A class token was expanded to the traced batch size.
            for index, name in enumerate(node.input):
                if name not in batched_tensors and shapes.get(name):
                    expanded_name = f"{prefix}/{index}"
                    rank = len(shapes[name])
                    nodes += _expand_to_batch(graph, name, rank, batched_inputs[0], expanded_name)
                    node.input[index] = expanded_name
        nodes.append(node)
    rewritten_graph = onnx.GraphProto(node=nodes)  # copies the nodes before they are deleted
    del graph.node[:]
    graph.node.extend(rewritten_graph.node)


def _add_constant(graph: onnx.GraphProto, name: str, values: list[int]) -> str:
    """Add `values` to `graph` as an int64 initializer, and return `name`."""
    graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
    return name


def _preserve_batch_axis(
    graph: onnx.GraphProto,
    squeeze: onnx.NodeProto,
    input_shape: list[int],
    constant_axes: list[int] | None,
    axes_name: str,
) -> None:
    """Remove axis 0 from the axes of `squeeze`, and store the others as `axes_name`."""
    if not input_shape or input_shape[0] > 1:
        return
    if len(squeeze.input) == 1:
        constant_axes = [axis for axis, size in enumerate(input_shape) if size == 1]
    if constant_axes is None:
        return
    axes = [axis for axis in constant_axes if axis % len(input_shape) != 0]
    # Only a feature vector is rewritten. Attention squeezes a first axis of q, k and v.
    if len(input_shape) - len(axes) > 2:
        return
    del squeeze.input[1:]
    if axes:
        squeeze.input.append(_add_constant(graph, axes_name, axes))
    else:
        squeeze.op_type = "Identity"


def _expand_to_batch(
    graph: onnx.GraphProto, input_name: str, rank: int, batched_name: str, output_name: str
) -> list[onnx.NodeProto]:
    """Return nodes that repeat element 0 of `input_name` to the batch size of `batched_name`."""
    start = _add_constant(graph, f"{output_name}/0", [0])
    end = _add_constant(graph, f"{output_name}/1", [1])
    ones = _add_constant(graph, f"{output_name}/ones", [1] * (rank - 1))
    first_element = f"{output_name}/first"
    batch_size = f"{output_name}/size"
    shape = f"{output_name}/shape"
    return [
        helper.make_node("Slice", [input_name, start, end], [first_element]),
        helper.make_node("Shape", [batched_name], [batch_size], end=1),
        helper.make_node("Concat", [batch_size, ones], [shape], axis=0),
        helper.make_node("Expand", [first_element, shape], [output_name]),
    ]


def _make_shape_dynamic(shape: list[int], batch_size: int) -> list[int]:
    """Return the operand of a Reshape that was traced with `batch_size`, for any batch size."""
    first_size, *other_sizes = shape
    if not other_sizes:  # the batch axis was squeezed or flattened
        return [0, -1]
    if -1 not in other_sizes:
        return [-1, *other_sizes]  # `first_size` may be a multiple of the batch size
    return [0, *other_sizes] if first_size == batch_size else shape
