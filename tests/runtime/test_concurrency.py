"""The switch from the calling thread to a thread pool, on a simulated clock."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from dgdeploy.data.image_source import ImageSource
from dgdeploy.data.image_stats import scan_images
from dgdeploy.data.index import Sample
from dgdeploy.data.issues import IssueCollector
from dgdeploy.runtime import concurrency
from dgdeploy.runtime.concurrency import map_inline_while_fast
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.runtime.streaming import CollectionReader, map_batches
from tests.helpers.graphs import make_frames


class SimulatedClock:
    def __init__(self):
        self.seconds = 0.0
        self.seconds_per_read = 0.0

    def read(self):
        self.seconds += self.seconds_per_read
        return self.seconds

    def advance_time(self, seconds):
        self.seconds += seconds


@pytest.fixture
def clock(monkeypatch):
    simulated_clock = SimulatedClock()
    monkeypatch.setattr(concurrency, "time", SimpleNamespace(perf_counter=simulated_clock.read))
    return simulated_clock


@pytest.mark.parametrize(
    ("durations", "images_per_item", "expected_count"),
    [
        ([], 1, 0),
        ([5.0] + [0.0002] * 999, 1, 1000),  # the first call loads a library
        (([0.0002] * 199 + [0.02]) * 5, 1, 1000),  # occasional pauses
        ([0.001] * 1000, 4, 1000),
        ([0.1] * 1000, 1, 2),
        ([0.0002] * 900 + [0.1] * 100, 1, 901),  # fast items earn no credit for slow ones
    ],
)
def test_map_inline_while_fast_leaves_slow_items_in_the_iterator(
    clock, durations, images_per_item, expected_count
):
    items = iter(durations)
    results = list(map_inline_while_fast(clock.advance_time, items, images_per_item))
    assert len(results) == expected_count
    assert list(items) == durations[expected_count:]


@pytest.mark.parametrize("seed", range(5))
def test_map_batches_keeps_order_across_the_switch_to_threads(clock, seed):
    first_slow_item, item_count = sorted(np.random.default_rng(seed).integers(4, 300, 2).tolist())
    item_count += 10
    caller = threading.current_thread()

    def process_batch(batch, is_throughput):
        assert is_throughput == (len(batch) == 4)
        clock.advance_time(1 if first_slow_item in batch else 0)
        return [(item, threading.current_thread() is caller) for item in batch]

    results = map_batches(
        process_batch,
        CollectionReader(iter(range(item_count))),
        latency_batch_size=1,
        throughput_batch_size=4,
        latency_count=0,
        worker_count=3,
    )
    expected = [(item, item // 4 <= first_slow_item // 4) for item in range(item_count)]
    assert list(results) == expected


@pytest.mark.parametrize("seconds_per_image", [0, 0.005, 1])
def test_image_readers_keep_order_across_the_switch_to_threads(clock, tmp_path, seconds_per_image):
    clock.seconds_per_read = seconds_per_image
    frames = make_frames(30)
    paths = [tmp_path / f"{index}.png" for index in range(len(frames))]
    for frame, path in zip(frames, paths, strict=True):
        Image.fromarray(frame).save(path)

    samples = [Sample(path.name, None) for path in paths]
    file_hash = scan_images(tmp_path, samples, None, IssueCollector())["file_hash"]
    source = ImageSource(paths.__getitem__, file_hash, PreprocessConfig(*frames.shape[1:3]))
    np.testing.assert_array_equal(np.concatenate(list(source.iter_batches(4))), frames)
