import tracemalloc

import numpy as np
import pytest

from dgdeploy.quantization.calibration import ChannelStatistics, collect_activation_statistics
from tests.helpers.graphs import make_frames
from tests.quantization.graphs import make_conv_chain


def generate_batches(batch_count):
    """Yield one white batch, then batches of at most half the brightness."""
    yield np.full((16, 8, 12, 3), 255, np.uint8)
    for seed in range(batch_count - 1):
        yield make_frames(16, seed) // 2


def collect_with_peak_memory(graph, batch_count):
    tracemalloc.start()
    statistics = collect_activation_statistics(graph, generate_batches(batch_count))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return statistics, peak_bytes


def test_activation_statistics_use_constant_memory_and_include_first_batch():
    graph = make_conv_chain()
    _, small_peak_bytes = collect_with_peak_memory(graph, batch_count=4)
    statistics, large_peak_bytes = collect_with_peak_memory(graph, batch_count=64)
    assert large_peak_bytes < 1.25 * small_peak_bytes
    assert statistics.compute_ranges()["x"][1] == pytest.approx(1)
    assert statistics.compute_ranges(0.95)["x"][1] < 0.51


def test_channel_statistics_equal_those_of_concatenated_batches():
    batches = np.float32(np.random.default_rng(0).normal(2, 3, (4, 2, 5, 3, 6)))
    statistics = ChannelStatistics(batches[0], needs_covariance=True)
    for batch in batches[1:]:
        statistics.update(batch)
    samples = np.moveaxis(batches, 2, 0).reshape(5, -1)
    np.testing.assert_array_equal(statistics.minima, samples.min(axis=1))
    np.testing.assert_array_equal(statistics.maxima, samples.max(axis=1))
    np.testing.assert_allclose(statistics.means, samples.mean(axis=1), rtol=1e-5)
    expected = np.cov(samples, bias=True)
    np.testing.assert_allclose(statistics.compute_covariance(), expected, atol=1e-4)
