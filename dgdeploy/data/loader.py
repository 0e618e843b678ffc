"""Batches and stratified samples of an index's images, for evaluation and calibration."""

from collections.abc import Iterator

import numpy as np

from dgdeploy.array_types import ImageArray
from dgdeploy.data.corruptions import corrupt_batches
from dgdeploy.data.image_source import ImageSource
from dgdeploy.data.index import DatasetIndex, group_indices_by
from dgdeploy.runtime.pixels import PreprocessConfig

EVAL_BATCH_SIZE = 8  # larger batches exceed the CPU cache
_CALIBRATION_IMAGE_COUNT = 128


def iter_image_batches(
    index: DatasetIndex, preprocess_config: PreprocessConfig, batch_size: int
) -> Iterator[ImageArray]:
    """Yield the images of `index` in order, as uint8 NHWC batches.

    Raises:
        DgdeployError: A file is unreadable, or has changed since it was indexed.
    """
    return ImageSource.from_index(index, preprocess_config).iter_batches(batch_size)


def iter_corrupted_batches(
    index: DatasetIndex, preprocess_config: PreprocessConfig, batch_size: int
) -> Iterator[ImageArray]:
    """Yield the corrupted copy of each image of `index` in order, as uint8 NHWC batches."""
    batches = iter_image_batches(index, preprocess_config, batch_size)
    return corrupt_batches(batches, index.file_hash)


def iter_clean_and_corrupted_batches(
    index: DatasetIndex, preprocess_config: PreprocessConfig, batch_size: int
) -> Iterator[ImageArray]:
    """Yield each batch followed by its corrupted copy, so that any prefix is balanced."""
    start = 0
    for batch in iter_image_batches(index, preprocess_config, batch_size):
        yield batch
        yield from corrupt_batches([batch], index.file_hash[start : start + batch_size])
        start += batch_size


def select_calibration_images(train: DatasetIndex) -> DatasetIndex:
    """Return the images of `train` that int8 and fp16 files are calibrated on."""
    return sample_stratified(train, _CALIBRATION_IMAGE_COUNT)


def sample_stratified(index: DatasetIndex, count: int) -> DatasetIndex:
    """Return up to `count` images, taken round-robin from the strata of `index` in hash order."""
    rank_in_stratum = np.empty(len(index), int)
    for indices in group_indices_by(index.stratum).values():
        hash_order = np.argsort(index.file_hash[indices], kind="stable")
        rank_in_stratum[indices[hash_order]] = np.arange(len(indices))
    return index.select_images(np.lexsort((index.file_hash, rank_in_stratum))[:count])
