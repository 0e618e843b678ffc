"""The most confident errors, each with its activation map."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from dgdeploy.array_types import FloatArray, ImageArray, IndexArray
from dgdeploy.data.loader import iter_image_batches
from dgdeploy.evaluation.activation_maps import MapMethod, compute_activation_maps
from dgdeploy.evaluation.classification_metrics import ScoredImages
from dgdeploy.evaluation.reports.page import encode_data_url
from dgdeploy.runtime.backends.base import Backend

_MAX_ERROR_COUNT = 12
_MAX_ERRORS_PER_PAIR = 3
_THUMBNAIL_SIDE = 176
_DIMMED_BRIGHTNESS = 0.35
_HEAT_COLOR = np.array([255, 70, 0])
_MAX_HEAT_OPACITY = 0.55


@dataclass(frozen=True, kw_only=True)
class ErrorExample:
    """One misclassified image."""

    path: str
    label: str
    prediction: str
    confidence: float
    image_url: str | None = None
    map_url: str | None = None


@dataclass(frozen=True)
class ErrorGallery:
    """The errors that a page shows. `method` is None if it has no images."""

    errors: list[ErrorExample]
    method: MapMethod | None = None


def select_confident_errors(scored: ScoredImages) -> IndexArray:
    """Return the indices of the errors to show, most confident first.

    One image represents each group. A pair of label and prediction exceeds `_MAX_ERRORS_PER_PAIR`
    only if there are too few other errors.
    """
    indices = np.flatnonzero(~scored.is_correct)
    indices = indices[np.argsort(-scored.confidence[indices], kind="stable")]
    _, first_positions = np.unique(scored.index.group[indices], return_index=True)
    indices = indices[np.sort(first_positions)]
    pair_counts: Counter[tuple[int, int]] = Counter()
    is_surplus = np.zeros(len(indices), bool)
    for position, image_index in enumerate(indices):
        pair = (scored.index.label[image_index], scored.predicted[image_index])
        pair_counts[pair] += 1
        is_surplus[position] = pair_counts[pair] > _MAX_ERRORS_PER_PAIR
    return indices[np.sort(np.argsort(is_surplus, kind="stable")[:_MAX_ERROR_COUNT])]


def build_error_gallery(
    scored: ScoredImages, model: tuple[Path, Backend] | None = None
) -> ErrorGallery:
    """Return the most confident errors of `scored`.

    Args:
        scored: Images and their predictions.
        model: The model file and an open backend for it. Without them, no image is embedded.
    """
    selected = scored.select_images(select_confident_errors(scored))
    index = selected.index
    errors = [
        ErrorExample(
            path=path,
            label=index.classes[index.label[position]],
            prediction=index.classes[selected.predicted[position]],
            confidence=float(selected.confidence[position]),
        )
        for position, path in enumerate(index.paths)
    ]
    if not model or not errors:
        return ErrorGallery(errors)
    model_path, backend = model
    images = next(iter_image_batches(index, backend.card.pixels, len(index)))
    maps, method = compute_activation_maps(model_path, backend, images, selected.predicted)
    for position, image in enumerate(images):
        thumbnail = _resize_to_thumbnail(image)
        errors[position] = replace(
            errors[position],
            image_url=encode_data_url(thumbnail),
            map_url=encode_data_url(draw_overlay(thumbnail, maps[position])),
        )
    return ErrorGallery(errors, method)


def draw_overlay(image: Image.Image, activation_map: FloatArray) -> Image.Image:
    """Return `image` in dim grayscale, with the positive regions of `activation_map` in orange."""
    finite_map = np.nan_to_num(activation_map, posinf=0, neginf=0).astype(np.float32)
    resized_map = Image.fromarray(finite_map).resize(image.size, Image.Resampling.BICUBIC)
    heat = np.asarray(resized_map).clip(min=0)[..., None]
    heat = (heat / (heat.max() or 1)) ** 2
    gray = np.asarray(image.convert("L"))[..., None]
    background = gray * (_DIMMED_BRIGHTNESS + (1 - _DIMMED_BRIGHTNESS) * heat)
    opacity = _MAX_HEAT_OPACITY * heat
    return Image.fromarray(((1 - opacity) * background + opacity * _HEAT_COLOR).astype(np.uint8))


def _resize_to_thumbnail(pixels: ImageArray) -> Image.Image:
    scale = _THUMBNAIL_SIDE / max(pixels.shape[:2])
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)
