"""Ordered maps on a thread pool or on the calling thread, and batching."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.system_info import count_usable_cores

T = TypeVar("T")
U = TypeVar("U")

_MAX_DEFAULT_THREAD_COUNT = 16
# A faster image is mostly interpreter time, and threads that contend for the GIL double it.
_MAX_INLINE_SECONDS_PER_IMAGE = 0.0004
_MAX_INLINE_EXCESS_SECONDS = 0.03  # tolerates a garbage collection or a preemption


def map_inline_while_fast(
    function: Callable[[T], U], items: Iterator[T], images_per_item: int = 1
) -> Iterator[U]:
    """Yield `function(item)` on the calling thread, until a thread pool would be faster.

    Args:
        function: Processes one item. Its first call may load a library, so it is not counted.
        items: The items. Those that are not processed stay in the iterator.
        images_per_item: The number of images in an item.
    """
    yield from map(function, islice(items, 1))
    excess_seconds = 0.0
    for item in items:
        start_time = time.perf_counter()
        result = function(item)
        excess_seconds += time.perf_counter() - start_time
        excess_seconds = max(0, excess_seconds - images_per_item * _MAX_INLINE_SECONDS_PER_IMAGE)
        yield result
        if excess_seconds > _MAX_INLINE_EXCESS_SECONDS:
            return


def ordered_map(
    function: Callable[[T], U], items: Iterable[T], threads: int | None = None
) -> Iterator[U]:
    """Apply `function` to `items` on a thread pool, and yield the results in order.

    At most `2 * threads` results are pending, which bounds the memory. By default, `threads` is
    the number of usable cores, up to 16.
    """
    threads = threads or min(count_usable_cores(), _MAX_DEFAULT_THREAD_COUNT)
    pending: deque[Future[U]] = deque()
    pool = ThreadPoolExecutor(threads, "dgdeploy")
    try:
        for item in items:
            pending.append(submit_task(pool, function, item))
            while pending and (pending[0].done() or len(pending) > 2 * threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def submit_task(pool: ThreadPoolExecutor, function: Callable[[T], U], item: T) -> Future[U]:
    """Submit `function(item)` to `pool`. Raise `DgdeployError` if no thread can start."""
    try:
        return pool.submit(function, item)
    except RuntimeError as error:
        raise DgdeployError(
            f"Cannot start a worker to read images ({error}). Free some memory, or raise "
            "the limit on threads."
        ) from error


def iter_batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield `items` in lists of `size`. The last list may be shorter."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
