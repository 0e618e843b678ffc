"""The `select` command: the frames of a new site that are most worth labelling."""

import logging
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from dgdeploy.adaptation.contact_sheet import SheetImage, render_contact_sheet
from dgdeploy.adaptation.label_file import check_overwritable, write_label_file
from dgdeploy.adaptation.label_selection import select_representatives
from dgdeploy.array_types import FloatArray, HashArray, PathLike
from dgdeploy.artifacts.run import Run
from dgdeploy.config.schema import AdaptConfig, TeacherConfig
from dgdeploy.data.bit_depth import check_frame_bit_depth
from dgdeploy.data.grouping import cluster_near_duplicates
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.loader import EVAL_BATCH_SIZE, iter_image_batches
from dgdeploy.data.readers.frames import (
    FrameFinder,
    read_frame_labels,
    read_frames,
    read_label_rows,
)
from dgdeploy.data.readers.video import shorten_frame_path
from dgdeploy.data.split import TRAIN, VALIDATION, Split
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_count, summarize_error
from dgdeploy.runtime.postprocess import decide_classes
from dgdeploy.training.checkpoint import load_model
from dgdeploy.training.device import DeviceContext, select_device
from dgdeploy.training.distillation.embedding_cache import compute_embeddings
from dgdeploy.training.distillation.teacher import RunTeacher, TeacherModel, TimmTeacher
from dgdeploy.training.image_cache import ImageCache
from dgdeploy.training.models.backbones import get_pretrained_config
from dgdeploy.utils.filesystem import write_file

logger = logging.getLogger(__name__)

_PARENT_TEACHER = "parent"


class SelectResult(msgspec.Struct, frozen=True):
    """The result of `select`."""

    run: Path
    labels: Path
    """The CSV file to fill in."""
    sheet: Path
    """The contact sheet."""
    teacher: str
    images: list[str]
    """The paths of the newly selected images, as the CSV file lists them."""
    frame_count: int
    """The number of distinct readable frames in `data`."""
    embedded_count: int
    """The number of frames that were compared."""
    earlier_count: int
    """The number of rows that were copied from `extend`."""


def select(
    run: PathLike | Run | None = None,
    *,
    data: PathLike,
    count: int = 60,
    out: PathLike = "labels.csv",
    extend: PathLike | None = None,
    teacher: str | None = None,
) -> SelectResult:
    """Write a CSV file of the frames that best represent a site, and a contact sheet beside it.

    Args:
        run: A finished run, or its directory. By default, the latest run.
        data: The site's frames: a directory, a manifest or a video.
        count: The number of images to select.
        out: The CSV file to write. Its new rows have an empty label.
        extend: An earlier round's CSV file. `out` starts with its rows, and the new images
            complement them.
        teacher: The timm backbone that embeds the frames, or "parent" for the run's own model.
            By default, that of `TeacherConfig`.

    Returns:
        The written files and the selected images.

    Raises:
        DgdeployError: An argument is invalid, `out` has labels, or no frame is left to label.
    """
    if count < 1:
        raise DgdeployError(f"--count must be at least 1, got {count}.")
    label_file = Path(out)
    check_overwritable(label_file)
    run = run if isinstance(run, Run) else Run.open_directory(run)
    run.check_finished()
    teacher = teacher or TeacherConfig().backbone
    if teacher != _PARENT_TEACHER:
        get_pretrained_config(teacher)  # rejects an unknown name before the frames are read
    split = run.load_split()
    frames = read_frames(Path(data), run.metadata.pixels.region)
    check_frame_bit_depth(frames, run.metadata.pixels)
    earlier_rows, earlier_hashes, new_classes = _read_earlier_round(extend, frames, split)
    source_hashes, site_hashes = _list_labelled_hashes(split)

    candidates = frames.select_images(~np.isin(frames.file_hash, source_hashes))
    candidates = candidates.select_images(
        np.argsort(candidates.file_hash)[: AdaptConfig("").max_frames]
    )
    is_selected = np.isin(candidates.file_hash, np.concatenate([site_hashes, earlier_hashes]))
    if is_selected.all():
        raise DgdeployError(
            f"No frame of {data} is left to label: each is a source image of {run.directory}, is "
            "already labelled, or is listed in --extend. Pass other frames in --data."
        )
    # A video is one group, but only its similar frames are near-duplicates.
    clusters = cluster_near_duplicates(candidates)
    device_context = select_device(run.recipe.train)
    with device_context.apply_settings():
        embeddings = _embed_frames(run, candidates, teacher, device_context)
        indices = select_representatives(embeddings, count, clusters, is_selected)
        if not indices:
            raise DgdeployError(
                f"No frame of {data} is left to label: each is a near-duplicate of a labelled or "
                "listed image. Pass other frames in --data."
            )
        selected = candidates.select_images(np.array(indices))
        suggestions = _predict_classes(run, selected, device_context)
    if len(selected) < count:
        logger.warning(
            f"--count is {count}, but {data} has only {format_count(len(selected), 'image')} "
            "left to label, apart from near-duplicates."
        )

    paths = [shorten_frame_path(path) for path in selected.paths]
    images = [
        SheetImage(len(earlier_rows) + index + 1, path, selected.get_path(index), suggestion)
        for index, (path, suggestion) in enumerate(zip(paths, suggestions, strict=True))
    ]
    page = render_contact_sheet(label_file, images, split, new_classes, run.metadata.pixels)
    sheet = label_file.with_suffix(".sheet.html")
    write_label_file(label_file, [*earlier_rows, *((path, "") for path in paths)])
    write_file(sheet, page.encode())
    return SelectResult(
        run=run.directory,
        labels=label_file,
        sheet=sheet,
        teacher=teacher,
        images=paths,
        frame_count=len(frames),
        embedded_count=len(candidates),
        earlier_count=len(earlier_rows),
    )


