"""The `export` workflow: a finished run to verified ONNX files and a TensorRT engine."""

from contextlib import closing
from pathlib import Path

import msgspec
import onnx
from msgspec.structs import replace

from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.reference_set import ReferenceSet
from dgdeploy.artifacts.resolve import find_run
from dgdeploy.artifacts.run import Run
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.frame_inputs import convert_reference_set
from dgdeploy.evaluation.gate import DEFAULT_MAX_ACCURACY_DROP
from dgdeploy.evaluation.history import is_required_backend, verify_and_log
from dgdeploy.evaluation.latency import measure_speedup
from dgdeploy.evaluation.parity import check_tolerance
from dgdeploy.evaluation.results import ParityResult
from dgdeploy.export.card_builder import build_card
from dgdeploy.export.frame_graph import build_frame_model
from dgdeploy.export.onnx_utils import save_model
from dgdeploy.formatting import format_install_command
from dgdeploy.quantization.accuracy_control import QuantizationReport, create_quantizer
from dgdeploy.quantization.calibration import iter_calibration_images
from dgdeploy.quantization.fp16 import to_fp16
from dgdeploy.quantization.qdq import CPU_SCHEME, TENSORRT_SCHEME
from dgdeploy.runtime.backends import list_installed_backends, open_backend
from dgdeploy.runtime.card import Calibration, ModelCard, Precision
from dgdeploy.runtime.cuda.driver import get_gpu_unavailable_reason
from dgdeploy.runtime.frame import FrameConfig, FrameSize, create_frame_config
from dgdeploy.runtime.image_decode import Channels
from dgdeploy.runtime.trt.library import get_library_unavailable_reason
from dgdeploy.training.stripping import strip_run
from dgdeploy.utils.filesystem import staging_directory
from dgdeploy.workflows._build import BuildResult, VerifiedEngineError, build


class ExportedFile(msgspec.Struct, frozen=True):
    """One ONNX file, with its parity result on each installed backend."""

    path: Path
    size: int
    """In bytes."""
    accepted: bool
    """If false, the file is in the run's `rejected` directory."""
    verdicts: list[ParityResult]
    quantization: QuantizationReport | None = msgspec.field(name="repair", default=None)
    """For an int8 file: the corrections that were needed to match fp32."""
    speed_ups: dict[str, float] = {}
    """For `model.int8.onnx`: its speedup over fp32 on each backend of this machine."""
    excluded_backends: dict[str, str] = {}
    """The reason for each installed backend that the file's card does not list."""


class ExportResult(msgspec.Struct, frozen=True):
    """The modules that `export` removed and the files that it wrote."""

    run: Path
    stripped: list[str]
    """A description of each training-only module that was removed or folded."""
    trained_parameters: int
    shipped_parameters: int
    files: list[ExportedFile]
    plan: BuildResult | None = None
    """The TensorRT engine, if one was built."""
    plan_source: str | None = None
    """The ONNX file to build an engine from: fp16 if requested, or else fp32. None if rejected."""
    plan_error: str | None = None
    """The error of a failed build, on a machine with TensorRT and a GPU."""
    plan_skipped: str | None = None
    """The reason why no engine was built, if it would have replaced a verified one."""
    calibration: Calibration | None = None
    """The result of `calibrate` that the files' cards have."""
    frame: FrameConfig | None = None
    """The frames that the frame files take, if any were requested."""
    removed: list[Path] = []
    """The frame files of an earlier export that were deleted, because they had become stale."""


