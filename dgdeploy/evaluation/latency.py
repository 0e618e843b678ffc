"""Latency percentiles, throughput and peak memory."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from dgdeploy.array_types import ImageArray
from dgdeploy.runtime.pixels import PreprocessConfig

_MIN_CALL_COUNT = 20
_INTERLEAVED_ROUND_COUNT = 5
_WARMUP_FRACTION = 0.1  # of the measurement's duration


class Percentiles(msgspec.Struct, frozen=True):
    """Latency percentiles in milliseconds."""

    p50: float
    p90: float
    p99: float


class Latency(Percentiles, frozen=True):
    """The latency percentiles and throughput of repeated calls."""

    call_count: int = msgspec.field(name="calls")
    images_per_second: float


def compute_percentiles(durations_ms: Sequence[float]) -> Percentiles:
    """Return p50, p90 and p99 without interpolation, so that each is a measured duration."""
    p50, p90, p99 = np.percentile(durations_ms, (50, 90, 99), method="higher").tolist()
    return Percentiles(p50=p50, p90=p90, p99=p99)


def measure_latency(
    call: Callable[[], object],
    seconds: float,
    *,
    batch_size: int = 1,
    rate: float | None = None,
    clock: Callable[[], float] = time.perf_counter,
    sleep: Callable[[float], object] = time.sleep,
) -> Latency:
    """Warm up, then time `call` repeatedly. No outlier is discarded.

    Args:
        call: The function to time.
        seconds: The duration of the measurement. It is extended to reach 20 calls.
        batch_size: The number of images that one call processes.
        rate: The calls to start per second, as a camera would. Caches go cold and clock
            frequencies drop between paced calls. By default, calls run back to back.
        clock: Returns the current time in seconds.
        sleep: Waits for a number of seconds.
    """
    durations_ms, elapsed_seconds = _time_calls(call, seconds, _MIN_CALL_COUNT, rate, clock, sleep)
    return _summarize_durations(durations_ms, elapsed_seconds, batch_size)


def measure_interleaved(
    calls: Sequence[Callable[[], object]],
    seconds: float,
    *,
    batch_size: int = 1,
    rate: float | None = None,
    clock: Callable[[], float] = time.perf_counter,
    sleep: Callable[[float], object] = time.sleep,
) -> list[Latency]:
    """Time each of `calls` in round-robin order, so that a system slowdown affects all equally.

    Each function is timed for `seconds`. The other arguments are those of `measure_latency`.
    """
    round_seconds = seconds / _INTERLEAVED_ROUND_COUNT
    min_call_count = _MIN_CALL_COUNT // _INTERLEAVED_ROUND_COUNT
    all_durations_ms: list[list[float]] = [[] for _ in calls]
    total_seconds = [0.0] * len(calls)
    for _ in range(_INTERLEAVED_ROUND_COUNT):
        for index, call in enumerate(calls):
            durations_ms, elapsed_seconds = _time_calls(
                call, round_seconds, min_call_count, rate, clock, sleep
            )
            all_durations_ms[index].extend(durations_ms)
            total_seconds[index] += elapsed_seconds
    return [
        _summarize_durations(durations_ms, elapsed_seconds, batch_size)
        for durations_ms, elapsed_seconds in zip(all_durations_ms, total_seconds, strict=True)
    ]


def measure_speedup(
    models: Iterable[tuple[Callable[[ImageArray], object], PreprocessConfig]], seconds: float
) -> float:
    """Return the median latency of the first of two `models` divided by that of the second.

    Each model is an inference function with its preprocessing, and is timed at batch size 1.
    """
    calls = [
        partial(infer, np.zeros((1, config.height, config.width, 3), np.uint8))
        for infer, config in models
    ]
    baseline_latency, candidate_latency = measure_interleaved(calls, seconds)
    return baseline_latency.p50 / candidate_latency.p50


def _time_calls(
    call: Callable[[], object],
    seconds: float,
    min_call_count: int,
    rate: float | None,
    clock: Callable[[], float],
    sleep: Callable[[float], object],
) -> tuple[list[float], float]:
    """Return each call's duration in milliseconds and the elapsed seconds, excluding warm-up."""
    warmup_end_time = clock() + _WARMUP_FRACTION * seconds
    call()
    while clock() < warmup_end_time:
        call()
    durations_ms: list[float] = []
    start_time = clock()
    while len(durations_ms) < min_call_count or clock() - start_time < seconds:
        call_start_time = clock()
        call()
        durations_ms.append(1000 * (clock() - call_start_time))
        if rate:
            next_call_time = start_time + len(durations_ms) / rate
            sleep(max(0.0, next_call_time - clock()))
    return durations_ms, clock() - start_time


def _summarize_durations(
    durations_ms: list[float], elapsed_seconds: float, batch_size: int
) -> Latency:
    percentiles = compute_percentiles(durations_ms)
    return Latency(
        p50=percentiles.p50,
        p90=percentiles.p90,
        p99=percentiles.p99,
        call_count=len(durations_ms),
        images_per_second=batch_size * len(durations_ms) / elapsed_seconds,
    )


def get_peak_memory() -> int | None:
    """Return the peak resident set size of this process in bytes, or None on Windows."""
    with suppress(OSError):  # on Linux, getrusage would include the parent process's peak
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM"):
                return int(line.split()[1]) * 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None
