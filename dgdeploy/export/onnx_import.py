"""Import a third-party ONNX classifier, and give it dgdeploy's input and outputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript.optimizer
from onnx import TensorProto, helper, numpy_helper
from scipy import special

from dgdeploy.array_types import FloatArray, ImageArray
from dgdeploy.data.normalization import UNIT_RANGE, Preprocessing
from dgdeploy.errors import DgdeployError
from dgdeploy.export.onnx_conversion import convert_opset, get_shape, make_batch_dynamic
from dgdeploy.export.onnx_export import IR_VERSION, OPSET, finalize_onnx_model
from dgdeploy.export.onnx_utils import WEIGHTED_OPERATORS, find_last_layer, map_producers
from dgdeploy.formatting import format_truncated_list, summarize_error
from dgdeploy.runtime.backends.onnxruntime_cpu import (
    CPU_PROVIDER,
    create_inference_function,
    open_session,
)
from dgdeploy.runtime.card import EMBEDDING_NAME, INPUT_NAME, LOGITS_NAME
from dgdeploy.runtime.pixels import PreprocessConfig

_NAME_PREFIX = "net/"
_SHAPE_ONLY_OPERATORS = (
    "Identity",
    "Flatten",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Dropout",
    "Cast",
)
_LINEAR_OPERATORS = {
    *WEIGHTED_OPERATORS,
    "Add",
    "Sub",
    "Mul",
    "Neg",
    "Gather",
    "Slice",
    "ReduceMean",
    "GlobalAveragePool",
    "AveragePool",
    "BatchNormalization",
}
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "Softmax": partial(special.softmax, axis=1),
    "LogSoftmax": partial(special.log_softmax, axis=1),
    "Sigmoid": special.expit,
}
_CONVERSION_TOLERANCE = 1e-3  # relative to the range of the logits
_OUTPUT_TOLERANCE = 1e-2  # relative to the range of the outputs after their activation
_REEXPORT_HINT = f"Export it again in fp32, with opset {OPSET} and a dynamic batch"


class OnnxImporter:
    """An ONNX classifier, converted to `OPSET` and to a dynamic batch size.

    Args:
        path: The ONNX file.
        preprocess_config: The input size.
        class_count: The number of classes in the data.

    Raises:
        DgdeployError: The file is not an fp32 classifier for `preprocess_config` and `class_count`.
    """

    def __init__(self, path: Path, preprocess_config: PreprocessConfig, class_count: int) -> None:
        self._path = path
        self._preprocess_config = preprocess_config
        self._class_count = class_count
        original = _load_fp32_model(path)
        self.metadata = {prop.key: prop.value for prop in original.metadata_props}
        graph_input = _get_image_input(original.graph, path)
        _set_input_size(graph_input, preprocess_config, path)
        self._input_name = graph_input.name
        self._traced_batch_size = get_shape(graph_input)[0]
        self._is_channels_first = get_shape(graph_input)[1] == 3
        self._is_uint8 = graph_input.type.tensor_type.elem_type == TensorProto.UINT8

        with _report_errors(f"Cannot run {path}"):
            self._original_session = open_session(
                original.SerializeToString(), None, [CPU_PROVIDER], False
            )
            blank_image = np.zeros(
                (1, preprocess_config.height, preprocess_config.width, 3), np.uint8
            )
            outputs = self._run_original(blank_image, UNIT_RANGE)
        self._output_name = _select_class_output(outputs, class_count, path)
        self._output_count = outputs[self._output_name].size

        with _report_errors(f"Cannot convert {path} to opset {OPSET}"):
            self._model = onnx.compose.add_prefix(convert_opset(original), _NAME_PREFIX)
            graph = self._model.graph
            self._logits_name, self._activation = _find_logits(
                graph, _NAME_PREFIX + self._output_name
            )
            make_batch_dynamic(graph, _get_image_input(graph, path))
        last_node = _skip_reshapes(graph, self._logits_name)
        if self._output_count == 1 and last_node and last_node.op_type not in _LINEAR_OPERATORS:
            raise DgdeployError(
                f"{path} has one output, computed by {last_node.op_type}. Export it again so that "
                "it ends in a logit or a Sigmoid."
            )
        with _report_errors(f"Cannot run {path} with a dynamic batch size"):
            input_type = TensorProto.UINT8 if self._is_uint8 else TensorProto.FLOAT
            model = self._assemble_model([], INPUT_NAME, input_type, list(range(class_count)))
            self._run_converted = create_inference_function(model.SerializeToString())

    def compute_logits(self, pixels: ImageArray, preprocessing: Preprocessing) -> FloatArray:
        """Return one logit per class, in the file's order, for the RGB batch `pixels`."""
        with _report_errors(f"Cannot run {self._path} with a batch size of {len(pixels)}"):
            return self._run_converted(self._preprocess_pixels(pixels, preprocessing)).logits

    def build_model(
        self, preprocessing: Preprocessing, output_indices: list[int], pixels: ImageArray
    ) -> onnx.ModelProto:
        """Return the graph from uint8 RGB pixels to logits and an embedding.

        Args:
            preprocessing: The file's input convention. A uint8 input is not normalized.
            output_indices: The file's output index for each class of the data.
            pixels: A batch on which the result is compared with the file.

        Raises:
            DgdeployError: The result differs from the file, or depends on the batch size.
        """
        nodes, output_name = _create_preprocessing_nodes(
            self._preprocess_config, preprocessing, self._is_uint8
        )
        model = self._assemble_model(nodes, output_name, TensorProto.UINT8, output_indices)
        with _report_errors(f"Cannot run {self._path} with a dynamic batch size"):
            model = onnxscript.optimizer.optimize(model)  # constants become weights
            self._verify_conversion(model, preprocessing, output_indices, pixels)
        for index, node in enumerate(model.graph.node):  # the quantizer needs unique node names
            node.name = f"{node.op_type}_{index}"
        return finalize_onnx_model(model)

    def _preprocess_pixels(self, pixels: ImageArray, preprocessing: Preprocessing) -> Any:
        if self._is_uint8:
            return preprocessing.reorder_channels(pixels)
        return preprocessing.normalize_pixels(pixels)

    def _run_original(
        self, pixels: ImageArray, preprocessing: Preprocessing
    ) -> dict[str, FloatArray]:
        """Return the file's float outputs, flattened, for `pixels`, a batch of one image."""
        batch = self._preprocess_pixels(pixels, preprocessing).repeat(
            self._traced_batch_size or 1, 0
        )
        if self._is_channels_first:
            batch = np.ascontiguousarray(batch.transpose(0, 3, 1, 2))
        outputs = self._original_session.get_outputs()
        names = [output.name for output in outputs if output.type == "tensor(float)"]
        values = self._original_session.run(names, {self._input_name: batch}) if names else []
        return {
            name: value.reshape(-1)[: value.size // len(batch)]
            for name, value in zip(names, values, strict=True)
        }

    def _assemble_model(
        self,
        input_nodes: list[onnx.NodeProto],
        nhwc_name: str,
        input_type: int,
        output_indices: list[int],
    ) -> onnx.ModelProto:
        """Return a model of `input_nodes`, which compute `nhwc_name`, and the file's nodes."""
        graph = self._model.graph
        original_input = _NAME_PREFIX + self._input_name
        if self._is_channels_first:
            layout_node = helper.make_node(
                "Transpose", [nhwc_name], [original_input], perm=[0, 3, 1, 2]
            )
        else:
            layout_node = helper.make_node("Identity", [nhwc_name], [original_input])
        head = find_last_layer(graph, self._logits_name)
        features_name = head.input[0] if head else self._logits_name
        output_nodes = [
            helper.make_node("Flatten", [features_name], [EMBEDDING_NAME]),
            helper.make_node("Flatten", [self._logits_name], ["scores"]),
        ]
        if self._output_count < self._class_count:
            # softmax(-z / 2, z / 2) is (1 - sigmoid(z), sigmoid(z)).
            output_nodes += [
                _create_constant("signs", np.array([-0.5, 0.5], np.float32)[output_indices]),
                helper.make_node("Mul", ["scores", "signs"], [LOGITS_NAME]),
            ]
        else:
            output_nodes += [
                _create_constant("order", np.array(output_indices, np.int64)),
                helper.make_node("Gather", ["scores", "order"], [LOGITS_NAME], axis=1),
            ]
        shape: list[str | int] = [
            "batch",
            self._preprocess_config.height,
            self._preprocess_config.width,
            3,
        ]
        assembled_graph = helper.make_graph(
            _remove_unused_nodes([*input_nodes, layout_node, *graph.node, *output_nodes]),
            "imported",
            [helper.make_tensor_value_info(INPUT_NAME, input_type, shape)],
            [
                helper.make_tensor_value_info(
                    LOGITS_NAME, TensorProto.FLOAT, ["batch", len(output_indices)]
                ),
                helper.make_tensor_value_info(EMBEDDING_NAME, TensorProto.FLOAT, ["batch", None]),
            ],
            graph.initializer,
        )
        opsets = self._model.opset_import
        return helper.make_model(assembled_graph, opset_imports=opsets, ir_version=IR_VERSION)

    def _verify_conversion(
        self,
        model: onnx.ModelProto,
        preprocessing: Preprocessing,
        output_indices: list[int],
        pixels: ImageArray,
    ) -> None:
        """Compare `model` with the file, per image and in a batch, and set the embedding width."""
        path = self._path
        infer = create_inference_function(model.SerializeToString())
        single_image_logits = np.concatenate([infer(image[None]).logits for image in pixels])
        logits, embedding = infer(pixels)
        if not np.isfinite(single_image_logits).all():
            raise DgdeployError(f"{path} outputs NaN or infinity. Check model.mean and model.std.")
        tolerance = _CONVERSION_TOLERANCE * max(1.0, float(np.ptp(single_image_logits)))
        has_batch_axis = logits.shape == single_image_logits.shape and len(embedding) == len(pixels)
        if not (has_batch_axis and np.allclose(logits, single_image_logits, atol=tolerance)):
            raise DgdeployError(
                f"{path} outputs different logits in a batch than for single images. "
                f"{_REEXPORT_HINT}."
            )
        if (single_image_logits >= 0).all() and np.allclose(single_image_logits.sum(1), 1):
            raise DgdeployError(
                f"{path} outputs probabilities, but does not end in a Softmax node that can be "
                "removed. Export it again so that it outputs logits."
            )
        actual = single_image_logits[:, np.argsort(output_indices)]
        if self._output_count < self._class_count:
            actual = np.diff(actual, axis=1)
        if self._activation:
            actual = _ACTIVATIONS[self._activation](actual)
        expected = [self._run_original(image[None], preprocessing) for image in pixels]
        error = np.abs(actual - [outputs[self._output_name] for outputs in expected]).max()
        output_tolerance = _OUTPUT_TOLERANCE * max(1.0, float(np.ptp(actual)))
        if np.isnan(error) or error > min(tolerance, output_tolerance):
            raise DgdeployError(
                f"Conversion changes the output of {path} by {error:g}. {_REEXPORT_HINT}."
            )
        model.graph.output[1].type.tensor_type.shape.dim[1].dim_value = embedding.shape[1]


@contextmanager
def _report_errors(summary: str) -> Iterator[None]:
    """Convert a library's error, wrapped or not, to a `DgdeployError` with `summary` first."""
    try:
        yield
    except Exception as error:  # the errors of ONNX and ONNX Runtime share no base class
        if isinstance(error, DgdeployError) and error.__cause__ is None:
            raise
        raise DgdeployError(f"{summary}: {summarize_error(error)}. {_REEXPORT_HINT}.") from error


def _load_fp32_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path)
    except Exception as error:  # protobuf and onnx raise many types
        raise DgdeployError(f"Cannot read {path} as ONNX: {summarize_error(error)}.") from error
    if not model.graph.node:
        raise DgdeployError(f"{path} contains no ONNX graph.")
    if any("Quantize" in node.op_type for node in model.graph.node):
        raise DgdeployError(f"{path} is quantized. Import the original fp32 file.")
    if any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer):
        raise DgdeployError(f"{path} has fp16 weights. Import the original fp32 file.")
    return model


