"""Memory use does not grow with the number of images."""

import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dgdeploy.artifacts.reference_file import read_reference, write_reference
from dgdeploy.config.schema import DataConfig
from dgdeploy.data.builder import read_index
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.training.image_cache import ImageCache
from tests.helpers.images import write_images


@contextmanager
def trace_memory():
    tracemalloc.start()
    try:
        yield tracemalloc.get_traced_memory
    finally:
        tracemalloc.stop()


def test_image_cache_stays_within_bound_across_epochs():
    write_images("data/x/a", count=200)
    index = read_index(DataConfig("data"))
    image_bytes = 128 * 128 * 3
    allocated_bytes = []
    with trace_memory() as get_memory:
        images = ImageCache(index, PreprocessConfig(128, 128), cache_bytes=50 * image_bytes)
        for _ in range(4):
            assert sum(len(batch) for batch in images.iter_batches(8)) == 200
            allocated_bytes.append(get_memory()[0])
    assert 50 * image_bytes <= allocated_bytes[0] < 75 * image_bytes
    assert allocated_bytes[-1] - allocated_bytes[0] < 5 * image_bytes


def test_reference_file_streams_10_000_classes():
    file_hashes = np.arange(2000, dtype=np.uint64)
    path = Path("reference.npz")
    batches = (np.full((20, 10_000), batch_index, np.float32) for batch_index in range(100))
    with trace_memory() as get_memory:
        write_reference(path, file_hashes, 10_000, batches)
        logits = read_reference(path, file_hashes)
        assert (logits[:, -1] == file_hashes // 20).all()
        assert get_memory()[1] < logits.nbytes / 10
    with np.load(path) as archive:
        assert (archive["logits"] == logits).all()
