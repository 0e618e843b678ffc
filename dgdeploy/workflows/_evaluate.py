"""The `evaluate` workflow: a model's accuracy on a site's labelled images, and its errors."""

from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.resolve import find_model
from dgdeploy.artifacts.run import Run
from dgdeploy.artifacts.seen_hashes import SeenHashes
from dgdeploy.data.index import DatasetIndex, is_adapted_domain
from dgdeploy.data.readers.site import format_site_class_map_hint, list_parent_names, read_images
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.classification_metrics import (
    ClassificationMetrics,
    DomainMetrics,
    DomainRole,
    Rating,
    ScoredImages,
    compute_classification_metrics,
    compute_domain_metrics,
    find_worst_domain,
)
from dgdeploy.evaluation.next_steps import NextStep, list_next_steps
from dgdeploy.evaluation.reports.error_gallery import build_error_gallery
from dgdeploy.evaluation.reports.page import check_html_suffix, check_replaceable, render_page
from dgdeploy.evaluation.reports.prediction_csv import check_csv_replaceable, write_prediction_csv
from dgdeploy.evaluation.seen_images import exclude_seen_images, find_seen_hashes
from dgdeploy.evaluation.subsets import group_table_rows
from dgdeploy.formatting import format_count, format_truncated_list
from dgdeploy.runtime.card import ModelCard
from dgdeploy.runtime.classifier import Classifier
from dgdeploy.utils.filesystem import write_file
from dgdeploy.utils.progress import track_progress

_PAGE_SIGNATURE = b'<meta name="generator" content="dgdeploy evaluate">'


class EvaluationResult(msgspec.Struct, frozen=True, kw_only=True):
    """A model's metrics on labelled images. Source validation images count only in `domains`.

    If there are no other images, they count in every field.
    """

    model: Path
    backend: str
    accuracy: float
    """The accuracy over all domains."""
    rating: Rating
    """The rating of `worst_domain`."""
    worst_domain: str
    domains: dict[str, DomainMetrics]
    metrics: ClassificationMetrics
    unknown_classes: list[str]
    """The labels that the model cannot predict. Their images count as errors."""
    trained_images: int
    """The number of images that the model trained on. They are not scored."""
    adapted_images: int
    """The number of images that the model adapted on. They are not scored."""
    notes: list[str]
    next_steps: list[NextStep]
    page: Path
    predictions: Path
    """The CSV file."""


def evaluate(
    model: PathLike | None = None,
    *,
    data: PathLike,
    layout: str | None = None,
    backend: str | None = None,
    out: PathLike = "evaluation.html",
    images: bool = True,
) -> EvaluationResult:
    """Score a model on labelled images, and write an HTML page and a CSV file of predictions.

    Images that the model trained or adapted on are recognized by content, and are not scored.

    Args:
        model: A model file, or a run or bundle directory. By default, the latest run.
        data: Labelled images: a directory, a manifest, or a recipe with a `[data]` table.
        layout: The meaning of each directory level. By default, the labels are the directories
            that are named like the model's classes, as in `verify`.
        backend: The backend's name. By default, the one that `Classifier` selects.
        out: The HTML file. The CSV file has the same path, with the suffix `.csv`.
        images: Embed the most confident errors and their maps. They are the user's data.

    Returns:
        The metrics, and the paths of both files.

    Raises:
        DgdeployError: If the model cannot be loaded, `data` has no unseen labelled image of a
            class that it knows, or an output path holds a file that `evaluate` did not write.
    """
    data_path = Path(data)
    if not data_path.exists():
        raise DgdeployError(f"--data {data} does not exist.")
    page_path = Path(out)
    check_html_suffix(page_path)
    csv_path = page_path.with_suffix(".csv")
    check_replaceable(page_path, _PAGE_SIGNATURE)
    check_csv_replaceable(csv_path)
    if csv_path.resolve() == data_path.resolve():
        raise DgdeployError(f"--out {out} would replace --data {data}. Choose another --out.")

    model_path = find_model(model)
    with Classifier(model_path, backend) as classifier:
        card = classifier.card
        seen_hashes = find_seen_hashes(model_path, card)
        index = _read_labelled_images(data_path, card.classes, layout)
        unseen = exclude_seen_images(index, {model_path: seen_hashes})
        index = unseen.index
        paths = [index.get_path(image_index) for image_index in range(len(index))]
        predictions = track_progress(classifier.predict_many(paths), "Evaluating", len(index))
        scored = ScoredImages.from_predictions(index, predictions, bool(card.review_margins))
        is_validation = unseen.is_validation
        counted = scored if is_validation.all() else scored.select_images(~is_validation)
        gallery_model = (model_path, classifier.backend_instance) if images else None
        gallery = build_error_gallery(counted, gallery_model)

    unseen_domains = _score_domains(scored, ~is_validation, _get_unseen_role(card, seen_hashes))
    validation_domains = {
        f"{name} (source validation)": row
        for name, row in _score_domains(scored, is_validation, "source validation").items()
    }
    domains = unseen_domains | validation_domains
    worst_domain = find_worst_domain(unseen_domains or validation_domains)
    rating = domains[worst_domain].rating
    metrics = compute_classification_metrics(counted)
    unknown_classes = [name for name in metrics.confusion if name not in card.classes]
    run = Run.find_for_model(model_path, card)
    result = EvaluationResult(
        model=model_path,
        backend=classifier.backend,
        accuracy=float(counted.is_correct.mean()),
        rating=rating,
        worst_domain=worst_domain,
        domains=domains,
        metrics=metrics,
        unknown_classes=unknown_classes,
        trained_images=unseen.trained_count,
        adapted_images=unseen.adapted_count,
        notes=unseen.notes + _list_notes(card, run, counted, unknown_classes),
        next_steps=list_next_steps(rating, run.directory if run else None),
        page=page_path,
        predictions=csv_path,
    )
    page = render_page(
        "evaluation.html",
        result=result,
        card=card,
        gallery=gallery,
        site_name=data_path.resolve().name,
        next_steps=list_next_steps(rating),  # the page is shared, so it has no local path
    )
    write_prediction_csv(csv_path, scored, is_validation)
    write_file(page_path, page.encode(errors="backslashreplace"))
    return result