def _get_image_input(graph: onnx.GraphProto, path: Path) -> onnx.ValueInfoProto:
    """Return the only input of `graph`, which must be a batch of 3-channel images."""
    weight_names = {tensor.name for tensor in graph.initializer}
    inputs: list[onnx.ValueInfoProto] = [
        value for value in graph.input if value.name not in weight_names
    ]
    if len(inputs) == 1 and get_shape(inputs[0])[1:] == [0, 0, 0]:
        inputs[0].type.tensor_type.shape.dim[1].dim_value = 3  # Optimum leaves all of NCHW dynamic
    shape = get_shape(inputs[0]) if len(inputs) == 1 else []
    if len(shape) != 4 or 3 not in (shape[1], shape[3]):
        input_shapes = ", ".join(_format_shape(value) for value in inputs)
        raise DgdeployError(
            f"{path} must take one batch of RGB images, with channels first or last, and its "
            f"inputs have the shapes {input_shapes or 'none'}."
        )
    return inputs[0]


def _format_shape(value: onnx.ValueInfoProto) -> str:
    sizes = ", ".join(str(size or "?") for size in get_shape(value))
    return f"[{sizes}]"


def _set_input_size(
    graph_input: onnx.ValueInfoProto, preprocess_config: PreprocessConfig, path: Path
) -> None:
    """Set the dynamic height and width of `graph_input`. Static ones must equal the recipe's."""
    shape = get_shape(graph_input)
    axes = (2, 3) if shape[1] == 3 else (1, 2)
    size = [shape[axes[0]] or preprocess_config.height, shape[axes[1]] or preprocess_config.width]
    if size != [preprocess_config.height, preprocess_config.width]:
        raise DgdeployError(
            f"{path} takes {size[0]}x{size[1]} images, but the recipe has "
            f"{preprocess_config.height}x{preprocess_config.width}. Set model.size = {size}."
        )
    for axis, length in zip(axes, size, strict=True):
        graph_input.type.tensor_type.shape.dim[axis].dim_value = length


