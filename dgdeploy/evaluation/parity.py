"""The parity check: run a model file through the runtime and compare it with stored logits."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TypedDict

import msgspec
import numpy as np

from dgdeploy.array_types import FloatArray, ImageArray, IndexArray
from dgdeploy.artifacts.model_store import ModelStore
from dgdeploy.artifacts.reference_set import ReferenceSet
from dgdeploy.artifacts.run import Run
from dgdeploy.data.index import DatasetIndex, find_hash_indices, is_adapted_domain
from dgdeploy.data.loader import iter_image_batches
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.fp32_sample import compare_sample, select_sample
from dgdeploy.evaluation.frame_inputs import convert_reference_set, iter_input_pairs
from dgdeploy.evaluation.gate import DEFAULT_MAX_ACCURACY_DROP, compare_logits
from dgdeploy.evaluation.results import GateResult, ParityResult, get_worst_status
from dgdeploy.evaluation.review_parity import ReviewComparison, compare_review_decisions
from dgdeploy.evaluation.source_domains import resolve_source_domains
from dgdeploy.runtime.backends import open_backend
from dgdeploy.runtime.backends.base import Backend, Outputs
from dgdeploy.runtime.card import Precision
from dgdeploy.runtime.concurrency import ordered_map
from dgdeploy.runtime.postprocess import decide_classes
from dgdeploy.utils.filesystem import compute_file_sha256
from dgdeploy.utils.progress import progress_bar

logger = logging.getLogger(__name__)

_BATCHES_PER_CHUNK = 3
_SEQUENTIAL_CHUNK_COUNT = 16
_CPU_DIFFERENCES = {
    "fp16": "may compute it in fp32",
    "int8-trt": "rounds differently from TensorRT",
}


class ModelDescription(TypedDict):
    """The fields of a `VerificationResult` that identify the file, backend and device."""

    model: str
    sha256: str
    precision: Precision
    backend: str
    version: str
    device: str


def check_parity(
    model_path: Path,
    reference_set: ReferenceSet,
    *,
    backend: str | None = None,
    tolerance: float = DEFAULT_MAX_ACCURACY_DROP,
    min_recall: float = 0,
    cuda_graphs: bool = False,
    fast: bool = False,
) -> ParityResult:
    """Run a model file on the images of `reference_set`, and compare it with the stored logits.

    Args:
        model_path: An ONNX file or a TensorRT engine.
        reference_set: The evaluation images of the model's run or bundle.
        backend: The backend's name. By default, the one that `Classifier` selects.
        tolerance: The maximum accuracy drop in any domain, from 0 to 1.
        min_recall: The minimum recall of every class, from 0 to 1.
        cuda_graphs: Whether to launch a TensorRT engine's kernels as one CUDA graph.
        fast: Whether an fp32 file may pass on a sample of the images, and OpenVINO may emulate
            a TensorRT int8 file. Neither applies to a frame file.

    Returns:
        The result. It is not logged.

    Raises:
        DgdeployError: If `tolerance` is out of range, the file comes from another checkpoint or
            cannot be loaded, or an image is missing or has changed.
    """
    check_tolerance(tolerance)
    with ExitStack() as stack:
        backend_instance = open_backend(model_path, backend, cuda_graphs=cuda_graphs)
        stack.callback(backend_instance.close)
        reference_set.check_model(model_path.name, backend_instance.card)
        card = backend_instance.card
        reference_set = convert_reference_set(reference_set, card)
        if fast and card.precision == "int8-trt" and not (card.frame or backend_instance.on_gpu):
            # Imported here, because `verify` on a device must not need the onnx package.
            from dgdeploy.evaluation.tensorrt_emulator import open_emulator

            if emulator := open_emulator(model_path, backend_instance, reference_set):
                backend_instance = stack.enter_context(closing(emulator))
        compare = partial(_run_and_compare, backend_instance, tolerance=tolerance, fast=fast)
        result, logits = compare(
            reference_set, f"Verifying {model_path.name}", min_recall=min_recall
        )
        result = resolve_source_domains(
            result,
            index=reference_set.index,
            held_out=reference_set.held_out,
            tolerance=tolerance,
            training_index=reference_set.training_index,
            predict=partial(_predict_training_images, backend_instance, reference_set.store),
        )
        if reference_set.corrupted:
            corrupted_result, _ = compare(reference_set.corrupted, "Verifying corrupted copies")
            result = _merge_corrupted_result(result, corrupted_result)
        review = ReviewComparison("pass", [], [])
        if card.review_margins:
            assert logits is not None
            review = compare_review_decisions(
                reference_set.index, reference_set.logits, logits, card, tolerance
            )
            review = review.combine_with(
                _compare_calibration_images(backend_instance, reference_set, logits, tolerance)
            )

    notes = review.notes + get_backend_warnings(backend_instance)
    notes += _describe_samples(result)
    if reference_set.note:
        notes.append(reference_set.note)
    if not reference_set.held_out:
        note = "This run held no domain out, so no unseen domain was tested."
        if reference_set.corrupted:
            note += " Corrupted copies of validation images only imitate one."
        notes.append(note)
    return ParityResult(
        **describe_model(model_path, backend_instance),
        verdict=get_worst_status([result.verdict, review.verdict]),
        tolerance=tolerance,
        domains=result.domains,
        failures=result.failures + review.failures,
        changes=result.changes,
        notes=notes,
        time=datetime.now(timezone.utc).replace(microsecond=0),
        parity=get_worst_status([result.parity, review.verdict]),
        accuracy=result.accuracy,
        pooled_accuracy_drop_bound=result.pooled_accuracy_drop_bound,
        training_evidence=result.training_evidence,
        adapted=any(map(is_adapted_domain, card.provenance.domains)),
    )


def check_tolerance(tolerance: float) -> None:
    """Raise `DgdeployError` unless `tolerance` is in [0, 1)."""
    if not 0 <= tolerance < 1:
        raise DgdeployError(f"tolerance must be a fraction in [0, 1), got {tolerance}.")


def describe_model(model_path: Path, backend: Backend) -> ModelDescription:
    """Return the identity of the file at `model_path` and of the backend that runs it."""
    return ModelDescription(
        model=model_path.name,
        sha256=compute_file_sha256(model_path),
        precision=backend.card.precision,
        backend=backend.name,
        version=backend.version,
        device=backend.device,
    )


def get_backend_warnings(backend: Backend) -> list[str]:
    """Return a warning if `backend` runs a file that is meant for GPUs on a CPU."""
    difference = _CPU_DIFFERENCES.get(backend.card.precision)
    if backend.on_gpu or difference is None:
        return []
    return [f"This GPU file was checked on a CPU, which {difference}. Verify it on the GPU too."]


def _run_and_compare(
    backend: Backend,
    reference_set: ReferenceSet,
    progress_title: str,
    *,
    tolerance: float,
    fast: bool,
    min_recall: float = 0,
) -> tuple[GateResult, FloatArray | None]:
    """Return the comparison, and the logits of all images unless the file passed on a sample."""
    card = backend.card
    # The sample bounds neither recalls, nor review decisions, nor the resizing of each frame size.
    needs_all_images = bool(min_recall or card.review_margins or card.frame)
    if fast and card.precision == "fp32" and not needs_all_images:
        sample_result = _run_sample(backend, reference_set, progress_title, tolerance)
        if sample_result:
            return sample_result, None
    logits = _compute_logits(backend, reference_set, progress_title)
    result = compare_logits(
        reference_set.index,
        reference_set.logits,
        logits,
        card,
        held_out=reference_set.held_out,
        tolerance=tolerance,
        min_recall=min_recall,
    )
    return result, logits


def _run_sample(
    backend: Backend, reference_set: ReferenceSet, progress_title: str, tolerance: float
) -> GateResult | None:
    """Return a pass on a proper subset of `reference_set`, or None if all images must run."""
    index = reference_set.index
    sample = select_sample(index, reference_set.held_out, tolerance)
    if len(sample.indices) == len(index):
        return None
    sample_set = replace(
        reference_set,
        index=index.select_images(sample.indices),
        logits=reference_set.logits[sample.indices],
    )
    return compare_sample(
        index,
        reference_set.logits,
        sample,
        _compute_logits(backend, sample_set, f"{progress_title} (sample)"),
        backend.card,
        held_out=reference_set.held_out,
        tolerance=tolerance,
    )


def _describe_samples(result: GateResult) -> list[str]:
    """Return a note with the number of images that ran, if any row of `result` was sampled."""
    rows = result.domains.values()
    image_count = sum(row.images for row in rows)
    sampled_count = sum(row.sampled_images or row.images for row in rows)
    if sampled_count == image_count:
        return []
    return [
        f"The file ran on {sampled_count:,} of {image_count:,} images, and matches the checkpoint "
        "on each to rounding. The accuracies are the checkpoint's. `dgdeploy verify` runs all."
    ]


def _compare_calibration_images(
    backend: Backend, reference_set: ReferenceSet, evaluation_logits: FloatArray, tolerance: float
) -> ReviewComparison:
    """Compare the review decisions on the images that the file's thresholds were fitted on.

    Few of a run's evaluation images need be near a threshold that was fitted at another site.
    """
    card = backend.card
    store = reference_set.store
    record = store.find_calibration(card) if isinstance(store, Run) else None
    if record is None:
        note = "The calibration images are not here. Check them with `dgdeploy verify --data`."
        return ReviewComparison("pass", [], [note])
    index = record.build_index(card.classes).as_domain(f"{record.calibration.site} (calibration)")
    reference_logits = record.decode_logits()
    logits = np.empty_like(reference_logits)
    evaluation_hashes = reference_set.index.file_hash
    is_computed = np.isin(index.file_hash, evaluation_hashes)
    evaluation_indices = find_hash_indices(index.file_hash[is_computed], evaluation_hashes.tolist())
    logits[is_computed] = evaluation_logits[evaluation_indices]
    if card.frame:  # the stored logits are not for the frames
        reference_logits = reference_logits.copy()
        reference_logits[is_computed] = reference_set.logits[evaluation_indices]
    if not is_computed.all():
        remaining_set = ReferenceSet(
            store=store,
            index=index.select_images(~is_computed),
            held_out=(),
            logits=reference_logits[~is_computed],
            read_batches=iter_image_batches,
        )
        try:
            if card.frame:
                remaining_set = convert_reference_set(remaining_set, card)
                reference_logits[~is_computed] = remaining_set.logits
            logits[~is_computed] = _compute_logits(backend, remaining_set, "Verifying thresholds")
        except DgdeployError as error:
            note = (
                f"The calibration images under {record.data} were not checked. If they have moved, "
                f"run `dgdeploy calibrate` again. {error}"
            )
            return ReviewComparison("pass" if card.precision == "fp32" else "unproven", [], [note])
    return compare_review_decisions(index, reference_logits, logits, card, tolerance)


def _merge_corrupted_result(result: GateResult, corrupted_result: GateResult) -> GateResult:
    failures = [f"On corrupted copies: {failure}" for failure in corrupted_result.failures]
    return msgspec.structs.replace(
        result,
        verdict=get_worst_status([result.verdict, corrupted_result.verdict]),
        parity=get_worst_status([result.parity, corrupted_result.parity]),
        domains=result.domains | corrupted_result.domains,
        failures=result.failures + failures,
    )


def _compute_logits(
    backend: Backend, reference_set: ReferenceSet, progress_title: str
) -> FloatArray:
    """Run every image of `reference_set`, through both inference methods of `backend`."""
    batch_size = backend.throughput_batch_size
    # Frames of different sizes cannot share an array.
    chunk_size = _BATCHES_PER_CHUNK * batch_size if backend.card.input_shape else 1
    chunks = reference_set.iter_batches(backend.card.pixels, chunk_size)
    # As in `predict_many`, the first images use `infer`. On a CPU, the rest run concurrently.
    infer_sequential = partial(_infer_chunk, backend.infer, batch_size)
    infer_throughput = partial(_infer_chunk, backend.infer_throughput, batch_size)
    chunk_logits = chain(
        map(infer_sequential, islice(chunks, _SEQUENTIAL_CHUNK_COUNT)),
        map(infer_throughput, chunks) if backend.on_gpu else ordered_map(infer_throughput, chunks),
    )
    logits = np.empty(reference_set.logits.shape, np.float32)
    offset = 0
    with progress_bar(progress_title, len(logits)) as advance:
        for values in chunk_logits:
            logits[offset : offset + len(values)] = values
            offset += len(values)
            advance(len(values))
    return logits


def _infer_chunk(
    infer: Callable[[ImageArray], Outputs], batch_size: int, images: ImageArray
) -> FloatArray:
    """Run the first `batch_size` images singly and the rest in batches: their kernels differ."""
    batches = [image[np.newaxis] for image in images[:batch_size]]
    for start in range(batch_size, len(images), batch_size):
        batches.append(images[start : start + batch_size])
    return np.concatenate([infer(batch).logits for batch in batches])


def _predict_training_images(
    backend: Backend, store: ModelStore, index: DatasetIndex
) -> tuple[IndexArray, IndexArray] | None:
    """Return the predictions of the run's fp32 file and of `backend`, or None if files are missing.

    A run stores no reference logits for training images, and they need not be on this machine.
    """
    reference_path = store.model()
    reference_predictions = []
    predictions = []
    try:
        with closing(open_backend(reference_path, "cpu")) as reference:
            store.check_origin(reference_path.name, reference.card)
            card = backend.card
            batches = iter_input_pairs(index, card, card.pixels, backend.throughput_batch_size)
            with progress_bar("Verifying training images", len(index)) as advance:
                for pixels, batch in batches:
                    reference_logits = reference.infer(pixels).logits
                    reference_predictions.append(decide_classes(reference_logits, reference.card))
                    predictions.append(decide_classes(backend.infer(batch).logits, backend.card))
                    advance(len(batch))
    except DgdeployError as error:
        logger.warning(f"Training images are not used in the parity check. {error}")
        return None
    return np.concatenate(reference_predictions), np.concatenate(predictions)
