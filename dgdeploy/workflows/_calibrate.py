"""The `calibrate` workflow: fit a run's temperature and review thresholds on a site's images."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from dgdeploy.array_types import FloatArray, PathLike
from dgdeploy.artifacts.calibration_record import CalibrationRecord
from dgdeploy.artifacts.resolve import find_run
from dgdeploy.artifacts.run import Run
from dgdeploy.artifacts.seen_hashes import SeenHashes
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.loader import EVAL_BATCH_SIZE, iter_image_batches
from dgdeploy.data.readers.frames import read_frame_labels, read_frames
from dgdeploy.data.readers.site import read_site
from dgdeploy.data.records import to_records
from dgdeploy.errors import DgdeployError, require_extra
from dgdeploy.evaluation.history import list_file_statuses, load_status
from dgdeploy.evaluation.review_parity import ReviewOutcomes
from dgdeploy.evaluation.seen_images import exclude_seen_images
from dgdeploy.evaluation.thresholds import check_label_counts, fit_review_margins
from dgdeploy.export.temperature import fit_temperature
from dgdeploy.formatting import escape_filename, format_suggestion, format_truncated_list
from dgdeploy.runtime.backends.onnxruntime_cpu import create_inference_function
from dgdeploy.runtime.card import Calibration
from dgdeploy.runtime.pixels import discard_unconfirmed_depth
from dgdeploy.runtime.postprocess import decide_classes
from dgdeploy.utils.progress import progress_bar


class ClassCalibration(msgspec.Struct, frozen=True, kw_only=True):
    """One class's rates on the calibration images. They are not an independent test."""

    images: int
    target: float | None
    recall_without_review: float
    recall: float
    """The fraction of the class's images that get its label or need review."""
    review_rate: float


class CalibrationResult(msgspec.Struct, frozen=True, kw_only=True):
    """What `calibrate` stored, and its rates on the calibration images, from 0 to 1."""

    run: Path
    site: str
    images: int
    groups: int
    """The number of independent images."""
    excluded_images: int
    """The number of images that the model trained or adapted on. They are not used."""
    held_out_images: int
    """The number of calibration images that are the run's own held-out images."""
    temperature: float
    review_margins: dict[str, float]
    """Each class's threshold, in logits. Empty without targets."""
    review_rate: float
    accuracy: float
    max_error: float | None
    error_rate: float
    """Among the images that need no review."""
    classes: dict[str, ClassCalibration]
    stale_files: list[str]
    """The run's model files that lack this calibration until they are exported or built again."""
    notes: list[str]


def calibrate(
    run: Run | PathLike | None = None,
    *,
    data: PathLike,
    labels: PathLike | None = None,
    layout: str | None = None,
    recall: Mapping[str, float] | None = None,
    max_error: float | None = None,
) -> CalibrationResult:
    """Fit the temperature and review thresholds on a site's images, and store them in the run.

    The next `export` writes them to each file's card. All targets hold together at the site for
    at least 95% of random calibration sets. Without targets, only the temperature is fitted.

    Args:
        run: A run or its directory. By default, the latest run.
        data: A directory, manifest or recipe of labelled images, or the frames that `labels` lists.
        labels: A CSV file with the columns `path` and `label`, whose paths start from `data`.
        layout: The meaning of each level of the directories in `data`, as in `verify`.
        recall: By class name, the minimum fraction of its images that get its label or need review.
        max_error: The maximum error rate among images that need no review, as a fraction.

    Returns:
        The stored values, and their rates on the calibration images.

    Raises:
        DgdeployError: An argument is invalid, the run is unfinished or locked, there are too few
            labels, or no threshold is shown to meet `max_error`. Nothing is then stored.
    """
    run = find_run(run)
    run.check_finished()
    split = run.load_split()
    classes = split.index.classes
    recall = {name: float(target) for name, target in sorted((recall or {}).items())}
    _check_targets(recall, max_error, classes)
    site_index = _read_labelled_images(Path(data), labels, layout, classes)
    unseen = exclude_seen_images(site_index, {run.directory: SeenHashes.from_split(split)})
    index = unseen.index
    excluded_count = len(site_index) - len(index)
    notes = []
    if excluded_count:
        notes.append(f"{excluded_count:,} images were trained or adapted on, and are not used.")
    if validation_count := int(unseen.is_validation.sum()):
        notes.append(
            f"{validation_count:,} images are source validation images. They selected the model's "
            "epoch, so the guarantee is only approximate."
        )
    try:
        check_label_counts(index, recall, max_error)
    except DgdeployError as error:
        raise DgdeployError(" ".join([str(error), *notes])) from error

    with run.acquire_lock():
        logits = _compute_logits(run, index)
        margins = fit_review_margins(index, logits, recall, max_error)
        outcomes = ReviewOutcomes.from_logits(index, logits, margins)
        calibration = Calibration(
            id=hashlib.sha256(index.file_hash.tobytes() + index.label.tobytes()).hexdigest()[:16],
            site=escape_filename(Path(data).resolve().stem),
            image_count=len(index),
            recall=recall,
            max_error=None if max_error is None else float(max_error),
            review_margins=margins,
            review_rate=float(outcomes.needs_review.mean()),
        )
        record = CalibrationRecord(
            calibration=calibration,
            temperature=fit_temperature(logits, index.label),
            data=str(index.root.resolve()),
            samples=list(to_records(index)),
            logits=logits.astype("<f4").tobytes(),
        )
        previous_calibration = run.load_latest_calibration()
        run.add_calibration(record)

    held_out_count = int(np.isin(index.file_hash, split.held_out.file_hash).sum())
    notes += _list_notes(index, held_out_count, has_label_file=bool(labels))
    if previous_calibration and previous_calibration.review_margins and not margins:
        notes.append("This replaces the earlier thresholds: no image will be sent to review.")
    is_correct = decide_classes(logits) == index.label
    class_results = {}
    for class_index in np.unique(index.label):
        mask = index.label == class_index
        class_results[classes[class_index]] = ClassCalibration(
            images=int(mask.sum()),
            target=recall.get(classes[class_index]),
            recall_without_review=float(is_correct[mask].mean()),
            recall=float(outcomes.is_recalled[mask].mean()),
            review_rate=float(outcomes.needs_review[mask].mean()),
        )
    return CalibrationResult(
        run=run.directory,
        site=calibration.site,
        images=len(index),
        groups=len(np.unique(index.group)),
        excluded_images=excluded_count,
        held_out_images=held_out_count,
        temperature=record.temperature,
        review_margins=dict(zip(classes, margins, strict=False)),
        review_rate=calibration.review_rate,
        accuracy=float(is_correct.mean()),
        max_error=calibration.max_error,
        error_rate=outcomes.compute_error_rate(np.ones(len(index), bool)),
        classes=class_results,
        stale_files=[file.name for file in list_file_statuses(run) if file.is_stale],
        notes=notes,
    )