def _create_preprocessing_nodes(
    preprocess_config: PreprocessConfig, preprocessing: Preprocessing, is_uint8: bool
) -> tuple[list[onnx.NodeProto], str]:
    """Return the nodes that apply `preprocessing` to the uint8 input, and their output's name."""
    if is_uint8 and preprocessing.channels == "rgb":
        return [], INPUT_NAME
    tensor_name = "pixel_values"
    nodes = [helper.make_node("Cast", [INPUT_NAME], [tensor_name], to=TensorProto.FLOAT)]
    if preprocessing.channels == "bgr":
        nodes += [
            _create_constant("channel_order", np.array([2, 1, 0], np.int64)),
            helper.make_node("Gather", [tensor_name, "channel_order"], ["bgr"], axis=3),
        ]
        tensor_name = "bgr"
    if is_uint8:
        nodes.append(
            helper.make_node("Cast", [tensor_name], ["preprocessed"], to=TensorProto.UINT8)
        )
    else:
        row_of_ones = np.ones((preprocess_config.width, 1))  # as in `InferenceModel`
        nodes += [
            _create_constant("mean", (255 * row_of_ones * preprocessing.mean).astype(np.float32)),
            _create_constant("scale", (row_of_ones / preprocessing.std / 255).astype(np.float32)),
            helper.make_node("Sub", [tensor_name, "mean"], ["centered"]),
            helper.make_node("Mul", ["centered", "scale"], ["preprocessed"]),
        ]
    return nodes, "preprocessed"


