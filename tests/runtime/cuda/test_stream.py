"""`Stream` on a real CUDA driver. These tests do not need TensorRT."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from dgdeploy import DgdeployError
from dgdeploy.runtime.cuda.driver import call_driver, find_gpu, get_gpu_unavailable_reason

pytestmark = pytest.mark.gpu
driver = pytest.importorskip("cuda.bindings.driver")
SHAPE = (4, 224, 224, 3)


@pytest.fixture
def stream():
    from dgdeploy.runtime.cuda.stream import Stream

    if reason := get_gpu_unavailable_reason("tensorrt"):
        pytest.skip(reason)
    with find_gpu().activate_context(), ExitStack() as exit_stack:
        yield Stream(exit_stack)


class IdentityEngine:
    """A substitute for an engine, which copies its input to its output."""

    def __init__(self, stream):
        self.stream = stream
        self.source, self.target = (stream.allocate_buffer(SHAPE, np.uint8) for _ in range(2))
        self.enqueue_count = 0

    def enqueue_copy(self):
        self.enqueue_count += 1
        size, handle = self.source.host.nbytes, self.stream.handle
        call_driver(driver.cuMemcpyDtoDAsync, self.target.device, self.source.device, size, handle)

    def assert_round_trip(self, seed, batch_size, launch):
        pixels = np.random.default_rng(seed).integers(1, 256, SHAPE, np.uint8)
        self.source.host[:], self.target.host[:] = pixels, 0
        self.stream.copy_to_device(self.source, batch_size)
        launch()
        self.stream.copy_to_host(self.target, batch_size)
        self.stream.synchronize()
        np.testing.assert_array_equal(self.target.host[:batch_size], pixels[:batch_size])
        assert not self.target.host[batch_size:].any()


@pytest.mark.parametrize("batch_size", [1, 4])
def test_stream_copies_only_batch_size_items(stream, batch_size):
    engine = IdentityEngine(stream)
    engine.assert_round_trip(0, batch_size, engine.enqueue_copy)


def test_launch_graph_captures_once(stream):
    engine = IdentityEngine(stream)
    for capture_count in (1, 2):
        for seed in range(3):
            engine.assert_round_trip(
                (capture_count, seed), 4, lambda: stream.launch_graph(engine.enqueue_copy)
            )
        assert engine.enqueue_count == capture_count
        stream.destroy_graph()


def test_stream_is_usable_after_failed_capture(stream):
    def raise_error():
        raise DgdeployError("no kernels")

    with pytest.raises(DgdeployError, match="no kernels"):
        stream.launch_graph(raise_error)
    engine = IdentityEngine(stream)
    engine.assert_round_trip(0, 4, engine.enqueue_copy)


def test_stream_is_usable_from_second_thread(stream):
    engine = IdentityEngine(stream)

    def use_stream():
        with find_gpu().activate_context():
            engine.assert_round_trip(0, 4, engine.enqueue_copy)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(use_stream).result()


def test_get_elapsed_ms_measures_time_between_events(stream):
    buffer = stream.allocate_buffer(SHAPE, np.uint8)
    events = [stream.create_event() for _ in range(2)]
    stream.record_event(events[0])
    stream.copy_to_device(buffer, 4)
    stream.record_event(events[1])
    stream.synchronize()
    (milliseconds,) = stream.get_elapsed_ms(events)
    assert milliseconds > 0