def _read_labelled_images(data: Path, classes: tuple[str, ...], layout: str | None) -> DatasetIndex:
    """Index `data`, with the classes that are not in `classes` numbered after them."""
    index = read_images(data, classes, layout, labels=True)
    known_names = format_truncated_list(classes)
    if not index.has_labels:
        hint = "Choose frames to label with `dgdeploy select`."
        if directory_names := list_parent_names(index):
            hint = format_site_class_map_hint(data, directory_names, classes)
        raise DgdeployError(
            f"evaluate needs labels, and no directory under {data} is named like the model's "
            f"classes: {known_names}. {hint}"
        )
    unknown_classes = tuple(name for name in index.classes if name not in classes)
    if unknown_classes == index.classes:
        raise DgdeployError(
            f"The model knows none of the classes in {data}: "
            f"{format_truncated_list(unknown_classes)}. It knows {known_names}. Check --layout. "
            + format_site_class_map_hint(data, unknown_classes, classes)
        )
    return index.with_classes(classes + unknown_classes)


def _get_unseen_role(card: ModelCard, seen_hashes: SeenHashes) -> DomainRole:
    if not seen_hashes.is_complete or card.provenance.method == "imported":
        return "unchecked"
    if any(map(is_adapted_domain, card.provenance.domains)):
        return "unseen, after adaptation"
    return "unseen"


def _score_domains(
    scored: ScoredImages, mask: NDArray[np.bool_], role: DomainRole
) -> dict[str, DomainMetrics]:
    subset = scored.select_images(mask)
    return {
        name: compute_domain_metrics(subset.select_images(indices), role)
        for name, indices in group_table_rows(subset.index, held_out=()).items()
    }


def _list_notes(
    card: ModelCard, run: Run | None, scored: ScoredImages, unknown_classes: list[str]
) -> list[str]:
    notes = []
    if unknown_classes:
        is_known = scored.index.label < len(card.classes)
        note = (
            f"The model does not know these classes: {format_truncated_list(unknown_classes)}. "
            f"That adds {format_count(int((~is_known).sum()), 'error')}."
        )
        if is_known.any():
            note += f" Accuracy on the other classes is {scored.is_correct[is_known].mean():.1%}."
        notes.append(note)
    if adapted_domains := list(filter(is_adapted_domain, card.provenance.domains)):
        notes.append(
            f"The model's domains include {format_truncated_list(adapted_domains)}. Its accuracy "
            "at that site is not a domain generalisation figure."
        )
    if card.provenance.method == "imported":
        notes.append("The model was trained elsewhere, so these may include its training images.")
    if card.calibration:
        subject = f"If any of these images are from {card.calibration.site}, they"
        if run:
            overlap = np.isin(scored.index.file_hash, run.load_calibration_hashes(card))
            subject = f"{overlap.sum():,} of these images" if overlap.any() else ""
        if subject:
            notes.append(
                f"{subject} calibrated the model, so the calibration error and the review figures "
                "are not an independent test."
            )
    return notes
