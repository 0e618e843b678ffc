"""A run's results as one HTML page, with no external file and no script."""

import logging
from contextlib import closing

import numpy as np
from PIL import Image
from scipy import special

from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.run import Run
from dgdeploy.config.redaction import format_recipe_without_paths
from dgdeploy.data.image_source import ImageSource
from dgdeploy.data.index import DatasetIndex
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.accuracy import assess_accuracy
from dgdeploy.evaluation.benchmark import Timing
from dgdeploy.evaluation.classification_metrics import (
    DomainRole,
    ScoredImages,
    compute_classification_metrics,
    compute_domain_metrics,
    find_worst_domain,
)
from dgdeploy.evaluation.history import ModelFileStatus
from dgdeploy.evaluation.next_steps import list_next_steps
from dgdeploy.evaluation.reports.error_gallery import ErrorGallery, build_error_gallery
from dgdeploy.evaluation.reports.page import encode_data_url, render_page
from dgdeploy.evaluation.reports.training_curves import build_curves
from dgdeploy.evaluation.results import DomainResult, GateStatus, get_worst_status
from dgdeploy.evaluation.subsets import group_table_rows
from dgdeploy.runtime.backends import open_backend
from dgdeploy.runtime.card import ModelCard
from dgdeploy.runtime.postprocess import decide_classes, decide_review

logger = logging.getLogger(__name__)

_THUMBNAIL_SIZE = (160, 160)


def render_report(
    run: Run,
    files: list[ModelFileStatus],
    timings: list[Timing],
    include_images: bool,
    data: PathLike | None,
) -> str:
    """Return the report as HTML, with all user-supplied text escaped.

    Args:
        run: A finished run.
        files: The status of each of its model files.
        timings: The latency of each file on each backend.
        include_images: Whether to embed the errors, and the images whose predictions changed.
        data: The directory of the run's images, if they have moved.
    """
    split = run.load_split(data)
    evaluation_index = split.evaluation
    checks = [(file, check) for file in files for check in file.verdicts]
    domains: dict[str, DomainResult] = {}
    changed_paths: set[str] = set()
    for _, check in checks:
        domains.update(check.domains)
        changed_paths.update(change.image for change in check.changes)

    # A file that was exported from another checkpoint cannot explain this one's predictions.
    own_files = [
        file for file in files if file.card.provenance.checkpoint_sha256 == run.checkpoint_sha256
    ]
    card = own_files[0].card if own_files else None
    scored = _score_checkpoint(run, evaluation_index, card)
    held_out = split.list_held_out_domains()
    rows = group_table_rows(evaluation_index, held_out)
    accuracy = assess_accuracy(evaluation_index, scored.predicted, rows)
    is_held_out = np.isin(
        evaluation_index.domain, [evaluation_index.domains.index(name) for name in held_out]
    )
    domain_metrics = {}
    unseen_metrics = {}
    for name, indices in rows.items():
        is_unseen = bool(is_held_out[indices[0]])
        role = _get_held_out_role(run) if is_unseen else "source validation"
        domain_metrics[name] = compute_domain_metrics(scored.select_images(indices), role)
        if is_unseen:
            unseen_metrics[name] = domain_metrics[name]
    worst_domain = find_worst_domain(unseen_metrics or domain_metrics)
    rating = domain_metrics[worst_domain].rating

    parity = get_worst_status(_get_parity_status(file) for file in files)
    is_accurate = accuracy.status == "above_chance" and rating == "good"
    accuracy_status: GateStatus = "pass" if is_accurate else "unproven"
    verdict = get_worst_status([parity, accuracy_status])
    if any(file.is_stale for file in files):
        verdict = get_worst_status([verdict, "unproven"])
    if any(file.status == "fail" for file in files):
        verdict = "fail"

    masks = {"Held-out": is_held_out, "Source validation": ~is_held_out}
    subsets = {title: scored.select_images(mask) for title, mask in masks.items() if mask.any()}
    main_subset = next(iter(subsets))
    gallery = _build_gallery(subsets[main_subset], own_files if include_images else [])
    thumbnails = _encode_thumbnails(run, evaluation_index, changed_paths) if include_images else {}
    backbone_name, method_name = run.origin
    return render_page(
        "report.html",
        verdict=verdict,
        parity=parity,
        accuracy=accuracy,
        run_name=run.directory.resolve().name,
        metadata=run.metadata,
        training_result=run.result,
        recipe=run.recipe,
        backbone_name=backbone_name,
        method_name=method_name,
        recipe_text=format_recipe_without_paths(run.recipe),
        training_index=split.train,
        files=files,
        checks=checks,
        domains=domains,
        domain_metrics=unseen_metrics | domain_metrics,
        worst_domain=worst_domain,
        metrics={title: compute_classification_metrics(row) for title, row in subsets.items()},
        main_subset=main_subset,
        gallery=gallery,
        curves=[] if run.metadata.imported else build_curves(run),
        next_steps=list_next_steps(rating),
        calibration=card.calibration if card else None,
        thumbnails=thumbnails,
        timings=timings,
    )


def _build_gallery(scored: ScoredImages, files: list[ModelFileStatus]) -> ErrorGallery:
    """Return the errors with maps from the first ONNX file, or without images if there is none."""
    onnx_paths = [file.path for file in files if file.path.suffix == ".onnx"]
    if onnx_paths:
        try:
            with closing(open_backend(onnx_paths[0], "cpu")) as backend:
                return build_error_gallery(scored, (onnx_paths[0], backend))
        except DgdeployError as error:  # the other sections need no image
            logger.warning(f"The errors are listed without images. {error}")
    return build_error_gallery(scored)


def _get_held_out_role(run: Run) -> DomainRole:
    if run.metadata.imported:
        return "unchecked"
    return "unseen, after adaptation" if run.recipe.adapt else "unseen"


def _get_parity_status(file: ModelFileStatus) -> GateStatus:
    """Return the file's status, disregarding a failure that is only due to `min_recall`."""
    if file.status == "fail" and file.failed_backends:
        return get_worst_status(result.parity or result.verdict for result in file.verdicts)
    return "unproven" if file.status == "unverified" else file.status


def _score_checkpoint(run: Run, index: DatasetIndex, card: ModelCard | None) -> ScoredImages:
    """Return the checkpoint's stored predictions, with the calibration in `card`."""
    logits = run.load_reference_logits(index.file_hash)
    probabilities = special.softmax(logits / (card.temperature if card else 1), axis=1)
    needs_review = None
    if card and card.review_margins:
        needs_review = decide_review(logits, card.review_margins)
    confidence = probabilities.max(axis=1).astype(float)
    return ScoredImages(index, decide_classes(logits), confidence, needs_review)


def _encode_thumbnails(run: Run, index: DatasetIndex, paths: set[str]) -> dict[str, str]:
    """Return a data URL of the preprocessed image for each of `paths` that is in `index`."""
    selected_index = index.select_images(np.array([path in paths for path in index.paths]))
    batches = ImageSource.from_index(selected_index, run.metadata.pixels).iter_batches(1)
    thumbnails = {}
    for path, batch in zip(selected_index.paths, batches, strict=True):
        image = Image.fromarray(batch[0])
        image.thumbnail(_THUMBNAIL_SIZE)
        thumbnails[path] = encode_data_url(image)
    return thumbnails
