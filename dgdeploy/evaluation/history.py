"""The verdict log, and the status that decides whether a model file can be deployed.

The source of truth is the verdict log, keyed by the file's SHA-256. A model card only records what
was known when the file was written, so it is used only where the log has no record.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.model_directory import REJECTED_DIRECTORY, ModelDirectory
from dgdeploy.artifacts.reference_set import ReferenceSet
from dgdeploy.artifacts.resolve import find_model_store
from dgdeploy.artifacts.run import Run
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.gate import DEFAULT_MAX_ACCURACY_DROP
from dgdeploy.evaluation.parity import check_parity
from dgdeploy.evaluation.results import ParityResult, get_worst_status
from dgdeploy.runtime.card import Calibration, ModelCard, read_card, read_engine
from dgdeploy.utils.filesystem import compute_file_sha256

logger = logging.getLogger(__name__)

Status = Literal["pass", "unproven", "fail", "unverified"]

_STALE_MESSAGE = (
    "It was written before the run's latest `dgdeploy calibrate`, so its temperature and review "
    "thresholds are stale. Export or build it again."
)


@dataclass(frozen=True)
class ModelFileStatus:
    """A model file and its status."""

    path: Path
    name: str
    """The name that messages give the file."""
    card: ModelCard
    verdicts: list[ParityResult]
    """The file's latest result for each backend and device."""
    status: Status
    blockers: list[str]
    """The reasons why the file cannot be deployed, one sentence each. Empty if it can."""
    is_stale: bool = False
    """Whether the file lacks the latest calibration of its run."""

    @property
    def can_ship(self) -> bool:
        """Whether `pack` includes the file and `bench` may recommend it."""
        return not self.blockers

    @property
    def failed_backends(self) -> list[str]:
        """The backends whose latest verdict is `fail` on any device."""
        return sorted({result.backend for result in self.verdicts if not result.is_accepted()})

    def get_backend_status(self, backend: str, device: str) -> Status:
        """Return the verdict on `backend`: from `device`, or else the worst from other devices."""
        backend_results = [result for result in self.verdicts if result.backend == backend]
        device_results = [result for result in backend_results if result.device == device]
        if backend_results:
            return get_worst_status(result.verdict for result in device_results or backend_results)
        return self.status if self.path.suffix == ".plan" else "unverified"

    def is_accepted_on(self, backend: str, device: str) -> bool:
        """Return whether the file can be deployed and was accepted on `backend`."""
        status = self.get_backend_status(backend, device)
        if status == "unverified":  # a bundle from release 0.4 has cards, but no verdict log
            return self.can_ship and backend in self.card.backends
        return self.can_ship and status != "fail"


def verify_and_log(
    model_path: Path,
    reference_set: ReferenceSet,
    *,
    backend: str | None = None,
    tolerance: float = DEFAULT_MAX_ACCURACY_DROP,
    min_recall: float = 0,
    cuda_graphs: bool = False,
    fast: bool = False,
    require_log: bool = False,
) -> ParityResult:
    """Run the parity check, and append its result to the verdict log of the set's run or bundle.

    Args:
        model_path: An ONNX file or a TensorRT engine.
        reference_set: The images and logits to compare the file with.
        backend: The backend to run the file on. By default, the one that `Classifier` selects.
        tolerance: The largest allowed accuracy drop in a domain, as a fraction.
        min_recall: The lowest allowed recall of a class, as a fraction.
        cuda_graphs: Whether to run an engine as a CUDA graph.
        fast: Whether to use the faster paths of `check_parity`.
        require_log: Whether a failure to write the log is an error. By default it is ignored, so
            that a file in a read-only directory can be verified.

    Raises:
        DgdeployError: If the file cannot be run, or is not from the set's checkpoint.
        OSError: If `require_log` is true and the log cannot be written.
    """
    result = check_parity(
        model_path,
        reference_set,
        backend=backend,
        tolerance=tolerance,
        min_recall=min_recall,
        cuda_graphs=cuda_graphs,
        fast=fast,
    )
    try:
        reference_set.store.add_verdict(result)
    except OSError:
        if require_log:
            raise
    return result


def is_required_backend(card: ModelCard, backend: str) -> bool:
    """Return whether a failure on `backend` fails the whole file that has `card`.

    A file is deployed on the backends that its card lists, and the runtime selects one of them by
    default. An fp16 file targets `cuda`, even if it was exported on a machine without a GPU.
    """
    if card.precision == "fp16" and backend == "cuda":
        return True
    return not card.backends or backend in card.backends


def list_file_statuses(model_directory: ModelDirectory) -> list[ModelFileStatus]:
    """Return the status of each model file in `model_directory`, including rejected ones."""
    verdict_log = list(model_directory.load_verdicts(ParityResult))
    calibration = Run(model_directory.directory).load_latest_calibration()
    files = [
        compute_status(path, verdict_log, path.relative_to(model_directory.directory).as_posix())
        for path in model_directory.list_model_files()
    ]
    return [_mark_if_stale(file, calibration) for file in files]


