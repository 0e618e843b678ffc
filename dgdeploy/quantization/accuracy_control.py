"""Accuracy-aware int8 quantization: range selection, then float fallback for sensitive layers.

Every choice is evaluated on the quantized graph, with source images and their corrupted copies.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import msgspec
import numpy as np
import onnx
from scipy.special import softmax

from dgdeploy.array_types import FloatArray, ImageArray
from dgdeploy.data.loader import iter_clean_and_corrupted_batches, sample_stratified
from dgdeploy.data.split import Split
from dgdeploy.errors import DgdeployError
from dgdeploy.quantization.calibration import collect_activation_statistics, iter_calibration_images
from dgdeploy.quantization.equalization import (
    EqualizedConvolution,
    equalize_convolutions,
    find_equalizable_layers,
    insert_equalized_convolutions,
)
from dgdeploy.quantization.fp16 import store_weights_in_fp16
from dgdeploy.quantization.fp16_remainder import convert_remainder_to_fp16
from dgdeploy.quantization.qdq import (
    CPU_SCHEME,
    Layer,
    QuantizationScheme,
    Ranges,
    find_fusion_inputs,
    find_layers,
    quantize_model,
)
from dgdeploy.quantization.smooth_quant import apply_smooth_quant
from dgdeploy.quantization.weight_rounding import round_convolutions
from dgdeploy.runtime.backends.onnxruntime_cpu import create_inference_function
from dgdeploy.runtime.card import ModelCard
from dgdeploy.utils.progress import progress_bar, track_progress

MAX_DRIFT_FRACTION = 0.75
"""The largest acceptable drift, as a fraction of the tolerance."""
# The fractions of images that an activation range covers without clipping, in the order tried.
# Clipping comes last: it may affect every image of an unseen domain, which biases its errors.
_RANGE_COVERAGES = (1, 0.95, 0.8)
_SMOOTH_QUANT_IMAGE_COUNT = 32
_RANKING_MAC_BUDGET = 1e12
_MIN_RANKING_IMAGE_COUNT = 8
_MAX_RANKING_IMAGE_COUNT = 64
_MAX_VALIDATION_IMAGE_COUNT = 128  # each also gets a corrupted copy
_MAX_VALIDATION_BYTES = 1_000_000_000  # the images are evaluated many times, so stay in memory


class QuantizationReport(msgspec.Struct, frozen=True):
    """The drift of an int8 graph, and the layers that stay in float."""

    drift: float
    """The mean total variation distance between the int8 and fp32 probabilities.

    It is a continuous proxy for the fraction of changed predictions.
    """
    layer_count: int = msgspec.field(name="layers")
    """The number of quantizable layers."""
    float_layers: list[str]
    """The weight names of the layers that stay in float."""
    float_mac_fraction: float = msgspec.field(name="float_work")
    """The fraction of all multiply-accumulate operations that `float_layers` perform."""


class _Candidate(NamedTuple):
    """One way to quantize the layers of a graph."""

    scheme: QuantizationScheme
    ranges: Ranges
    equalized_convolutions: dict[str, EqualizedConvolution]
    """By node name. They do not use `ranges`."""


class AccuracyAwareQuantizer:
    """Quantizes one graph under any scheme, from a single pass over the calibration images.

    Args:
        model: The fp32 graph.
        calibration_batches: The images that set the activation ranges. They are read once.
        validation_batches: The images that drift is measured on. They are kept in memory.
        temperature: The softmax temperature of the model card.
        tolerance: The acceptable accuracy drop, as a fraction.

    Raises:
        DgdeployError: `model` has no quantizable layer.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        calibration_batches: Iterable[ImageArray],
        validation_batches: Iterable[ImageArray],
        temperature: float,
        tolerance: float,
    ) -> None:
        self._validation_batches = list(validation_batches)
        self._temperature = temperature
        self._max_drift = MAX_DRIFT_FRACTION * tolerance
        self._reference_logits = self._compute_logits(model, CPU_SCHEME)
        self._model = apply_smooth_quant(
            model, self._validation_batches[:_SMOOTH_QUANT_IMAGE_COUNT]
        )
        self._layers = find_layers(self._model)
        if not self._layers:
            raise DgdeployError(
                "The model cannot be quantized to int8: it has no weighted layer before its head."
            )
        self._total_mac_count = sum(layer.mac_count for layer in self._layers)
        self._equalizable_layers = find_equalizable_layers(self._model, self._layers)
        self._statistics = collect_activation_statistics(
            self._model, calibration_batches, [layer.node for layer in self._equalizable_layers]
        )
        self._ranked_layers: list[Layer] = []  # computed at most once, and shared by all schemes
        self._coverages: tuple[float, ...] = _RANGE_COVERAGES

    def build_quantized_model(
        self, scheme: QuantizationScheme
    ) -> tuple[onnx.ModelProto, QuantizationReport]:
        """Quantize as many layers as the drift limit allows, and always at least one.

        Returns:
            The int8 graph and its report.
        """
        drift, candidate = self._select_candidate(scheme)
        float_layers: list[Layer] = []
        int8_layers = self._layers
        if drift > self._max_drift and len(self._layers) > 1:
            if not self._ranked_layers:
                self._ranked_layers = self._rank_layers(candidate)
            drift, float_count = self._select_float_count(candidate)
            float_layers = self._ranked_layers[:float_count]
            int8_layers = self._ranked_layers[float_count:]

        float_mac_count = sum(layer.mac_count for layer in float_layers)
        report = QuantizationReport(
            drift=drift,
            layer_count=len(self._layers),
            float_layers=[layer.node.input[1] for layer in float_layers],
            float_mac_fraction=float_mac_count / max(1, self._total_mac_count),
        )
        model = self._build_model(candidate, int8_layers)
        if not scheme.is_for_tensorrt:
            return store_weights_in_fp16(model), report
        return convert_remainder_to_fp16(model, self._statistics.compute_abs_max()), report

    def _select_candidate(self, scheme: QuantizationScheme) -> tuple[float, _Candidate]:
        """Return the lowest drift and its candidate. Stop at the first within the drift limit."""
        results = []
        description = f"Selecting activation ranges for {scheme.precision}"
        candidate_count = 2 if self._equalizable_layers else len(self._coverages)
        with progress_bar(description, candidate_count) as advance:
            for candidate in self._generate_candidates(scheme):
                drift = self._measure_drift(candidate, self._layers)
                results.append((drift, candidate))
                advance(1)
                if drift <= self._max_drift:
                    break
        best_index = int(np.argmin([result[0] for result in results]))
        if drift > self._max_drift and not self._equalizable_layers:
            # No range suffices. TensorRT's activations are coarser, so it needs no wider ones.
            self._coverages = self._coverages[best_index:]
        return results[best_index]

    def _generate_candidates(self, scheme: QuantizationScheme) -> Iterator[_Candidate]:
        """Yield full ranges, then equalization if it applies, or else clipped ranges."""
        if not self._equalizable_layers:
            for coverage in self._coverages:
                yield _Candidate(scheme, self._statistics.compute_ranges(coverage), {})
            return
        ranges = self._statistics.compute_ranges()
        yield _Candidate(scheme, ranges, {})
        layers = self._equalizable_layers
        if scheme.is_for_tensorrt:  # a skip connection shares its Q/DQ pair with a convolution
            shared_names = find_fusion_inputs(self._model.graph, self._layers)
            layers = [layer for layer in layers if layer.node.input[0] not in shared_names]
        convolutions = equalize_convolutions(self._model, layers, self._statistics.channels, scheme)
        yield _Candidate(scheme._replace(intermediate_operators=()), ranges, convolutions)

    def _select_float_count(self, candidate: _Candidate) -> tuple[float, int]:
        """Bisect for the fewest top-ranked layers to keep in float. Return the drift and count."""
        layer_count = len(self._layers)
        with progress_bar("Selecting layers to keep in float", layer_count.bit_length()) as advance:

            @cache
            def measure_fallback_drift(float_count: int) -> float:
                advance(1)
                return self._measure_drift(candidate, self._ranked_layers[float_count:])

            def is_within_limit(float_count: int) -> bool:
                return measure_fallback_drift(float_count) <= self._max_drift

            # If no count is within the limit, this is layer_count - 1: one layer stays in int8.
            float_count = 1 + bisect_left(range(1, layer_count - 1), True, key=is_within_limit)
            return measure_fallback_drift(float_count), float_count

    def _rank_layers(self, candidate: _Candidate) -> list[Layer]:
        """Sort the layers by descending logit error per MAC, with only that layer in int8."""
        affordable_count = _RANKING_MAC_BUDGET / (len(self._layers) * self._total_mac_count)
        image_count = int(
            np.clip(affordable_count, _MIN_RANKING_IMAGE_COUNT, _MAX_RANKING_IMAGE_COUNT)
        )
        sensitivities = []
        for layer in track_progress(self._layers, "Ranking layers", len(self._layers)):
            model = self._build_model(candidate, [layer])
            logits = self._compute_logits(model, candidate.scheme, image_count)
            errors = logits - self._reference_logits[: len(logits)]
            sensitivities.append(float(errors.var(axis=1).mean()) / layer.mac_count)
        return [self._layers[index] for index in np.argsort(sensitivities, kind="stable")[::-1]]

    def _build_model(self, candidate: _Candidate, layers: list[Layer]) -> onnx.ModelProto:
        """Return the graph with `layers` in int8 and the remainder in fp32."""
        scheme = candidate.scheme
        convolutions = {}
        other_layers = []
        for layer in layers:
            if convolution := candidate.equalized_convolutions.get(layer.node.name):
                convolutions[layer.node.name] = convolution
            else:
                other_layers.append(layer)
        model = self._model
        if other_layers or scheme.is_for_tensorrt:  # TensorRT also needs its skip connections
            nodes = [layer.node for layer in other_layers]
            channel_means = self._statistics.channel_means
            model = round_convolutions(model, nodes, scheme.max_quantized_weight, channel_means)
            model = quantize_model(model, scheme, candidate.ranges, layers, convolutions.keys())
        return insert_equalized_convolutions(model, convolutions, scheme)

    def _measure_drift(self, candidate: _Candidate, layers: list[Layer]) -> float:
        """Return the drift with `layers` in int8, or its maximum of 1 if an output is NaN."""
        logits = self._compute_logits(self._build_model(candidate, layers), candidate.scheme)
        actual = softmax(logits / self._temperature, axis=1)
        expected = softmax(self._reference_logits / self._temperature, axis=1)
        drift = np.abs(actual - expected).sum(axis=1).mean() / 2
        return float(np.nan_to_num(drift, nan=1))

    def _compute_logits(
        self, model: onnx.ModelProto, scheme: QuantizationScheme, batch_count: int | None = None
    ) -> FloatArray:
        """Return the logits of the first `batch_count` validation batches, by default all."""
        infer = create_inference_function(
            model.SerializeToString(), disable_qdq_fusion=scheme.is_for_tensorrt
        )
        batches = self._validation_batches[:batch_count]
        return np.concatenate([infer(batch).logits for batch in batches])


def create_quantizer(
    graph: onnx.ModelProto, split: Split, card: ModelCard, tolerance: float
) -> AccuracyAwareQuantizer:
    """Return a quantizer that calibrates on `split.train` and measures drift on its validation."""
    image_bytes = 3 * card.pixels.height * card.pixels.width
    max_pair_count = _MAX_VALIDATION_BYTES // (2 * image_bytes)  # an image and its corrupted copy
    validation_index = sample_stratified(
        split.validation, min(_MAX_VALIDATION_IMAGE_COUNT, max_pair_count)
    )
    return AccuracyAwareQuantizer(
        graph,
        calibration_batches=iter_calibration_images(split, card.pixels),
        validation_batches=iter_clean_and_corrupted_batches(validation_index, card.pixels, 1),
        temperature=card.temperature,
        tolerance=tolerance,
    )