def export(
    run: Run | PathLike | None = None,
    *,
    fp16: bool = False,
    int8: bool = False,
    frame_size: FrameSize | None = None,
    channels: Channels = "rgb",
    plan: bool = True,
    tolerance: float = DEFAULT_MAX_ACCURACY_DROP,
    strict: bool = False,
    data: PathLike | None = None,
) -> ExportResult:
    """Remove a model's training-only modules, write it as ONNX, and check each file's parity.

    Each file's card gets the temperature and review thresholds of the run's latest `calibrate`.
    Frame files of an earlier export are deleted if they have another calibration, or if this export
    writes frame files for other frames.

    Args:
        run: A run or its directory. By default, the latest run.
        fp16: Also write `model.fp16.onnx`.
        int8: Also write `model.int8.onnx` for CPUs and `model.int8-trt.onnx` for TensorRT.
            The int8 and fp16 files are calibrated on source images and their corrupted copies.
        frame_size: Also write `model.frame.onnx`, and a frame file for each other precision. They
            take raw frames of this (width, height), or of "any" size, and output probabilities.
        channels: The channel order of those frames.
        plan: Also build the TensorRT engine `model.plan`, if this machine has TensorRT and a GPU.
            With `frame_size`, it is `model.frame.plan`. A verified engine of another precision is
            kept.
        tolerance: The largest allowed accuracy drop in a domain, as a fraction.
        strict: Also reject a file whose verdict is `unproven`.
        data: The directory of the run's images, if they have moved.

    Returns:
        Each file with its parity results. A rejected file or a failed engine build is reported
        in the result, and does not raise.

    Raises:
        DgdeployError: If an argument is invalid, the run is unfinished, damaged or locked, its
            images cannot be read, or no backend can run a file.
    """
    check_tolerance(tolerance)
    frame_config = create_frame_config(frame_size, channels)
    run = find_run(run)
    split = run.load_split(data)
    stripped_model = strip_run(run)
    graph = stripped_model.graph
    source_card = build_card(run, split, graph)
    reference_set = run.load_reference_set(data)

    accepted_graphs: dict[Precision, onnx.ModelProto] = {}

    def export_file(model: onnx.ModelProto, precision: Precision) -> ExportedFile:
        file_card = replace(card, precision=precision)
        file = _verify_and_store(model, file_card, reference_set, tolerance, strict)
        if file.accepted and frame_config:
            accepted_graphs[precision] = model
        return file

    with run.acquire_lock():
        calibrations = run.load_calibrations()
        card = calibrations[-1].apply_to(source_card) if calibrations else source_card
        fp32_file = export_file(graph, "fp32")
        files = [fp32_file]
        engine_source = fp32_file
        if fp16:
            fp16_graph = to_fp16(graph, iter_calibration_images(split, card.pixels))
            engine_source = export_file(fp16_graph, "fp16")
            files.append(engine_source)
        if int8:
            # The calibration images may be held out, so their temperature must not select layers.
            quantizer = create_quantizer(graph, split, source_card, tolerance)
            for scheme in (CPU_SCHEME, TENSORRT_SCHEME):
                int8_graph, report = quantizer.build_quantized_model(scheme)
                int8_file = replace(export_file(int8_graph, scheme.precision), quantization=report)
                if scheme is CPU_SCHEME:
                    speedups = _measure_speedups(fp32_file, int8_file)
                    int8_file = replace(int8_file, speed_ups=speedups)
                files.append(int8_file)
        accepted_frame_config = None
        if frame_config and fp32_file.accepted:  # that file is the reference of the frame files
            frame_files = _export_frame_files(
                accepted_graphs, card.with_frame(frame_config), reference_set, tolerance, strict
            )
            files.extend(frame_files.values())
            engine_source = frame_files.get("fp16" if fp16 else "fp32", engine_source)
            if frame_files["fp32"].accepted:
                accepted_frame_config = frame_config
        removed_paths = []
        if fp32_file.accepted:
            removed_paths = _remove_stale_frame_files(run, card, accepted_frame_config)
    result = ExportResult(
        run=run.directory,
        stripped=stripped_model.removed,
        trained_parameters=stripped_model.trained_parameters,
        shipped_parameters=stripped_model.shipped_parameters,
        files=files,
        calibration=card.calibration,
        frame=frame_config,
        removed=removed_paths,
    )
    if not plan or not engine_source.accepted:
        return result
    result = replace(result, plan_source=engine_source.path.name)
    if get_library_unavailable_reason("tensorrt") or get_gpu_unavailable_reason("tensorrt"):
        return result
    try:
        engine = build(engine_source.path, tolerance=tolerance, strict=strict, run=run, data=data)
    except VerifiedEngineError as error:
        return replace(result, plan_skipped=str(error))
    except DgdeployError as error:  # the ONNX files and their verdicts remain valid
        return replace(result, plan_error=str(error))
    return replace(result, plan=engine)


def _export_frame_files(
    graphs: dict[Precision, onnx.ModelProto],
    card: ModelCard,
    reference_set: ReferenceSet,
    tolerance: float,
    strict: bool,
) -> dict[Precision, ExportedFile]:
    """Write and verify the frame file of each of `graphs`. They share one pass of the reference."""
    frame_set = convert_reference_set(reference_set, card)
    files = {}
    for precision, graph in graphs.items():
        file_card = replace(card, precision=precision)
        frame_graph = build_frame_model(graph, file_card)
        files[precision] = _verify_and_store(frame_graph, file_card, frame_set, tolerance, strict)
    return files