def load_status(path: Path, store_directory: PathLike | None = None) -> ModelFileStatus:
    """Return the status of one model file, which may be outside its run or bundle.

    Args:
        path: An ONNX file or a TensorRT engine.
        store_directory: A run or a bundle whose verdict log is also read.

    Raises:
        DgdeployError: If the file, its card or a verdict log cannot be read.
    """
    directories = [path.parent]
    with suppress(DgdeployError):  # the file was copied without its run or bundle
        directories.append(find_model_store(path).directory)
    if store_directory:
        directories.append(Path(store_directory))
    unique_directories = dict.fromkeys(directory.resolve() for directory in directories)
    verdict_log: list[ParityResult] = []
    calibration = None
    for directory in unique_directories:
        verdict_log.extend(ModelDirectory(directory).load_verdicts(ParityResult))
        calibration = Run(directory).load_latest_calibration() or calibration
    return _mark_if_stale(compute_status(path, verdict_log, path.name), calibration)


def _mark_if_stale(file: ModelFileStatus, calibration: Calibration | None) -> ModelFileStatus:
    """Block `file` if its card lacks `calibration`. A bundle or an uncalibrated run has None."""
    if calibration is None or file.card.calibration == calibration:
        return file
    return replace(file, blockers=[*file.blockers, _STALE_MESSAGE], is_stale=True)


def warn_if_failed_elsewhere(path: Path, store_directory: Path, result: ParityResult) -> None:
    """Log a warning if `result` accepts the file at `path`, but it is stale or has failed."""
    file = load_status(path, store_directory)
    if result.is_accepted() and (file.status == "fail" or file.is_stale):
        logger.warning(f"{file.name} still cannot ship. {' '.join(file.blockers)}")


def compute_status(path: Path, verdict_log: list[ParityResult], name: str) -> ModelFileStatus:
    """Return the status of a model file.

    Args:
        path: An ONNX file or a TensorRT engine.
        verdict_log: The logged results, oldest first.
        name: The name that messages give the file.

    Raises:
        DgdeployError: If the file or its card cannot be read.
    """
    card = read_card(path)
    sha256 = compute_file_sha256(path)
    is_rejected = path.absolute().parent.name == REJECTED_DIRECTORY
    results = _select_latest(result for result in verdict_log if result.sha256 == sha256)
    same_name_results = [result for result in verdict_log if result.model == path.name]
    if is_rejected and not results and path.suffix == ".onnx":
        # Release 0.4 rewrote a rejected file's card after verifying it, which changed its hash.
        results = _select_latest(
            result for result in same_name_results if not result.is_accepted(strict=True)
        )

    status: Status = "unverified"
    blockers = []
    if results:
        required_results = [
            result for result in results if is_required_backend(card, result.backend)
        ]
        deciding_results = required_results or results
        status = get_worst_status(result.verdict for result in deciding_results)
        blockers = [
            _describe_failure(result) for result in deciding_results if not result.is_accepted()
        ]
    elif path.suffix == ".plan":
        status, blockers = _compute_unlogged_engine_status(path, verdict_log)
    elif same_name_results:
        blockers = ["It has changed since it was last verified. Run `dgdeploy verify` on it."]
    if is_rejected:
        status = "fail"
        blockers = blockers or [
            "It was rejected when it was written, by --strict or at an earlier tolerance."
        ]
    return ModelFileStatus(
        path=path, name=name, card=card, verdicts=results, status=status, blockers=blockers
    )


def _select_latest(results: Iterable[ParityResult]) -> list[ParityResult]:
    """Return the last result for each backend and device."""
    latest_results = {(result.backend, result.device): result for result in results}
    return list(latest_results.values())


def _describe_failure(result: ParityResult) -> str:
    first_failure = result.failures[0] if result.failures else ""
    return f"It failed on {result.backend} ({result.device}): {first_failure}"


def _compute_unlogged_engine_status(
    path: Path, verdict_log: list[ParityResult]
) -> tuple[Status, list[str]]:
    """Return an engine's status and blockers from its metadata, or else from its ONNX file."""
    _, metadata = read_engine(path)
    if metadata.verdict == "fail":
        return "fail", ["It failed when it was built."]
    onnx_path = path.parent / Path(metadata.onnx).name
    if (
        metadata.verdict == "unverified"
        and onnx_path.suffix == ".onnx"
        and onnx_path.is_file()
        and compute_file_sha256(onnx_path) == metadata.onnx_sha256
        and compute_status(onnx_path, verdict_log, onnx_path.name).status == "fail"
    ):
        return "fail", [f"It is unverified, and was built from {onnx_path.name}, which has failed."]
    return metadata.verdict, []
