"""Deterministic image corruptions that simulate a change of lighting, camera or style.

Corrupted copies substitute for an unseen domain wherever a decision may use only source data.
Stored reference logits depend on their exact pixel values, so all arithmetic is in integers and
all randomness derives from the file hash.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from dgdeploy.array_types import HashArray, ImageArray

PixelValues = NDArray[np.int32]

CORRUPTED_DOMAIN = "(shifted copies)"
"""The domain name of the corrupted copies in results. Stored results contain this value."""


def corrupt_image(pixels: ImageArray, file_hash: int) -> ImageArray:
    """Return a corrupted copy of `pixels`. `file_hash` selects the corruption and severity."""
    digest = hashlib.shake_128(file_hash.to_bytes(8, "big")).digest(1 + pixels.size)
    random_bytes = np.frombuffer(digest, np.uint8, offset=1).astype(np.int32)
    pixel_values = _CORRUPTIONS[digest[0] % len(_CORRUPTIONS)](
        pixels.astype(np.int32), random_bytes
    )
    return np.broadcast_to(pixel_values.clip(0, 255), pixels.shape).astype(np.uint8)


def corrupt_batches(batches: Iterable[ImageArray], file_hashes: HashArray) -> Iterator[ImageArray]:
    """Yield a corrupted copy of each batch. `file_hashes` has one hash per image."""
    remaining_hashes = iter(file_hashes.tolist())
    for batch in batches:
        yield np.stack([corrupt_image(pixels, next(remaining_hashes)) for pixels in batch])


def _apply_underexposure(image: PixelValues, random_bytes: PixelValues) -> PixelValues:
    return image * (64 + int(random_bytes[0]) // 4) // 256


def _apply_overexposure(image: PixelValues, random_bytes: PixelValues) -> PixelValues:
    return image * (384 + int(random_bytes[0])) // 256


def _apply_haze(image: PixelValues, random_bytes: PixelValues) -> PixelValues:
    return (image + 2 * (128 + int(random_bytes[0]) // 2)) // 3


def _apply_tint(image: PixelValues, random_bytes: PixelValues) -> PixelValues:
    return image * (128 + random_bytes[:3]) // 256


def _add_noise(image: PixelValues, random_bytes: PixelValues) -> PixelValues:
    return image + (random_bytes.reshape(image.shape) - 128) // 5


def _apply_blur(image: PixelValues, random_bytes: PixelValues) -> PixelValues:
    for _ in range(1 + random_bytes[0] % 3):
        image = _apply_binomial_filter(image)
    return image


def _apply_high_contrast_grayscale(image: PixelValues, random_bytes: PixelValues) -> PixelValues:
    gray = _convert_to_grayscale(image)
    mean = int(gray.sum(dtype=np.int64)) // gray.size
    gain = 2 + int(random_bytes[0]) % 4
    return 128 + gain * (gray - mean)


def _apply_edge_sketch(image: PixelValues, random_bytes: PixelValues) -> PixelValues:
    """Return dark edges on a white background."""
    blurred = _apply_binomial_filter(_convert_to_grayscale(image))
    gray = np.pad(blurred, ((1, 1), (1, 1), (0, 0)), "edge")
    horizontal_gradient = gray[1:-1, 2:] - gray[1:-1, :-2]
    vertical_gradient = gray[2:, 1:-1] - gray[:-2, 1:-1]
    edges: PixelValues = abs(horizontal_gradient) + abs(vertical_gradient)
    mean_edge_strength = 1 + int(edges.sum(dtype=np.int64)) // edges.size
    threshold = mean_edge_strength * (1 + int(random_bytes[0]) % 2)
    return 255 - 128 * (edges - threshold) // mean_edge_strength


def _convert_to_grayscale(image: PixelValues) -> PixelValues:
    return (image[..., :1] + 2 * image[..., 1:2] + image[..., 2:]) // 4


def _apply_binomial_filter(image: PixelValues) -> PixelValues:
    image = np.pad(image, ((1, 1), (1, 1), (0, 0)), "edge")
    image = image[:-2] + 2 * image[1:-1] + image[2:]
    image = image[:, :-2] + 2 * image[:, 1:-1] + image[:, 2:]
    return (image + 8) // 16


_CORRUPTIONS: tuple[Callable[[PixelValues, PixelValues], PixelValues], ...] = (
    _apply_underexposure,
    _apply_overexposure,
    _apply_haze,
    _apply_tint,
    _add_noise,
    _apply_blur,
    _apply_high_contrast_grayscale,
    _apply_edge_sketch,
)
