"""The parity check on a new site's images, for which no reference logits are stored.

The reference is the run's fp32 file, which `export` has verified against the checkpoint.
"""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dgdeploy.array_types import FloatArray, IndexArray
from dgdeploy.artifacts.model_store import ModelStore
from dgdeploy.artifacts.run import Run
from dgdeploy.data.index import DatasetIndex, compute_hash64
from dgdeploy.data.loader import sample_stratified
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.accuracy import assess_accuracy, cap_at_chance
from dgdeploy.evaluation.flip_rates import compare_flip_rates
from dgdeploy.evaluation.frame_inputs import iter_input_pairs
from dgdeploy.evaluation.gate import compare_logits
from dgdeploy.evaluation.parity import describe_model, get_backend_warnings
from dgdeploy.evaluation.results import (
    AccuracyFinding,
    DomainResult,
    GateStatus,
    SiteDomainResult,
    SiteResult,
    get_worst_status,
)
from dgdeploy.evaluation.review_parity import compare_review_decisions
from dgdeploy.evaluation.seen_images import exclude_seen_images, find_seen_hashes
from dgdeploy.evaluation.subsets import group_table_rows
from dgdeploy.runtime.backends import open_backend
from dgdeploy.runtime.backends.base import Backend
from dgdeploy.runtime.card import ModelCard
from dgdeploy.runtime.ood import OOD_FALSE_POSITIVE_RATE, OodDetector
from dgdeploy.runtime.pixels import discard_unconfirmed_depth
from dgdeploy.runtime.postprocess import decide_classes
from dgdeploy.utils.filesystem import compute_file_sha256
from dgdeploy.utils.progress import progress_bar

_PROBE_IMAGE_COUNT = 32


class _SiteOutputs(NamedTuple):
    reference_logits: FloatArray
    logits: FloatArray
    distances: FloatArray
    """Each image's distance from the training data. All 0 without an OOD detector."""


class _SiteComparison(NamedTuple):
    domains: dict[str, SiteDomainResult]
    failures: list[str]
    parity: GateStatus | None
    accuracy: AccuracyFinding | None


def contains_evaluation_images(data: Path, store: ModelStore) -> bool:
    """Return whether `data` is the new location of the evaluation images of `store`."""
    # Another manifest or a recipe lists other images, even if it is beside the run's own.
    is_own_manifest = isinstance(store, Run) and data.name == Path(store.recipe.data.root).name
    if data.is_file() and not is_own_manifest:
        return False
    index = store.load_evaluation_index(data)
    if data.is_dir():
        # A path that leaves the directory can reach the same file from any other directory.
        is_inside = [not (Path(path).anchor or path.startswith("../")) for path in index.paths]
        index = index.select_images(np.array(is_inside))
    sample = sample_stratified(index, _PROBE_IMAGE_COUNT)
    for image_index, expected_hash in enumerate(sample.file_hash.tolist()):
        path = sample.get_path(image_index)
        if path.is_file() and compute_hash64(path.read_bytes()) == expected_hash:
            return True
    return False


def check_site(
    model_path: Path,
    backend: Backend,
    store: ModelStore,
    index: DatasetIndex,
    *,
    site: Path,
    tolerance: float,
    min_recall: float,
) -> SiteResult:
    """Compare a model file with the fp32 file of its run or bundle, on a new site's images.

    Args:
        model_path: The file to check.
        backend: An open backend for that file.
        store: The file's run or bundle.
        index: The site's images, labelled or not.
        site: The path that `index` was read from.
        tolerance: The maximum accuracy drop in any domain, from 0 to 1.
        min_recall: The minimum recall of every class, from 0 to 1. It needs labels.

    Returns:
        The result on the images that the model did not train on. It is not logged.

    Raises:
        DgdeployError: If `min_recall` is set without labels, the file comes from another
            checkpoint, or `store` has no fp32 file.
    """
    if min_recall and not index.has_labels:
        raise DgdeployError(f"--min-recall needs labels, and the images in {site} have none.")
    card = backend.card
    store.check_origin(model_path.name, card)
    reference_path = store.model()
    if not reference_path.is_file():
        raise DgdeployError(
            f"The reference for a new site is {reference_path}, which does not exist. "
            "Run `dgdeploy export` first."
        )
    total_image_count = len(index)
    unseen = exclude_seen_images(index, {model_path: find_seen_hashes(model_path, card, store)})
    index = unseen.index
    notes = list(unseen.notes)

    is_reference_file = compute_file_sha256(model_path) == compute_file_sha256(reference_path)
    has_parity = not (is_reference_file and backend.name == "cpu")
    with ExitStack() as exit_stack:
        reference = backend
        if has_parity:
            reference = exit_stack.enter_context(closing(open_backend(reference_path, "cpu")))
        store.check_origin(reference_path.name, reference.card)
        outputs = _run_models(reference, backend, index)

    comparison = _compare_outputs(index, outputs, card, tolerance, min_recall)
    review = compare_review_decisions(
        index, outputs.reference_logits, outputs.logits, card, tolerance
    )
    comparison = comparison._replace(
        failures=comparison.failures + review.failures,
        parity=get_worst_status([comparison.parity or "pass", review.verdict]),
    )
    notes += review.notes + get_backend_warnings(backend)
    if not has_parity:
        comparison = _remove_parity(comparison, index, decide_classes(outputs.logits, card))
        notes.append(f"Parity does not apply: {model_path.name} on cpu is the reference itself.")
    elif is_reference_file:
        notes.append(f"Parity here compares the {backend.name} backend with cpu, on the same file.")
    if card.frame and card.frame.size:
        notes.append(
            f"Both files got the same {card.frame.describe_frames()}: the images at full scale, or "
            "synthetic frames for those of another size."
        )
    if not index.has_labels:
        notes.append("These images have no labels, so the model's accuracy there is unknown.")

    domains = comparison.domains
    if reference.card.ood_detector:
        domains = _add_ood_scores(domains, index, outputs.distances, reference.card.ood_detector)
        notes.append(_describe_largest_distance(domains))
    else:
        notes.append("Export the model again to see this site's distance from the training data.")

    verdict = get_worst_status([review.verdict, *(row.verdict for row in domains.values())])
    return SiteResult(
        **describe_model(model_path, backend),
        verdict="fail" if comparison.failures else cap_at_chance(verdict, comparison.accuracy),
        tolerance=tolerance,
        site=site,
        labelled=index.has_labels,
        domains=domains,
        failures=comparison.failures,
        notes=notes,
        parity=comparison.parity,
        accuracy=comparison.accuracy,
        excluded_images=total_image_count - len(index),
    )