def _read_earlier_round(
    label_file: PathLike | None, frames: DatasetIndex, split: Split
) -> tuple[list[tuple[str, str]], HashArray, list[str]]:
    """Return the path and label of each row, the hashes of their frames, and any new classes."""
    if label_file is None:
        return [], np.empty(0, np.uint64), []
    rows = [(path, label) for _, path, label in read_label_rows(Path(label_file))]
    new_classes = []
    if any(label for _, label in rows):
        labels = read_frame_labels(Path(label_file), frames, split.index.classes)
        new_classes = sorted(set(labels.values()) - set(split.index.classes))
    frame_finder = FrameFinder(frames)
    indices = [frame_finder.find_frame(path) for path, _ in rows]
    return rows, frames.file_hash[[index for index in indices if index is not None]], new_classes


def _list_labelled_hashes(split: Split) -> tuple[HashArray, HashArray]:
    """Return the hashes of the run's source images, and of the site frames that it has labels of.

    Held-out and pseudo-labelled images are in neither: the model has not learned their labels.
    """
    index = split.index
    is_labelled = np.isin(split.role, (TRAIN, VALIDATION))
    is_site = index.is_adapted
    return index.file_hash[is_labelled & ~is_site], index.file_hash[is_labelled & is_site]


def _embed_frames(
    run: Run, frames: DatasetIndex, teacher_name: str, device_context: DeviceContext
) -> FloatArray:
    """Return the teacher's embeddings, under the cache key that `adapt` uses."""
    teacher: TeacherModel
    if teacher_name == _PARENT_TEACHER:
        teacher = RunTeacher(run, device_context)
    else:
        try:
            teacher = TimmTeacher(teacher_name, TeacherConfig().size, device_context)
        except DgdeployError as error:
            raise DgdeployError(
                f"Cannot load the teacher {teacher_name}: "
                f"{summarize_error(error.__cause__ or error)}. Its weights are downloaded once "
                "from huggingface.co. `--teacher parent` needs no download."
            ) from error
    return compute_embeddings(teacher, ImageCache(frames, run.metadata.pixels))


def _predict_classes(
    run: Run, frames: DatasetIndex, device_context: DeviceContext
) -> Sequence[str | None]:
    """Return the checkpoint's class for each frame, or None if it has no PyTorch weights."""
    if run.is_onnx_import:
        return [None] * len(frames)
    model = load_model(run).to(device_context.device)
    batches = iter_image_batches(frames, run.metadata.pixels, EVAL_BATCH_SIZE)
    logits = np.concatenate([model.predict_logits(batch, device_context) for batch in batches])
    classes = run.load_split().index.classes
    return [classes[label] for label in decide_classes(logits)]