def _select_class_output(outputs: dict[str, FloatArray], class_count: int, path: Path) -> str:
    """Return the first output with a score per class or, for two classes, with one score."""
    accepted_sizes = (2, 1) if class_count == 2 else (class_count,)
    for size in accepted_sizes:
        for name, values in outputs.items():
            if values.size == size:
                return name
    output_sizes = format_truncated_list(values.size for values in outputs.values())
    raise DgdeployError(
        f"{path} outputs {output_sizes or 'no float'} scores, but the recipe's data has "
        f"{class_count} classes. Use data with the classes that the model was trained on."
    )


def _skip_reshapes(graph: onnx.GraphProto, tensor_name: str) -> onnx.NodeProto | None:
    """Return the last node before `tensor_name` that changes more than its shape."""
    producers = map_producers(graph)
    node = producers.get(tensor_name)
    while node and node.op_type in _SHAPE_ONLY_OPERATORS:
        node = producers.get(node.input[0])
    return node


def _find_logits(graph: onnx.GraphProto, output: str) -> tuple[str, str | None]:
    """Return the name of the logits behind `output`, and the activation that follows them.

    The runtime applies the softmax, and a second activation would distort every confidence.
    """
    node = _skip_reshapes(graph, output)
    if node is None:
        return output, None
    if node.op_type in _ACTIVATIONS:
        return node.input[0], node.op_type
    return node.output[0], None


def _remove_unused_nodes(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Return the `nodes` that the outputs need. The others might run only at the traced size."""
    required_names = {LOGITS_NAME, EMBEDDING_NAME}
    used_nodes = []
    for node in reversed(nodes):
        if required_names.intersection(node.output):
            required_names.update(_list_inputs(node))
            used_nodes.append(node)
    return used_nodes[::-1]


def _list_inputs(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names of the tensors that `node` and its subgraphs read."""
    yield from node.input
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            yield from _list_inputs(inner_node)


def _create_constant(name: str, values: np.ndarray) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values))
