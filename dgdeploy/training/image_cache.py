"""An index's images as tensors, with a bounded cache of decoded pixels."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgdeploy.array_types import ImageArray, IndexArray
from dgdeploy.data.image_source import ImageSource
from dgdeploy.data.index import DatasetIndex
from dgdeploy.runtime.concurrency import ordered_map
from dgdeploy.runtime.pixels import PreprocessConfig


class ImageCache:
    """Caches the first images that fit in `cache_bytes`, and decodes the others at each use."""

    def __init__(
        self, index: DatasetIndex, preprocess_config: PreprocessConfig, cache_bytes: float = 0
    ) -> None:
        self.index = index
        self.preprocess_config = preprocess_config
        self._source = ImageSource.from_index(index, preprocess_config)
        self._shape = (preprocess_config.height, preprocess_config.width, 3)
        capacity = min(len(index), int(cache_bytes // np.prod(self._shape)))
        self._cache = np.empty((capacity, *self._shape), np.uint8)
        self._is_cached = np.zeros(len(index), bool)

    @property
    def cache_bytes(self) -> int:
        """The memory that the cache will take once it is full."""
        return self._cache.nbytes

    def __getitem__(self, indices: IndexArray) -> Tensor:
        """Return the images at `indices`, as uint8 NHWC."""
        is_cached = self._is_cached[indices]
        if is_cached.all():  # one copy instead of two
            return torch.from_numpy(self._cache[indices])
        batch = np.empty((len(indices), *self._shape), np.uint8)
        batch[is_cached] = self._cache[indices[is_cached]]
        missing_positions = np.flatnonzero(~is_cached)
        for position, pixels in zip(
            missing_positions,
            ordered_map(self._read_image, indices[missing_positions]),
            strict=True,
        ):
            batch[position] = pixels
        return torch.from_numpy(batch)

    def iter_batches(self, batch_size: int) -> Iterator[Tensor]:
        """Yield every image in order, in batches."""
        for start in range(0, len(self.index), batch_size):
            yield self[np.arange(start, min(start + batch_size, len(self.index)))]

    def _read_image(self, image_index: int) -> ImageArray:
        pixels = self._source.read(image_index)
        if image_index < len(self._cache):
            self._cache[image_index] = pixels
            self._is_cached[image_index] = True
        return pixels


class SplitImages(NamedTuple):
    """The images of each subset of a split."""

    train: ImageCache
    validation: ImageCache
    held_out: ImageCache


def to_float_nchw(images: Tensor) -> Tensor:
    """Convert uint8 NHWC to NCHW floats from 0 to 1, in the channels-last memory format."""
    return images.permute(0, 3, 1, 2).float().div_(255)


def resize_images(images: Tensor, shape: tuple[int, int]) -> Tensor:
    """Resize NCHW floats to `shape`, with the same kernel as `to_pixels`."""
    if images.shape[2:] == shape:
        return images
    return F.interpolate(images, shape, mode="bicubic", antialias=True).clamp_(0, 1)
