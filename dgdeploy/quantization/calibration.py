"""Calibration images, and the statistics of a graph's activations on them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from dgdeploy.array_types import FloatArray, ImageArray
from dgdeploy.data.loader import iter_clean_and_corrupted_batches, select_calibration_images
from dgdeploy.data.split import Split
from dgdeploy.export.graph_edits import copy_model
from dgdeploy.export.onnx_utils import list_float_tensors
from dgdeploy.runtime.backends.onnxruntime_cpu import CPU_PROVIDER, open_session
from dgdeploy.runtime.card import INPUT_NAME
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.utils.progress import track_progress

_MAX_COVARIANCE_CHANNEL_COUNT = 2048  # limits each matrix to 16 MiB


class ChannelStatistics:
    """Running statistics of each channel of an NCHW activation.

    Args:
        first_batch: The first batch. Pass the others to `update`.
        needs_covariance: Whether to accumulate the products of channels. They are never
            accumulated for a pooled activation, which has too few samples for an estimate.
    """

    def __init__(self, first_batch: FloatArray, needs_covariance: bool) -> None:
        channel_count = first_batch.shape[1]
        self.minima: FloatArray = np.full(channel_count, np.inf, np.float32)
        self.maxima: FloatArray = np.full(channel_count, -np.inf, np.float32)
        self._sums = np.zeros(channel_count)
        self._sample_count = 0
        self._product_sums: FloatArray | None = None
        is_pooled = first_batch.shape[2:] == (1, 1)
        if needs_covariance and not is_pooled and channel_count <= _MAX_COVARIANCE_CHANNEL_COUNT:
            self._product_sums = np.zeros((channel_count, channel_count), np.float32)
        self.update(first_batch)

    @property
    def means(self) -> FloatArray:
        """The mean of each channel."""
        return np.asarray(self._sums / self._sample_count, np.float32)

    def update(self, batch: FloatArray) -> None:
        """Add every position of every image in `batch` as a sample."""
        samples = batch.swapaxes(0, 1).reshape(batch.shape[1], -1)
        self.minima = np.minimum(self.minima, samples.min(axis=1))
        self.maxima = np.maximum(self.maxima, samples.max(axis=1))
        self._sums += samples.sum(axis=1)
        self._sample_count += samples.shape[1]
        if self._product_sums is not None:
            self._product_sums += samples @ samples.T

    def compute_covariance(self) -> FloatArray | None:
        """Return the covariance matrix of the channels, or None if it was not accumulated."""
        if self._product_sums is None:
            return None
        product_means = self._product_sums / self._sample_count
        return np.asarray(product_means - np.outer(self.means, self.means), np.float32)


class ActivationStatistics(NamedTuple):
    """Statistics of the fp32 activations, by tensor name."""

    min_max: dict[str, FloatArray]
    """The minimum and maximum in each batch, with shape (2, batch_count)."""
    channel_means: dict[str, FloatArray]
    """The mean of each channel, for the input of each 2D convolution."""
    channels: dict[str, ChannelStatistics]
    """Further statistics, for the input of each convolution that was selected."""

    def compute_ranges(self, coverage: float = 1) -> dict[str, tuple[float, float]]:
        """Return each tensor's range. Each bound covers the fraction `coverage` of the batches."""
        return {
            name: (float(np.quantile(minima, 1 - coverage)), float(np.quantile(maxima, coverage)))
            for name, (minima, maxima) in self.min_max.items()
        }

    def compute_abs_max(self) -> dict[str, float]:
        """Return each tensor's absolute maximum."""
        return {name: float(np.abs(values).max()) for name, values in self.min_max.items()}


