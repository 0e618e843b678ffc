"""The frames that a frame file is checked on, and the reference logits for those frames.

The stored logits are for pixels that `to_pixels` made from an image file. A frame is another input:
a JPEG is decoded at full scale, and an image of another size becomes a synthetic frame. So the
reference for a frame file is the fp32 file, which `export` has verified against the stored logits,
on `to_pixels` of the same frame.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from dgdeploy.array_types import FloatArray, ImageArray
from dgdeploy.artifacts.model_store import ModelStore
from dgdeploy.artifacts.reference_set import ReferenceSet
from dgdeploy.data.image_source import ImageSource
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.loader import iter_image_batches
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_install_command
from dgdeploy.runtime.backends import BACKEND_REGISTRY, open_backend
from dgdeploy.runtime.backends.base import Backend
from dgdeploy.runtime.card import ModelCard, read_card
from dgdeploy.runtime.concurrency import iter_batches, ordered_map
from dgdeploy.runtime.frame import FrameConfig, synthesize_frame, to_frame
from dgdeploy.runtime.pixels import (
    PreprocessConfig,
    to_pixels,
)
from dgdeploy.runtime.postprocess import decide_classes
from dgdeploy.utils.progress import track_progress

_REFERENCE_BACKENDS = ("cpu", "openvino")


def iter_input_pairs(
    index: DatasetIndex, card: ModelCard, preprocess_config: PreprocessConfig, batch_size: int
) -> Iterator[tuple[ImageArray, ImageArray]]:
    """Yield each batch of `index` as the input of the fp32 file, and of the file with `card`."""
    if card.frame is None:
        for pixels in iter_image_batches(index, preprocess_config, batch_size):
            yield pixels, pixels
        return
    for frames in iter_batches(_read_frames(index, card.frame, preprocess_config), batch_size):
        batch = [to_pixels(frame, preprocess_config, card.frame.channels) for frame in frames]
        yield np.stack(batch), np.stack(frames)


def convert_to_input(pixels: ImageArray, card: ModelCard) -> ImageArray:
    """Return the input of the file with `card` for the preprocessed image `pixels`."""
    return synthesize_frame(pixels, card.frame, card.pixels) if card.frame else pixels


def convert_reference_set(reference_set: ReferenceSet, card: ModelCard) -> ReferenceSet:
    """Return the set to check the file with `card` on: for a frame file, one that yields frames.

    Raises:
        DgdeployError: The store has no fp32 file, no backend runs it, or an image cannot be read.
    """
    if card.frame == reference_set.frame:
        return reference_set
    with closing(open_reference(reference_set.store)) as reference:
        return _convert_with_reference(reference_set, card, reference)


def open_reference(store: ModelStore) -> Backend:
    """Open the fp32 file of `store` on a CPU, as the reference of its frame files.

    Raises:
        DgdeployError: The file is missing or from another checkpoint, or no backend runs it.
    """
    reference_path = store.model()
    if not reference_path.is_file():
        raise DgdeployError(
            f"The reference for a frame file is {reference_path}, which does not exist. "
            "Run `dgdeploy export` first."
        )
    store.check_origin(reference_path.name, read_card(reference_path))
    for name in _REFERENCE_BACKENDS:
        if not BACKEND_REGISTRY[name].get_unavailable_reason():
            return open_backend(reference_path, name)
    raise DgdeployError(
        f"The reference for a frame file is {reference_path.name} on a CPU, and no CPU backend is "
        f"installed. Run: {format_install_command('cpu')}"
    )


def _convert_with_reference(
    reference_set: ReferenceSet, card: ModelCard, reference: Backend
) -> ReferenceSet:
    frame_config = card.frame
    assert frame_config

    def iter_frames(index: DatasetIndex) -> Iterator[ImageArray]:
        if not reference_set.is_preprocessed:
            return _read_frames(index, frame_config, card.pixels)
        images = chain.from_iterable(reference_set.read_batches(index, card.pixels, 1))
        return ordered_map(partial(convert_to_input, card=card), images)

    def read_batches(
        index: DatasetIndex, preprocess_config: PreprocessConfig, batch_size: int
    ) -> Iterator[ImageArray]:
        return map(np.stack, iter_batches(iter_frames(index), batch_size))

    index = reference_set.index
    frames = track_progress(iter_frames(index), "Computing the reference on frames", len(index))
    images = (to_pixels(frame, card.pixels, frame_config.channels) for frame in frames)
    batches = map(np.stack, iter_batches(images, reference.throughput_batch_size))
    outputs = ordered_map(reference.infer_throughput, batches)
    logits = np.concatenate([output.logits for output in outputs])
    corrupted = reference_set.corrupted
    return replace(
        reference_set,
        logits=logits,
        read_batches=read_batches,
        corrupted=_convert_with_reference(corrupted, card, reference) if corrupted else None,
        frame=frame_config,
        note=_describe_frames(reference_set, frame_config, logits),
    )


def _read_frames(
    index: DatasetIndex, frame_config: FrameConfig, preprocess_config: PreprocessConfig
) -> Iterator[ImageArray]:
    """Yield each image file of `index` as `Classifier` passes it to a frame file."""
    source = ImageSource.from_index(index, preprocess_config)

    def read_frame(image_index: int) -> ImageArray:
        return to_frame(source.read_content(image_index), frame_config, preprocess_config)

    return ordered_map(read_frame, range(len(index)))


def _describe_frames(
    reference_set: ReferenceSet, frame_config: FrameConfig, logits: FloatArray
) -> str:
    if reference_set.is_preprocessed:
        origin = "synthesized from the packed images, so they lack a camera's detail"
    elif frame_config.size:
        origin = "the images at full scale, or synthetic frames for those of another size"
    else:
        origin = "the images at full scale"
    change_count = int((decide_classes(logits) != decide_classes(reference_set.logits)).sum())
    return (
        f"The reference is model.onnx on the same {frame_config.describe_frames()}: {origin}. "
        f"On these frames, {change_count:,} of its {len(logits):,} predictions differ from the "
        "stored ones."
    )
