"""Small synthetic images, and directories of them."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers.paths import STORED_DIRECTORY

STORED_V1 = STORED_DIRECTORY / "v1"


def make_image(seed, height=32, width=32):
    """Return a smooth random image that is determined by `seed`, an integer or a string."""
    seed = zlib.crc32(seed.encode()) if isinstance(seed, str) else seed
    coarse = np.random.default_rng(seed).integers(20, 236, (6, 6, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def add_noise(pixels, seed, deviation=3):
    """Return `pixels` with Gaussian noise added."""
    noise = np.random.default_rng(seed).normal(0, deviation, pixels.shape)
    return (pixels + noise).round().clip(0, 255).astype(np.uint8)


def save_image(path, pixels=None, **options):
    """Write `pixels` to `path`. By default, write `make_image(path)`."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_image(str(path)) if pixels is None else pixels).save(path, **options)
    return path


def write_images(*directories, count=6):
    """Write `count` distinct images to each directory, and return their paths."""
    return [
        save_image(f"{directory}/{number}.png")
        for directory in directories
        for number in range(count)
    ]


def map_labels_by_path(index):
    """Map each path of `index` to its (class, domain)."""
    return {
        path: (index.classes[label], index.domains[domain])
        for path, label, domain in zip(index.paths, index.label, index.domain, strict=True)
    }
