"""Dropping of the frames that a live source produces while the model is busy."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from copy import deepcopy
from typing import TypeVar

from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.streaming import PrefetchReader

T = TypeVar("T")


def drop_stale_frames(frames: Iterable[T], *, copy: bool = True) -> Generator[T, None, None]:
    """Read `frames` on a background thread, and yield only the newest item each time.

    No item is yielded twice, and the last one is never dropped. `Classifier.predict_many` does not
    read ahead of the result. Closing or dropping the result stops the thread.

    Args:
        frames: A live source. An item may be a tuple, as from `enumerate(frames)`.
        copy: Whether to copy each item before the next is read. Pass False only if the source
            never reuses a buffer.

    Yields:
        The newest item. If there is none since the last one, this waits for it.

    Raises:
        DgdeployError: An item cannot be copied. An exception from `frames` is also raised, after
            the last item.
    """
    _thread_local = threading.local()  # `predict_many` never prefetches a source that holds one
    reader = _NewestItemReader(map(_copy_item, frames) if copy else iter(frames))
    del frames  # the thread then holds the only reference, and releases the source when it ends
    with closing(reader):
        while batch := reader.read_batch(1, block=True):
            yield batch[0]


class _NewestItemReader(PrefetchReader[T]):
    """Replaces its one buffered item with the next, so it never reaches its capacity and waits."""

    def __init__(self, items: Iterator[T]) -> None:
        super().__init__(items, capacity=2)

    def _read_source(self, items: Iterator[T]) -> None:
        self._buffer = deque(maxlen=1)
        super()._read_source(items)


def _copy_item(item: T) -> T:
    try:
        return deepcopy(item)
    except TypeError as error:
        raise DgdeployError(
            f"Cannot copy a {type(item).__name__} from frames: {error}. Yield NumPy arrays or "
            "bytes, or pass copy=False if the source never reuses a buffer."
        ) from error
