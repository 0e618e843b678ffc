"""Maps of the image regions that support a prediction."""

import logging
from itertools import pairwise, product
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from dgdeploy.array_types import FloatArray, ImageArray, IndexArray
from dgdeploy.evaluation.frame_inputs import convert_to_input
from dgdeploy.evaluation.graph_split import SplitModel, split_at_pooling
from dgdeploy.runtime.backends.base import Backend
from dgdeploy.runtime.backends.onnxruntime_cpu import CPU_PROVIDER, CpuBackend, open_session
from dgdeploy.runtime.card import INPUT_NAME, ModelCard
from dgdeploy.runtime.concurrency import iter_batches, ordered_map
from dgdeploy.utils.progress import track_progress

logger = logging.getLogger(__name__)

MapMethod = Literal["cam", "occlusion"]

_OCCLUSION_GRID_SIZE = 6
_OCCLUSION_PIXEL_VALUE = 128
# The head gets a point this far from the pooled features towards one location's features. The full
# distance would leave the range that an int8 head was calibrated for.
_FEATURE_STEP = 0.25
_MIN_FEATURE_MAP_SIDE = 3


class ActivationMaps(NamedTuple):
    """One map for each image, and the method that computed them."""

    maps: FloatArray
    """Of shape (image count, rows, columns). A positive value supports the image's class."""
    method: MapMethod


def compute_activation_maps(
    model_path: Path, backend: Backend, images: ImageArray, class_indices: IndexArray
) -> ActivationMaps:
    """Return each region's contribution to a class's logit, relative to the mean logit.

    A convolutional network gets class activation maps (Zhou et al., CVPR 2016). Any other model, a
    feature map under 3x3 and a TensorRT engine get occlusion maps (Zeiler and Fergus, ECCV 2014).

    Args:
        model_path: The model file.
        backend: An open backend for that file.
        images: Preprocessed images, as a uint8 NHWC batch.
        class_indices: The class to explain in each image.
    """
    if model_path.suffix == ".onnx" and not CpuBackend.get_unavailable_reason():
        split_model = split_at_pooling(model_path.read_bytes())
        if split_model:
            try:
                cams = _compute_cams(split_model, backend.card, images, class_indices)
                return ActivationMaps(cams, "cam")
            except Exception as error:  # ONNX Runtime's errors share no base class
                logger.debug(f"The head of {model_path} cannot run on its own: {error}")
    pairs = track_progress(zip(images, class_indices, strict=True), "Mapping errors", len(images))
    maps = [_compute_occlusion_map(backend, image, class_index) for image, class_index in pairs]
    return ActivationMaps(np.stack(maps), "occlusion")


def _compute_cams(
    model: SplitModel, card: ModelCard, images: ImageArray, class_indices: IndexArray
) -> FloatArray:
    """Apply the head to each location of the feature map. For a linear head, this equals CAM."""
    backbone = open_session(model.backbone, None, [CPU_PROVIDER], disable_qdq_fusion=True)
    head = None
    maps = []
    for image, class_index in zip(images, class_indices, strict=True):
        output_names = [model.feature_name, model.pooled_name]
        model_input = convert_to_input(image, card)[None]
        features, pooled = backbone.run(output_names, {card.input_name: model_input})
        head = head or open_session(
            model.heads[pooled.dtype.name], 1, [CPU_PROVIDER], disable_qdq_fusion=True
        )
        center = pooled.ravel().astype(np.float32)
        feature_map = _to_channels_last(features, center)
        points = center + _FEATURE_STEP * (feature_map.reshape(-1, len(center)) - center)
        batch = np.vstack([center, points]).reshape(-1, *pooled.shape[1:]).astype(pooled.dtype)
        blank_images = np.zeros((len(batch), *image.shape), np.uint8)
        (logits,) = head.run(None, {model.pooled_name: batch, INPUT_NAME: blank_images})
        scores = _compute_class_scores(logits, class_index)
        location_scores = scores[0] + (scores[1:] - scores[0]) / _FEATURE_STEP
        maps.append(location_scores.reshape(feature_map.shape[:2]))
    return np.stack(maps)


def _to_channels_last(features: FloatArray, pooled: FloatArray) -> FloatArray:
    """Return one image's NCHW or NHWC `features` as HWC, given their spatial mean `pooled`.

    Raises:
        ValueError: If `features` is not a feature map with `pooled` as its mean, or is too small.
    """
    if features.ndim == 4:
        feature_map = features[0].astype(np.float32)
        for candidate in (feature_map.transpose(1, 2, 0), feature_map):
            height, width, channel_count = candidate.shape
            if channel_count != len(pooled) or min(height, width) < _MIN_FEATURE_MAP_SIDE:
                continue
            if np.allclose(candidate.mean((0, 1)), pooled, atol=0.01 * np.abs(pooled).max()):
                return np.asarray(candidate)
    raise ValueError(f"features of shape {features.shape} are not a usable feature map")


def _compute_occlusion_map(backend: Backend, image: ImageArray, class_index: int) -> FloatArray:
    """Return the drop in the class's score when each cell of a grid is replaced with gray."""
    row_edges, column_edges = (
        np.linspace(0, size, _OCCLUSION_GRID_SIZE + 1).round().astype(int)
        for size in image.shape[:2]
    )
    variants = [image]
    for (top, bottom), (left, right) in product(pairwise(row_edges), pairwise(column_edges)):
        variant = image.copy()
        variant[top:bottom, left:right] = _OCCLUSION_PIXEL_VALUE
        variants.append(variant)
    inputs = (convert_to_input(variant, backend.card) for variant in variants)
    batches = map(np.stack, iter_batches(inputs, backend.throughput_batch_size))
    outputs = ordered_map(backend.infer_throughput, batches)
    logits = np.concatenate([output.logits for output in outputs])
    scores = _compute_class_scores(logits, class_index)
    drops: FloatArray = scores[0] - scores[1:]
    return drops.reshape(_OCCLUSION_GRID_SIZE, _OCCLUSION_GRID_SIZE)


def _compute_class_scores(logits: FloatArray, class_index: int) -> FloatArray:
    """Return the class's logit minus the mean logit. Unlike a probability, it does not saturate."""
    logits = logits.astype(np.float32)
    scores: FloatArray = logits[:, class_index] - logits.mean(1)
    return scores