def _run_models(reference: Backend, backend: Backend, index: DatasetIndex) -> _SiteOutputs:
    """Run both backends on the images of `index`. If they are one object, it runs once."""
    reference_logits = np.empty((len(index), len(reference.card.classes)), np.float32)
    logits = np.empty_like(reference_logits)
    distances = np.zeros(len(index), np.float32)
    detector = reference.card.ood_detector
    preprocess_config = discard_unconfirmed_depth(backend.card.pixels)
    batches = iter_input_pairs(
        index, backend.card, preprocess_config, backend.throughput_batch_size
    )
    offset = 0
    with progress_bar("Verifying", len(index)) as advance:
        for pixels, batch in batches:
            batch_slice = slice(offset, offset + len(batch))
            reference_logits[batch_slice], embeddings = reference.infer(pixels)
            if backend is reference:
                logits[batch_slice] = reference_logits[batch_slice]
            else:
                logits[batch_slice] = backend.infer(batch).logits
            if detector:
                distances[batch_slice] = detector.compute_distances(embeddings)
            offset += len(batch)
            advance(len(batch))
    return _SiteOutputs(reference_logits=reference_logits, logits=logits, distances=distances)


def _compare_outputs(
    index: DatasetIndex, outputs: _SiteOutputs, card: ModelCard, tolerance: float, min_recall: float
) -> _SiteComparison:
    """Test the accuracy drop if `index` has labels, and otherwise the flip rate."""
    if not index.has_labels:
        domains, failures = compare_flip_rates(
            index, outputs.reference_logits, outputs.logits, card, tolerance=tolerance
        )
        parity = "fail" if failures else get_worst_status(row.verdict for row in domains.values())
        return _SiteComparison(domains=domains, failures=failures, parity=parity, accuracy=None)
    result = compare_logits(
        index,
        outputs.reference_logits,
        outputs.logits,
        card,
        tolerance=tolerance,
        min_recall=min_recall,
    )
    return _SiteComparison(
        domains={name: _to_site_result(row) for name, row in result.domains.items()},
        failures=result.failures,
        parity=result.parity,
        accuracy=result.accuracy,
    )


def _to_site_result(row: DomainResult) -> SiteDomainResult:
    return SiteDomainResult(
        images=row.images,
        reference_accuracy=row.reference_accuracy,
        accuracy=row.accuracy,
        flip_rate=row.flip_rate,
        accuracy_drop=row.accuracy_drop,
        accuracy_drop_bound=row.accuracy_drop_bound,
        verdict=row.verdict,
    )


def _remove_parity(
    comparison: _SiteComparison, index: DatasetIndex, predictions: IndexArray
) -> _SiteComparison:
    """Discard a comparison of the reference with itself. Only accuracy can then give a pass."""
    domains = {}
    for name, indices in group_table_rows(index, held_out=()).items():
        row = comparison.domains[name]
        verdict: GateStatus = "unproven"
        if row.verdict == "fail":
            verdict = "fail"
        elif index.has_labels:
            verdict = cap_at_chance("pass", assess_accuracy(index, predictions, {name: indices}))
        domains[name] = replace(
            row, verdict=verdict, flip_rate=None, accuracy_drop=None, accuracy_drop_bound=None
        )
    return comparison._replace(domains=domains, parity=None)


def _add_ood_scores(
    domains: dict[str, SiteDomainResult],
    index: DatasetIndex,
    distances: FloatArray,
    detector: OodDetector,
) -> dict[str, SiteDomainResult]:
    return {
        name: replace(
            domains[name],
            distance=float(np.median(distances[indices]) / detector.median_distance),
            unfamiliar=float((distances[indices] > detector.threshold).mean()),
        )
        for name, indices in group_table_rows(index, held_out=()).items()
    }


def _describe_largest_distance(domains: dict[str, SiteDomainResult]) -> str:
    name = max(domains, key=lambda name: domains[name].distance or 0.0)
    return (
        f"Domain '{name}' is at {domains[name].distance:.1f} times the usual distance from the "
        f"training data. In source validation, {OOD_FALSE_POSITIVE_RATE:.0%} of images are "
        "unfamiliar (out of distribution)."
    )