def _check_targets(
    recall: dict[str, float], max_error: float | None, classes: tuple[str, ...]
) -> None:
    for name, target in recall.items():
        if name not in classes:
            raise DgdeployError(
                f"--recall names '{name}', which is not a class of the model. "
                + format_suggestion(name, classes)
            )
        if not 0 < target < 1:
            raise DgdeployError(f"recall['{name}'] must be a fraction in (0, 1), got {target}.")
    if max_error is not None and not 0 < 1 - max_error < 1:
        raise DgdeployError(f"max_error must be a fraction in (0, 1), got {max_error}.")


def _read_labelled_images(
    data: Path, labels: PathLike | None, layout: str | None, classes: tuple[str, ...]
) -> DatasetIndex:
    """Return the labelled images of `data`, with labels that index `classes`."""
    if not data.exists():
        raise DgdeployError(f"--data {data} does not exist.")
    if not labels:
        index = read_site(data, classes, layout, labels=True)
        if not index.has_labels:
            raise DgdeployError(
                f"The images in {data} have no labels: no directory is named like a class "
                f"({format_truncated_list(classes)}). Pass a label file with --labels."
            )
        return index
    if layout:
        raise DgdeployError(f"--layout {layout} cannot be combined with --labels {labels}.")
    frames = read_frames(data)
    name_by_index = dict(sorted(read_frame_labels(Path(labels), frames, classes).items()))
    if unknown_classes := sorted(set(name_by_index.values()) - set(classes)):
        raise DgdeployError(
            f"The model does not know these classes in {labels}: "
            f"{format_truncated_list(unknown_classes)}. It knows {format_truncated_list(classes)}."
        )
    label = np.array([classes.index(name) for name in name_by_index.values()])
    labelled_frames = frames.select_images(np.array(list(name_by_index)))
    return replace(labelled_frames, classes=classes, optional_label=label)


def _load_fp32_graph(run: Run) -> bytes:
    """Return the run's verified fp32 file, or else convert its checkpoint as `export` does."""
    path = run.model()
    if path.is_file():
        file = load_status(path, run.directory)
        is_own_file = file.card.provenance.checkpoint_sha256 == run.checkpoint_sha256
        if is_own_file and file.card.precision == "fp32" and file.status == "pass":
            return path.read_bytes()
    with require_extra("train,cpu"):
        from dgdeploy.training.stripping import strip_run
    graph: bytes = strip_run(run).graph.SerializeToString()
    return graph


def _compute_logits(run: Run, index: DatasetIndex) -> FloatArray:
    infer = create_inference_function(_load_fp32_graph(run))
    preprocess_config = discard_unconfirmed_depth(run.metadata.pixels)
    batch_logits = []
    with progress_bar("Calibrating", len(index)) as advance:
        for batch in iter_image_batches(index, preprocess_config, EVAL_BATCH_SIZE):
            batch_logits.append(infer(batch).logits)
            advance(len(batch))
    logits = np.concatenate(batch_logits)
    is_finite = np.isfinite(logits).all(axis=1)
    if not is_finite.all():
        path = index.get_path(int(is_finite.argmin()))
        raise DgdeployError(f"The model's output is not finite for {path}.")
    return logits


def _list_notes(index: DatasetIndex, held_out_count: int, has_label_file: bool) -> list[str]:
    notes = []
    if held_out_count:
        notes.append(
            f"{held_out_count:,} of these images are the run's own held-out images. They still "
            "test its accuracy, but no longer its confidence or its recall with review."
        )
    class_counts = np.bincount(index.label, minlength=len(index.classes))
    if missing_classes := [index.classes[code] for code in np.flatnonzero(class_counts == 0)]:
        notes.append(
            f"There are no images of {format_truncated_list(missing_classes)}. The temperature, "
            "the review rate and --max-error assume that the site has none either."
        )
    if has_label_file:
        notes.append(
            "The labelled frames must be a random sample of the site. Those from `dgdeploy select` "
            "are not."
        )
    return notes