def _remove_stale_frame_files(
    run: Run, card: ModelCard, frame_config: FrameConfig | None
) -> list[Path]:
    """Delete frame files that lack the calibration of `card`, or differ from `frame_config`."""

    def is_stale(file_card: ModelCard) -> bool:
        if frame_config and file_card.frame != frame_config:
            return True
        return file_card.calibration != card.calibration

    return run.remove_frame_files(is_stale)


def _measure_speedups(fp32_file: ExportedFile, int8_file: ExportedFile) -> dict[str, float]:
    """Return the speedup of `int8_file` over `fp32_file` on each backend that accepts both."""
    speedups = {}
    for result in int8_file.verdicts:
        name = result.backend
        if name in int8_file.excluded_backends or name in fp32_file.excluded_backends:
            continue
        with (
            closing(open_backend(fp32_file.path, name)) as fp32_backend,
            closing(open_backend(int8_file.path, name)) as int8_backend,
        ):
            models = [
                (backend.infer, backend.card.pixels) for backend in (fp32_backend, int8_backend)
            ]
            speedups[name] = measure_speedup(models, seconds=0)
    return speedups


def _verify_and_store(
    graph: onnx.ModelProto,
    card: ModelCard,
    reference_set: ReferenceSet,
    tolerance: float,
    strict: bool,
) -> ExportedFile:
    """Write `graph` to a staging directory, verify those exact bytes, and move it into the run."""
    store = reference_set.store
    runnable_backends = list_installed_backends(".onnx", card.precision)
    if not runnable_backends:
        raise DgdeployError(f"No backend is installed. Run: {format_install_command('cpu')}")
    listed_backends = runnable_backends
    excluded_backends: dict[str, str] = {}
    with staging_directory(store.directory) as directory:
        candidate_path = directory / store.model(card.precision, is_frame=bool(card.frame)).name
        # The card lists the backends that accepted the file, and a verdict is for one hash. So
        # whenever the list shrinks, the file is rewritten and verified again on every backend.
        while True:
            card = replace(card, backends=tuple(listed_backends))
            save_model(graph, card, candidate_path)
            results, errors = _verify_on_backends(
                candidate_path, reference_set, runnable_backends, tolerance
            )
            runnable_backends = [result.backend for result in results]
            excluded_backends |= errors
            if errors:
                listed_backends = [name for name in listed_backends if name not in errors]
                continue
            for result in results:
                if not result.is_accepted(strict):
                    excluded_backends[result.backend] = f"The verdict there is {result.verdict}."
            accepting_backends = _select_accepting_backends(card, results, strict)
            if accepting_backends == listed_backends:
                break
            listed_backends = accepting_backends
        is_accepted = bool(listed_backends)
        path = store.store_model_file(candidate_path, is_accepted)
    for backend in runnable_backends:
        if backend not in listed_backends:
            excluded_backends.setdefault(backend, "The file was rejected on another backend.")
    return ExportedFile(
        path=path,
        size=path.stat().st_size,
        accepted=is_accepted,
        verdicts=results,
        excluded_backends=excluded_backends,
    )


def _verify_on_backends(
    model_path: Path, reference_set: ReferenceSet, backends: list[str], tolerance: float
) -> tuple[list[ParityResult], dict[str, str]]:
    """Return the logged parity results, and the error of each backend that cannot run the file.

    An error on every backend is raised, because its cause is the file or the images.
    """
    results: list[ParityResult] = []
    errors: dict[str, str] = {}
    for backend in backends:
        try:
            result = verify_and_log(
                model_path,
                reference_set,
                backend=backend,
                tolerance=tolerance,
                fast=True,
                require_log=True,
            )
        except (DgdeployError, RuntimeError) as error:
            errors[backend] = str(error).replace(str(model_path), model_path.name).strip()
            if len(errors) == len(backends):
                unique_messages = dict.fromkeys(errors.values())
                raise DgdeployError(" ".join(unique_messages)) from error
        else:
            results.append(result)
    return results, errors


def _select_accepting_backends(
    card: ModelCard, results: list[ParityResult], strict: bool
) -> list[str]:
    """Return the backends in `card` that accept the file, or none if a required one rejects it."""
    backends = [
        result.backend
        for result in results
        if result.is_accepted(strict) and result.backend in card.backends
    ]
    reduced_card = replace(card, backends=tuple(backends))
    for result in results:
        if not result.is_accepted(strict) and is_required_backend(reduced_card, result.backend):
            return []
    return backends
