import queue
import random
import threading
import time
from itertools import count, islice

import numpy as np
import pytest

from dgdeploy import Classifier, DgdeployError, drop_stale_frames
from tests.helpers.images import STORED_V1

TIMEOUT_SECONDS = 10


class ManualSource:
    """A source that produces items only when the test sends them."""

    def __init__(self, first_item):
        self._items = queue.Queue()
        self._items.put(first_item)

    def __iter__(self):
        while (item := self._items.get(timeout=TIMEOUT_SECONDS)) is not None:
            yield item
            self._items.task_done()

    def send_items(self, *items):
        """Return when the reader has stored all of `items`."""
        for item in items:
            self._items.put(item)
        self._items.join()

    def close(self):
        self._items.put(None)


def test_drop_stale_frames_yields_the_newest_item():
    generator = random.Random(0)
    source = ManualSource(0)
    frames = drop_stale_frames(source)
    newest = next(frames)
    for _ in range(50):
        items = range(newest + 1, newest + generator.randint(2, 40))
        source.send_items(*items)
        newest = next(frames)
        assert newest == items[-1]
    source.close()
    assert list(frames) == []


def test_drop_stale_frames_copies_a_reused_buffer():
    def iter_frames():
        buffer = np.zeros(4, np.uint8)
        for index in range(200):
            buffer[:] = index
            yield index, buffer
        buffer[:] = 255

    items = list(drop_stale_frames(iter_frames()))
    assert items[-1][0] == 199
    assert all((frame == index).all() for index, frame in items)


def test_drop_stale_frames_raises_source_error_after_last_item():
    def iter_frames():
        yield from range(5)
        raise OSError("unplugged")

    items = []
    with pytest.raises(OSError, match="unplugged"):
        items.extend(drop_stale_frames(iter_frames()))
    assert items[-1] == 4


def test_drop_stale_frames_rejects_uncopyable_item():
    with pytest.raises(DgdeployError, match=r"memoryview.*copy=False"):
        list(drop_stale_frames([memoryview(b"a")]))
    assert list(drop_stale_frames([memoryview(b"a")], copy=False)) == [b"a"]


def test_drop_stale_frames_releases_source_when_loop_ends():
    is_released = threading.Event()

    def iter_frames():
        try:
            for index in count():
                time.sleep(0.001)
                yield index
        finally:
            is_released.set()

    assert len(list(islice(drop_stale_frames(enumerate(iter_frames())), 3))) == 3
    assert is_released.wait(TIMEOUT_SECONDS)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_predict_many_does_not_prefetch_from_drop_stale_frames(is_wrapped):
    red, green, blue = (
        np.full((9, 9, 3), 200 * np.eye(3)[channel], np.uint8) for channel in range(3)
    )
    source = ManualSource(red)
    frames = drop_stale_frames(source)
    with Classifier(STORED_V1 / "run/model.onnx") as model:
        predictions = model.predict_many((frame for frame in frames) if is_wrapped else frames)
        labels = [next(predictions).label]
        for newest in (blue, red):
            for frame in (green, green, newest):
                source.send_items(frame)
                time.sleep(0.01)  # a prefetching thread would take the frame now
            labels.append(next(predictions).label)
        source.close()
        assert list(predictions) == []
    assert labels == ["007", "bleu foncé", "007"]
