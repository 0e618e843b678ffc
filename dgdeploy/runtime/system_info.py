"""The CPU's name and usable core count, and Jetson detection."""

import math
import os
import platform
from contextlib import suppress
from pathlib import Path

_CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")


def count_usable_cores() -> int:
    """Return the number of cores that the process's CPU affinity and cgroup quota allow."""
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = map(int, _CPU_QUOTA_PATH.read_text().split())
        return min(core_count or 1, math.ceil(quota / period))
    return core_count or 1


def get_thread_limit() -> int:
    """Return the thread count for an inference library, or 0 if the process may use every core.

    With 0, a library uses one thread per physical core and ignores affinity and quotas.
    """
    core_count = count_usable_cores()
    is_restricted = core_count < (os.cpu_count() or 1)
    return core_count if is_restricted else 0


def get_cpu_name() -> str:
    """Return the CPU's model name, for parity and benchmark results."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(("model name", "Model")):  # x86, Raspberry Pi
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def is_jetson() -> bool:
    """Return whether this is a Jetson, where JetPack provides TensorRT instead of pip."""
    return Path("/etc/nv_tegra_release").exists()
