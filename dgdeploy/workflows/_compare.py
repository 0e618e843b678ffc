"""The `compare` workflow: test whether a new model is less accurate than the deployed one."""

import logging
from pathlib import Path

import msgspec
import numpy as np

from dgdeploy.array_types import IndexArray, PathLike
from dgdeploy.artifacts.resolve import find_model
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.readers.site import format_site_class_map_hint, list_parent_names, read_images
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.accuracy import cap_at_chance
from dgdeploy.evaluation.gate import DEFAULT_MAX_ACCURACY_DROP, compare_predictions
from dgdeploy.evaluation.parity import check_tolerance
from dgdeploy.evaluation.results import (
    AccuracyFinding,
    DomainResult,
    GateStatus,
    get_worst_status,
    is_accepted,
)
from dgdeploy.evaluation.seen_images import exclude_seen_images, find_seen_hashes
from dgdeploy.formatting import format_truncated_list
from dgdeploy.runtime.classifier import Classifier
from dgdeploy.utils.filesystem import compute_file_sha256
from dgdeploy.utils.progress import track_progress

logger = logging.getLogger(__name__)


class ComparisonResult(msgspec.Struct, frozen=True, kw_only=True):
    """The result of the parity check on the new model, with the old one as its reference."""

    verdict: GateStatus
    new: Path
    old: Path
    tolerance: float
    domains: dict[str, DomainResult]
    failures: list[str]
    parity: GateStatus | None
    """The comparison alone, without `min_recall`. None if the two files are identical."""
    accuracy: AccuracyFinding
    """The new model's accuracy in its worst domain."""
    excluded_images: int
    """The number of images that either model trained or adapted on. They are not scored."""
    notes: list[str]

    def is_accepted(self, strict: bool = False) -> bool:
        """Return whether the new model may replace the old. `strict` also rejects "unproven"."""
        return is_accepted(self.verdict, strict)


def compare(
    new: PathLike,
    old: PathLike,
    *,
    data: PathLike,
    layout: str | None = None,
    backend: str | None = None,
    tolerance: float = DEFAULT_MAX_ACCURACY_DROP,
    min_recall: float = 0,
) -> ComparisonResult:
    """Classify the same images with two models, and test the new one for an accuracy drop.

    The models may differ in backbone, size and classes. Images that either adapted on are not
    scored. Nor are its training images, if it is in its run or bundle, or its run is under `runs/`.

    Args:
        new: The candidate model file.
        old: The deployed model file.
        data: Labelled images: a directory, a manifest, or a recipe with a `[data]` table.
        layout: The meaning of each directory level. By default, the labels are the directories
            that are named like the models' classes, as in `verify`.
        backend: The backend for both models. By default, the one that `Classifier` selects.
        tolerance: The maximum accuracy drop in any domain, from 0 to 1.
        min_recall: The new model's minimum recall in every class, from 0 to 1.

    Returns:
        The verdict, and the comparison in each domain.

    Raises:
        DgdeployError: If a model cannot be loaded, or `data` has no unseen labelled image of a
            class that either model knows.
    """
    check_tolerance(tolerance)
    new_path = find_model(new)
    old_path = find_model(old)
    with Classifier(new_path, backend) as new_model, Classifier(old_path, backend) as old_model:
        model_classes = _merge_classes(new_model.classes, old_model.classes)
        index = _read_labelled_images(data, model_classes, layout)
        total_image_count = len(index)
        seen_hashes = {
            new_path: find_seen_hashes(new_path, new_model.card),
            old_path: find_seen_hashes(old_path, old_model.card),
        }
        unseen = exclude_seen_images(index, seen_hashes)
        notes = list(unseen.notes)
        index = unseen.index.with_classes(_merge_classes(index.classes, model_classes))
        has_parity = compute_file_sha256(new_path) != compute_file_sha256(old_path)
        new_predictions = _predict_classes(new_model, index, "Running the new model")
        if has_parity:
            old_predictions = _predict_classes(old_model, index, "Running the old model")
        else:
            old_predictions = new_predictions
            notes.append(f"Parity does not apply: {new_path} and {old_path} are identical files.")

    result = compare_predictions(
        index, old_predictions, new_predictions, tolerance=tolerance, min_recall=min_recall
    )
    verdict = result.verdict if has_parity else get_worst_status([result.verdict, "unproven"])
    return ComparisonResult(
        verdict=cap_at_chance(verdict, result.accuracy),
        new=new_path,
        old=old_path,
        tolerance=tolerance,
        domains=result.domains,
        failures=result.failures,
        parity=result.parity if has_parity else None,
        accuracy=result.accuracy,
        excluded_images=total_image_count - len(index),
        notes=notes,
    )


def _merge_classes(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    """Return the union of two class lists, in order of first appearance."""
    return tuple(dict.fromkeys(first + second))


def _read_labelled_images(
    data: PathLike, model_classes: tuple[str, ...], layout: str | None
) -> DatasetIndex:
    index = read_images(Path(data), model_classes, layout, labels=True)
    known_names = format_truncated_list(model_classes)
    if not index.has_labels:
        hint = "Rename the directories, or check --layout."
        if directory_names := list_parent_names(index):
            hint += " " + format_site_class_map_hint(Path(data), directory_names, model_classes)
        raise DgdeployError(
            f"compare needs labels, and no directory under {data} is named like the models' "
            f"classes: {known_names}. {hint}"
        )
    unknown_classes = [name for name in index.classes if name not in model_classes]
    if not unknown_classes:
        return index
    unknown_names = format_truncated_list(unknown_classes)
    if len(unknown_classes) == len(index.classes):
        raise DgdeployError(
            f"Neither model knows the classes in {data}: {unknown_names}. They know "
            f"{known_names}. Check that --layout matches the directories. "
            + format_site_class_map_hint(Path(data), unknown_classes, model_classes)
        )
    logger.warning(f"Neither model knows these classes, so both misclassify them: {unknown_names}.")
    return index


def _predict_classes(model: Classifier, index: DatasetIndex, progress_title: str) -> IndexArray:
    """Return the model's class for each image, numbered as in `index.classes`."""
    class_indices = {name: class_index for class_index, name in enumerate(index.classes)}
    paths = [index.get_path(image_index) for image_index in range(len(index))]
    predictions = track_progress(model.predict_many(paths), progress_title, len(index))
    return np.array([class_indices[prediction.label] for prediction in predictions])
