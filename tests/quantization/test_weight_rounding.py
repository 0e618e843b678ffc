import numpy as np
import pytest

from dgdeploy.quantization.calibration import collect_activation_statistics
from dgdeploy.quantization.qdq import find_layers
from dgdeploy.quantization.weight_rounding import (
    compute_weight_scales,
    round_convolutions,
    round_kernels,
    round_with_error_feedback,
)
from tests.helpers.graphs import evaluate_graph, make_frames, make_graph


@pytest.mark.parametrize("seed", range(5))
def test_round_kernels_returns_grid_values_and_preserves_sums(seed):
    rng = np.random.default_rng(seed)
    kernel_size = rng.choice([1, 3, 5])
    max_quantized_weight = rng.choice([64, 127])
    shape = (6, 4, kernel_size, kernel_size)
    weights = np.float32(rng.normal(size=shape) * rng.random((6, 1, 1, 1)))
    weights[0] = 0
    rounded_weights = round_kernels(weights, max_quantized_weight)
    assert not rounded_weights[0].any()

    scale = np.abs(weights[1:]).max((1, 2, 3), keepdims=True) / max_quantized_weight
    integers = rounded_weights[1:] / scale
    errors = integers - weights[1:] / scale
    np.testing.assert_allclose(integers, integers.round(), atol=1e-3)
    np.testing.assert_allclose(np.abs(integers).max((1, 2, 3)), max_quantized_weight, rtol=1e-5)
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum((2, 3))).max() <= 0.501


@pytest.mark.parametrize("group_count", [1, 4, 16])
def test_round_convolutions_corrects_mean_error_in_bias(group_count):
    rng = np.random.default_rng(group_count)
    graph = make_graph(
        f"a = Conv (x, kernel)\n features = Conv <group = {group_count}> (a, second, bias)",
        second=rng.normal(size=(16, 16 // group_count, 1, 2)),
        bias=rng.normal(size=16),
    )
    frames = make_frames(32)
    images = np.broadcast_to(frames[:, :1, :1], frames.shape)  # uniform, so no border effects
    statistics = collect_activation_statistics(graph, np.ascontiguousarray(images[:, None]))
    nodes = [find_layers(graph)[1].node]
    rounded_graph = round_convolutions(graph, nodes, 4, statistics.channel_means)
    _, expected = evaluate_graph(graph, images)
    _, actual = evaluate_graph(rounded_graph, images)
    assert np.abs(actual - expected).max() > 0.1
    np.testing.assert_allclose(actual.mean(0), expected.mean(0), atol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_round_with_error_feedback_reduces_output_error_for_correlated_channels(seed):
    rng = np.random.default_rng(seed)
    samples = rng.normal(size=(32, 6)) @ rng.normal(size=(6, 500))
    samples += 0.1 * rng.normal(size=samples.shape)
    weights = np.float32(rng.normal(size=(8, 32, 1, 1)))
    rounded_weights = round_with_error_feedback(weights, 64, np.cov(samples))

    integers = rounded_weights / compute_weight_scales(weights, 64)
    np.testing.assert_allclose(integers, integers.round(), atol=1e-3)
    assert np.abs(integers).max() < 64.001
    error = ((rounded_weights - weights)[:, :, 0, 0] @ samples).std()
    baseline_error = ((round_kernels(weights, 64) - weights)[:, :, 0, 0] @ samples).std()
    assert error < 0.6 * baseline_error


@pytest.mark.parametrize("variance", [0, -1e-9])
def test_round_with_error_feedback_rounds_to_nearest_for_constant_input(variance):
    weights = np.float32(np.random.default_rng(0).normal(size=(8, 4, 1, 1)))
    rounded_weights = round_with_error_feedback(weights, 64, variance * np.eye(4))
    np.testing.assert_allclose(rounded_weights, round_kernels(weights, 64), atol=1e-6)