def collect_activation_statistics(
    model: onnx.ModelProto,
    batches: Iterable[ImageArray],
    convolutions: Sequence[onnx.NodeProto] = (),
) -> ActivationStatistics:
    """Run `model` on `batches` and return the statistics of every fp32 activation.

    Neither images nor activations are kept in memory.

    Args:
        model: The graph. It is not modified.
        batches: The images. They are read once.
        convolutions: The 2D convolutions whose inputs need `ChannelStatistics`.
    """
    instrumented_model = onnx.shape_inference.infer_shapes(model)
    graph = instrumented_model.graph
    activation_names = list_float_tensors(graph)
    conv_input_names = _list_conv2d_inputs(graph)
    del graph.output[:]
    _add_outputs(graph, "ReduceMin", activation_names)
    _add_outputs(graph, "ReduceMax", activation_names)
    _add_outputs(graph, "GlobalAveragePool", conv_input_names)
    scalar_count = 2 * len(activation_names)
    reduction_count = len(graph.output)
    channel_names = sorted({node.input[0] for node in convolutions})
    _add_outputs(graph, "Identity", channel_names)
    pointwise_input_names = _list_pointwise_inputs(graph, convolutions)

    session = open_session(instrumented_model.SerializeToString(), None, [CPU_PROVIDER])
    batch_scalars = []
    means = dict.fromkeys(conv_input_names, np.zeros(1, np.float32))
    channels: dict[str, ChannelStatistics] = {}
    for batch_count, batch in enumerate(batches, 1):
        outputs = session.run(None, {INPUT_NAME: batch})
        scalars = [output.item() for output in outputs[:scalar_count]]
        batch_scalars.append(np.array(scalars, np.float32))
        pooled_outputs = outputs[scalar_count:reduction_count]
        for name, pooled in zip(conv_input_names, pooled_outputs, strict=True):
            means[name] = means[name] + (pooled.mean((0, 2, 3)) - means[name]) / batch_count
        for name, activation in zip(channel_names, outputs[reduction_count:], strict=True):
            if name in channels:
                channels[name].update(activation)
            else:
                channels[name] = ChannelStatistics(activation, name in pointwise_input_names)
    min_max = np.reshape(batch_scalars, (len(batch_scalars), 2, -1)).T  # (activation, 2, batch)
    return ActivationStatistics(
        min_max=dict(zip(activation_names, min_max, strict=True)),
        channel_means=means,
        channels=channels,
    )


def _list_conv2d_inputs(graph: onnx.GraphProto) -> list[str]:
    kernel_names = {tensor.name for tensor in graph.initializer if len(tensor.dims) == 4}
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    return sorted({node.input[0] for node in convolutions if node.input[1] in kernel_names})


def _list_pointwise_inputs(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> set[str]:
    weight_names = {tensor.name for tensor in graph.initializer if tensor.dims[2:] == [1, 1]}
    return {node.input[0] for node in nodes if node.input[1] in weight_names}


def _add_outputs(graph: onnx.GraphProto, op_type: str, names: list[str]) -> None:
    """Apply `op_type` to each tensor in `names`, and append the results to the graph's outputs."""
    for name in names:
        output_name = f"{name}/{op_type}"
        graph.node.append(helper.make_node(op_type, [name], [output_name]))
        graph.output.append(helper.make_tensor_value_info(output_name, TensorProto.FLOAT, None))


def measure_channel_abs_max(
    model: onnx.ModelProto, names: list[str], batches: Iterable[ImageArray]
) -> list[FloatArray]:
    """Return the per-channel absolute maximum of each channels-last tensor in `names`."""
    instrumented_model = copy_model(model)
    instrumented_model.graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names
    )
    session = open_session(instrumented_model.SerializeToString(), None, [CPU_PROVIDER])
    abs_max = [np.zeros(1, np.float32) for _ in names]
    for batch in batches:
        for index, activation in enumerate(session.run(names, {INPUT_NAME: batch})):
            batch_abs_max = np.abs(activation).reshape(-1, activation.shape[-1]).max(0)
            abs_max[index] = np.maximum(abs_max[index], batch_abs_max)
    return abs_max


def measure_abs_max(model: onnx.ModelProto, batches: Iterable[ImageArray]) -> dict[str, float]:
    """Return the absolute maximum of every fp32 weight and activation over `batches`, by name."""
    abs_max = {
        tensor.name: float(np.abs(numpy_helper.to_array(tensor)).max(initial=0))
        for tensor in model.graph.initializer
        if tensor.data_type == TensorProto.FLOAT
    }
    return abs_max | collect_activation_statistics(model, batches).compute_abs_max()


def iter_calibration_images(
    split: Split, preprocess_config: PreprocessConfig
) -> Iterator[ImageArray]:
    """Yield a sample of the training images and their corrupted copies, in batches of one."""
    index = select_calibration_images(split.train)
    batches = iter_clean_and_corrupted_batches(index, preprocess_config, 1)
    return track_progress(batches, "Calibrating", 2 * len(index))
