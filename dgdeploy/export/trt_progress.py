"""Run a TensorRT build with a progress bar, and cancel it on Ctrl-C."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from dgdeploy.utils.progress import progress_bar

_TOTAL_TICKS = 1000


class _Phase(NamedTuple):
    start_fraction: float
    fraction_per_step: float
    completed_steps: int = 0

    @property
    def completed_fraction(self) -> float:
        return self.start_fraction + self.completed_steps * self.fraction_per_step


class PhaseTracker:
    """Converts nested build phases to a fraction of the build. A phase spans one parent step."""

    def __init__(self) -> None:
        self._phases: dict[str | None, _Phase] = {None: _Phase(0.0, 1.0)}

    def start_phase(self, name: str, parent_name: str | None, step_count: int) -> None:
        """Register the phase `name` within the current step of `parent_name`."""
        parent = self._phases.get(parent_name, self._phases[None])
        fraction_per_step = parent.fraction_per_step / max(step_count, 1)
        self._phases[name] = _Phase(parent.completed_fraction, fraction_per_step)

    def complete_step(self, name: str, step: int) -> float:
        """Record the zero-based `step` of phase `name`. Return the build's completed fraction."""
        phase = self._phases.get(name, _Phase(0.0, 0.0))._replace(completed_steps=step + 1)
        self._phases[name] = phase
        return min(1.0, phase.completed_fraction)


def build_with_progress(trt: Any, config: Any, title: str, build: Callable[[], Any]) -> Any:
    """Call `build` and return its result.

    It runs on a worker thread, because TensorRT discards a KeyboardInterrupt raised in a callback.

    Args:
        trt: The `tensorrt` or `tensorrt_rtx` module.
        config: The `IBuilderConfig` that `build` uses. Its progress monitor is replaced.
        title: The label of the progress bar.
        build: Builds the engine.
    """
    tracker = PhaseTracker()
    cancel_event = threading.Event()
    reported_ticks = 0

    class ProgressMonitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, name: str, parent_name: str | None, step_count: int) -> None:
            tracker.start_phase(name, parent_name, step_count)

        def step_complete(self, name: str, step: int) -> bool:
            nonlocal reported_ticks
            completed_ticks = int(_TOTAL_TICKS * tracker.complete_step(name, step))
            if completed_ticks > reported_ticks:
                advance(completed_ticks - reported_ticks)
                reported_ticks = completed_ticks
            return not cancel_event.is_set()

        def phase_finish(self, name: str) -> None:
            pass

    monitor = ProgressMonitor()  # this reference keeps it alive during the build
    config.progress_monitor = monitor
    with progress_bar(title, _TOTAL_TICKS) as advance, ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(build).result()
        finally:
            cancel_event.set()
