"""Ordered, batched processing of a source that may block, with bounded read-ahead."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Generic, Protocol, TypeVar

from dgdeploy.runtime.concurrency import map_inline_while_fast, submit_task

T = TypeVar("T")
U = TypeVar("U")

# Lets a camera finish its current frame, so that the caller can release it after the loop.
_JOIN_TIMEOUT_SECONDS = 0.5


class BatchReader(Protocol[T]):
    """Splits a source into batches."""

    def read_batch(self, size: int, block: bool) -> list[T]:
        """Return up to `size` items. With `block`, an empty list means the end of the source."""

    def close(self) -> None:
        """Stop reading the source."""


class CollectionReader(Generic[T]):
    """Reads a source that never blocks, on the calling thread."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items = items

    def read_batch(self, size: int, block: bool) -> list[T]:
        return list(islice(self._items, size))

    def close(self) -> None:
        self._items = iter(())


class PrefetchReader(Generic[T]):
    """Reads up to `capacity` items ahead on a daemon thread, so that the source may block."""

    def __init__(self, items: Iterator[T], capacity: int) -> None:
        self._capacity = capacity
        self._buffer: deque[T] = deque()
        self._condition = threading.Condition()
        self._is_finished = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._read_source, items),
            name="dgdeploy-prefetch",
            daemon=True,
        )
        self._thread.start()

    def read_batch(self, size: int, block: bool) -> list[T]:
        """Return a full batch or nothing; with `block`, wait for one item and return any number.

        The source's exception is raised by the blocking call that follows its last item.
        """
        with self._condition:
            if block:
                self._condition.wait_for(lambda: self._buffer or self._is_finished)
                if not self._buffer and self._error:
                    raise self._error
            elif len(self._buffer) < size:
                return []
            self._condition.notify_all()
            return [self._buffer.popleft() for _ in range(min(size, len(self._buffer)))]

    def close(self) -> None:
        self._mark_finished()
        if threading.current_thread() is not self._thread:  # garbage collection runs on any thread
            self._thread.join(_JOIN_TIMEOUT_SECONDS)

    def _mark_finished(self) -> None:
        with self._condition:
            self._is_finished = True
            self._condition.notify_all()

    def _read_source(self, items: Iterator[T]) -> None:
        try:
            for item in items:
                with self._condition:
                    self._buffer.append(item)
                    self._condition.notify_all()
                    self._condition.wait_for(
                        lambda: len(self._buffer) < self._capacity or self._is_finished
                    )
                    if self._is_finished:
                        return
        except BaseException as error:  # `read_batch` raises it, even `SystemExit`
            self._error = error
        finally:
            self._mark_finished()


def map_batches(
    function: Callable[[list[T], bool], list[U]],
    reader: BatchReader[T],
    *,
    latency_batch_size: int,
    throughput_batch_size: int,
    latency_count: int,
    worker_count: int,
) -> Iterator[U]:
    """Apply `function` to batches on threads, and yield the results in order.

    This waits for `reader` only when every result has been yielded. If `latency_count` is 0,
    batches run on the calling thread for as long as they are too fast to gain from threads.

    Args:
        function: Maps a batch to its results. The second argument is True for a full batch of
            `throughput_batch_size`, which shows that the source is ahead of the workers.
        reader: The source. It is closed at the end.
        latency_batch_size: The batch size for the first `latency_count` items.
        throughput_batch_size: The batch size for later items.
        latency_count: The number of items before the batch size changes.
        worker_count: The number of threads. Twice as many batches may be pending.
    """
    pool = ThreadPoolExecutor(worker_count, "dgdeploy")
    pending: deque[Future[list[U]]] = deque()
    item_count = 0
    try:
        if latency_count == 0:
            yield from _map_batches_inline(function, reader, throughput_batch_size)
        while True:
            is_long_stream = item_count >= latency_count
            size = throughput_batch_size if is_long_stream else latency_batch_size
            batch = reader.read_batch(size, block=not pending)
            if batch:
                item_count += len(batch)
                is_throughput = is_long_stream and len(batch) == size
                pending.append(submit_task(pool, partial(function, batch), is_throughput))
            elif pending:
                yield from pending.popleft().result()
            else:
                return
            while pending and (pending[0].done() or len(pending) > 2 * worker_count):
                yield from pending.popleft().result()
    finally:
        reader.close()
        pool.shutdown(cancel_futures=True)


def _map_batches_inline(
    function: Callable[[list[T], bool], list[U]], reader: BatchReader[T], batch_size: int
) -> Iterator[U]:
    def process_batch(batch: list[T]) -> list[U]:
        return function(batch, len(batch) == batch_size)

    batches = iter(partial(reader.read_batch, batch_size, block=True), [])
    for results in map_inline_while_fast(process_batch, batches, batch_size):
        yield from results
