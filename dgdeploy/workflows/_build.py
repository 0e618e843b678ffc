"""The `build` workflow: an ONNX file to a TensorRT engine, verified if this machine can run it."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.model_directory import ModelDirectory
from dgdeploy.artifacts.model_store import ModelStore
from dgdeploy.artifacts.reference_set import ReferenceSet
from dgdeploy.artifacts.resolve import find_model, find_model_store
from dgdeploy.errors import DgdeployError, require_extra
from dgdeploy.evaluation.frame_inputs import open_reference
from dgdeploy.evaluation.gate import DEFAULT_MAX_ACCURACY_DROP
from dgdeploy.evaluation.history import load_status, verify_and_log
from dgdeploy.evaluation.parity import check_tolerance
from dgdeploy.evaluation.results import ParityResult
from dgdeploy.formatting import quote_argument
from dgdeploy.runtime.backends.tensorrt import TensorRTBackend
from dgdeploy.runtime.card import (
    Builder,
    EngineMetadata,
    ModelCard,
    get_engine_metadata_path,
    read_card,
    read_engine,
)
from dgdeploy.runtime.trt.library import get_extra_name
from dgdeploy.utils.filesystem import staging_directory

DEFAULT_MAX_BATCH_SIZE = 8
MAX_BATCH_SIZE = 1024
MAX_WORKSPACE_MIB = 2**20


class VerifiedEngineError(DgdeployError):
    """A build would replace a verified engine, and `force` is false."""


class BuildResult(msgspec.Struct, frozen=True):
    """A TensorRT engine and the result of its parity check."""

    path: Path
    size: int
    """In bytes."""
    accepted: bool
    """If false, the engine is in a `rejected` directory, and any earlier engine is unchanged."""
    verdict: ParityResult | None
    unverified: str | None
    """The reason why the parity check did not run, or None if it ran."""


def build(
    model: PathLike | None = None,
    *,
    rtx: bool = False,
    out: PathLike | None = None,
    max_batch: int | None = None,
    workspace: int = 1024,
    tolerance: float = DEFAULT_MAX_ACCURACY_DROP,
    strict: bool = False,
    force: bool = False,
    run: ModelStore | PathLike | None = None,
    data: PathLike | None = None,
) -> BuildResult:
    """Build a TensorRT engine, and run the parity check on it if this machine can.

    Args:
        model: An fp32, fp16 or int8-trt ONNX file. By default, the latest run's `model.onnx`.
        rtx: Build with TensorRT-RTX, which needs no GPU to build.
        out: The engine file to write. By default, `model.plan` next to the ONNX file, or
            `model.frame.plan` for a frame file.
        max_batch: The largest batch size of the engine. Larger batches are split. By default 8,
            or 1 for a frame file, whose engine needs memory for each whole frame.
        workspace: The temporary memory, in MiB, that one layer may use.
        tolerance: The largest allowed accuracy drop in a domain, as a fraction.
        strict: Reject an engine whose verdict is `unproven`, and build none that cannot be
            verified.
        force: Replace a verified engine even with an unverified one or one of another precision.
        run: The model's run or bundle, if the file is outside it.
        data: The directory of the run's images, if they have moved.

    Returns:
        The engine's path and parity result.

    Raises:
        VerifiedEngineError: If `force` is needed to replace the engine at `out`.
        DgdeployError: If an argument is invalid, the build fails, or the engine cannot be
            verified and either `strict` is set or `model` has failed the parity check.
    """
    check_tolerance(tolerance)
    _check_limits(max_batch, workspace)
    onnx_path = find_model(model)
    if onnx_path.suffix != ".onnx":
        raise DgdeployError(f"model must be an .onnx file, got {onnx_path}.")
    card = read_card(onnx_path)
    max_batch = _resolve_max_batch(max_batch, card)
    default_path = ModelDirectory(onnx_path.parent).get_engine_path(is_frame=bool(card.frame))
    engine_path = Path(out) if out else default_path
    if engine_path.suffix != ".plan":
        raise DgdeployError(f"--out must end in .plan, got {engine_path}.")
    builder: Builder = "tensorrt_rtx" if rtx else "tensorrt"
    with require_extra(get_extra_name(builder)):
        from dgdeploy.export.trt_builder import build_engine

    # A build takes minutes, so every precondition is checked first.
    reference_set = None
    store_directory = None
    unverified_reason = TensorRTBackend.get_unavailable_reason()
    try:
        reference_set = _load_readable_reference_set(onnx_path, run, data)
        store_directory = reference_set.store.directory
    except DgdeployError as error:
        if run or data:
            raise
        unverified_reason = unverified_reason or str(error)
    if strict and unverified_reason:
        raise DgdeployError(
            f"--strict requires the parity check, which cannot run. {unverified_reason}"
        )
    if not force:
        _check_replaceable(engine_path, onnx_path, unverified_reason, store_directory, rtx)
    if unverified_reason:
        _check_not_failed(onnx_path, unverified_reason, store_directory)

    with staging_directory(engine_path.parent) as directory:
        content, metadata = build_engine(
            onnx_path, builder, max_batch=max_batch, workspace=workspace
        )
        candidate_path = directory / engine_path.name
        candidate_path.write_bytes(content)
        _write_engine_metadata(candidate_path, metadata)
        result = None
        is_accepted = True
        if reference_set is not None and not unverified_reason:
            result = verify_and_log(candidate_path, reference_set, tolerance=tolerance)
            is_accepted = result.is_accepted(strict)
            _write_engine_metadata(candidate_path, replace(metadata, verdict=result.verdict))
        output_directory = ModelDirectory(engine_path.parent)
        output_path = output_directory.store_model_file(candidate_path, is_accepted)
    return BuildResult(
        path=output_path,
        size=len(content),
        accepted=is_accepted,
        verdict=result,
        unverified=unverified_reason,
    )


def _resolve_max_batch(max_batch: int | None, card: ModelCard) -> int:
    if max_batch is None:
        return 1 if card.frame else DEFAULT_MAX_BATCH_SIZE
    if max_batch > 1 and card.input_shape is None:
        raise DgdeployError(
            f"max_batch must be 1 for frames of any size, got {max_batch}. For batches, export "
            "with a fixed --frame-size."
        )
    return max_batch


def _check_limits(max_batch: int | None, workspace: int) -> None:
    if max_batch is not None and not 1 <= max_batch <= MAX_BATCH_SIZE:
        raise DgdeployError(f"max_batch must be from 1 to {MAX_BATCH_SIZE}, got {max_batch}.")
    if not 1 <= workspace <= MAX_WORKSPACE_MIB:
        raise DgdeployError(
            f"workspace must be from 1 to {MAX_WORKSPACE_MIB} MiB, got {workspace}."
        )


def _load_readable_reference_set(
    onnx_path: Path, run: ModelStore | PathLike | None, data: PathLike | None
) -> ReferenceSet:
    """Return the reference set for `onnx_path`, after checking that its inputs can be read."""
    store = find_model_store(onnx_path, run)
    card = read_card(onnx_path)
    reference_set = store.load_reference_set(data)
    reference_set.check_model(onnx_path.name, card)
    next(reference_set.iter_batches(card.pixels, 1))
    if card.frame:
        open_reference(store).close()
    return reference_set


def _check_replaceable(
    engine_path: Path,
    onnx_path: Path,
    unverified_reason: str | None,
    store_directory: Path | None,
    rtx: bool,
) -> None:
    """Raise if `engine_path` is verified, and an engine from `onnx_path` is not equivalent."""
    try:
        read_engine(engine_path)
    except DgdeployError:  # it is missing or damaged, so no usable engine is lost
        return
    existing = load_status(engine_path, store_directory)
    is_accepted_on_any_device = any(result.is_accepted() for result in existing.verdicts)
    if existing.status in ("fail", "unverified") and not is_accepted_on_any_device:
        return
    card = read_card(onnx_path)
    if unverified_reason:
        difference = f"cannot be verified here. {unverified_reason}"
    elif card.precision != existing.card.precision:
        difference = f"would be {card.precision}."
    elif card.frame != existing.card.frame:
        difference = (
            f"would take {card.frame.describe_frames() if card.frame else 'pixels, not frames'}."
        )
    elif card.provenance.checkpoint_sha256 != existing.card.provenance.checkpoint_sha256:
        difference = "would come from another checkpoint."
    else:
        return
    command = f"dgdeploy build {quote_argument(onnx_path)}"
    if rtx:
        command += " --rtx"
    raise VerifiedEngineError(
        f"{engine_path} is a verified {existing.card.precision} engine and was kept, because the "
        f"new engine {difference} Run `{command}` with --out for another path, or with --force "
        "to replace it."
    )


def _check_not_failed(
    onnx_path: Path, unverified_reason: str, store_directory: Path | None
) -> None:
    """Raise if the ONNX file of an engine that cannot be verified has the status `fail`."""
    onnx_file = load_status(onnx_path, store_directory)
    if onnx_file.status == "fail":
        raise DgdeployError(
            f"{onnx_path} cannot ship, and its engine cannot be verified here. "
            f"{' '.join(onnx_file.blockers)} {unverified_reason}"
        )


def _write_engine_metadata(engine_path: Path, metadata: EngineMetadata) -> None:
    content = msgspec.json.format(msgspec.json.encode(metadata)) + b"\n"
    get_engine_metadata_path(engine_path).write_bytes(content)
