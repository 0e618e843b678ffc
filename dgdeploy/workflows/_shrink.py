"""`shrink`: compress a run's model while keeping the accuracy of every source domain."""

import math
from pathlib import Path

import msgspec

from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.resolve import find_run
from dgdeploy.artifacts.run import Run, check_directory_unused, create_run_directory
from dgdeploy.compression.search import SHIFT_TOLERANCE_FACTOR, CompressionSearch, Trial
from dgdeploy.data.index import DatasetIndex
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.gate import DEFAULT_MAX_ACCURACY_DROP, compare_predictions
from dgdeploy.evaluation.latency import measure_speedup
from dgdeploy.evaluation.parity import check_tolerance
from dgdeploy.evaluation.results import DomainResult
from dgdeploy.runtime.backends.onnxruntime_cpu import create_inference_function
from dgdeploy.runtime.postprocess import decide_classes
from dgdeploy.training.device import select_device
from dgdeploy.training.finalize import store_model
from dgdeploy.training.stripping import strip_run
from dgdeploy.utils.filesystem import staging_directory

_SPEEDUP_MEASUREMENT_SECONDS = 0.5


class ShrinkResult(msgspec.Struct, frozen=True):
    """The trials of a search, and a comparison of the selected model with its parent."""

    parent: Path
    trials: list[Trial]
    run: Path | None = None
    """The new run's directory, or None if no trial kept its accuracy."""
    chosen: Trial | None = None
    speed_up: float | None = None
    """The parent's fp32 latency divided by the new model's, on this machine's `cpu` backend."""
    domains: dict[str, DomainResult] = {}
    held_out_regressions: list[str] = msgspec.field(default_factory=list, name="vetoes")
    """A message for each held-out domain whose accuracy drop exceeds twice the tolerance."""

    @property
    def accepted(self) -> bool:
        """Whether there is a new run and it has no held-out regression."""
        return self.run is not None and not self.held_out_regressions


def shrink(
    run: Run | PathLike | None = None,
    *,
    minutes: float = 20,
    tolerance: float = DEFAULT_MAX_ACCURACY_DROP,
    out: PathLike | None = None,
    data: PathLike | None = None,
) -> ShrinkResult:
    """Search over input sizes and block widths, and store the best model as a new run.

    The search reads source domains only. If accuracy in a held-out domain then drops by more than
    twice `tolerance`, the run is kept but does not become the latest. The search is not repeated.

    Args:
        run: The parent run or its directory. By default, the latest run.
        minutes: The time budget of the search. The first trial always gets one epoch.
        tolerance: The acceptable accuracy drop in each source domain, as a fraction.
        out: The new run's directory. By default, a new directory under `runs/`.
        data: The directory of the parent's images, if they have moved.

    Returns:
        The trials and, if one kept its accuracy, the new run compared with its parent.

    Raises:
        DgdeployError: `minutes` or `tolerance` is out of range, `out` is in use, or the parent is
            missing, unfinished or an imported ONNX graph.
    """
    check_tolerance(tolerance)
    if not 0 < minutes < math.inf:
        raise DgdeployError(f"minutes must be finite and greater than 0, got {minutes}.")
    if out:
        check_directory_unused(Path(out))
    parent = find_run(run)
    split = parent.load_split(data)
    device_context = select_device(parent.recipe.train)
    staging_parent = Path(out).resolve().parent if out else parent.directory
    with device_context.apply_settings():
        search = CompressionSearch(parent, split, device_context, 60 * minutes, tolerance)
        with staging_directory(staging_parent) as work_directory:
            student = search.run(work_directory)
            if student is None:
                return ShrinkResult(parent=parent.directory, trials=search.trials)
            store_model(
                student.model,
                student.epochs,
                student.run,
                split,
                student.device_context,
                search.start_time,
            )
            student_run = student.run.move_to(Path(out) if out else create_run_directory("shrunk"))

    domains = _compare_runs(parent, student_run, split.evaluation, tolerance)
    regressions = _find_held_out_regressions(domains, tolerance)
    if not regressions:
        student_run.make_latest()
    return ShrinkResult(
        parent=parent.directory,
        trials=search.trials,
        run=student_run.directory,
        chosen=student.trial,
        speed_up=_measure_fp32_speedup(parent, student_run),
        domains=domains,
        held_out_regressions=regressions,
    )


def _compare_runs(
    parent: Run, student: Run, index: DatasetIndex, tolerance: float
) -> dict[str, DomainResult]:
    """Compare the two runs' stored predictions on `index`, by domain."""
    return compare_predictions(
        index,
        decide_classes(parent.load_reference_logits(index.file_hash)),
        decide_classes(student.load_reference_logits(index.file_hash)),
        held_out=parent.recipe.data.held_out,
        tolerance=tolerance,
    ).domains


def _find_held_out_regressions(domains: dict[str, DomainResult], tolerance: float) -> list[str]:
    return [
        f"In held-out domain {name}, accuracy dropped by {100 * result.accuracy_drop:.1f} points."
        for name, result in domains.items()
        if result.held_out and result.accuracy_drop > SHIFT_TOLERANCE_FACTOR * tolerance
    ]


def _measure_fp32_speedup(parent: Run, student: Run) -> float:
    models = []
    for run in (parent, student):
        infer = create_inference_function(strip_run(run).graph.SerializeToString())
        models.append((infer, run.metadata.pixels))
    return measure_speedup(models, _SPEEDUP_MEASUREMENT_SECONDS)
