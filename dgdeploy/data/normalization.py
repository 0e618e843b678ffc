"""The input convention of an imported model: normalization and channel order."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dgdeploy.array_types import FloatArray, ImageArray
from dgdeploy.runtime.image_decode import Channels

ChannelValues = tuple[float, float, float]


class Preprocessing(NamedTuple):
    """An input convention. `mean` and `std` apply to values from 0 to 1, in `channels` order."""

    mean: ChannelValues
    std: ChannelValues
    channels: Channels = "rgb"

    def reorder_channels(self, pixels: ImageArray) -> ImageArray:
        """Return the NHWC RGB batch `pixels` in the model's channel order."""
        return np.ascontiguousarray(pixels[..., ::-1]) if self.channels == "bgr" else pixels

    def normalize_pixels(self, pixels: ImageArray) -> FloatArray:
        """Return the model's float32 NHWC input for the RGB batch `pixels`."""
        normalized = (self.reorder_channels(pixels) / 255 - self.mean) / self.std
        return normalized.astype(np.float32)


ComputeLogits = Callable[[ImageArray, Preprocessing], FloatArray]
"""An imported model: from an RGB batch to one logit per class, in the model's output order."""

UNIT_RANGE = Preprocessing((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
SIGNED_RANGE = Preprocessing((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
BYTE_RANGE = Preprocessing(UNIT_RANGE.mean, (1 / 255, 1 / 255, 1 / 255))
IMAGENET = Preprocessing((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CAFFE = Preprocessing((0.4076, 0.458, 0.485), BYTE_RANGE.std, "bgr")


def list_alternatives(current: Preprocessing) -> list[Preprocessing]:
    """Return the common conventions other than `current`, those with fewer changes first."""
    other_channels: Channels = "bgr" if current.channels == "rgb" else "rgb"
    alternatives = [current._replace(channels=other_channels)]
    for channels in (current.channels, other_channels):
        caffe = CAFFE if channels == "bgr" else CAFFE._replace(mean=CAFFE.mean[::-1])
        for convention in (IMAGENET, SIGNED_RANGE, UNIT_RANGE, BYTE_RANGE, caffe):
            if not np.allclose([convention.mean, convention.std], [current.mean, current.std]):
                alternatives.append(convention._replace(channels=channels))
    return alternatives
