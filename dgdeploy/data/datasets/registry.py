"""Built-in datasets: downloaded once, verified by SHA-256, and unpacked into the cache."""

import io
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from PIL import Image

from dgdeploy.errors import DgdeployError, require_extra
from dgdeploy.formatting import summarize_error
from dgdeploy.utils.filesystem import compute_file_sha256, get_cache_directory, staging_directory
from dgdeploy.utils.progress import track_progress

logger = logging.getLogger(__name__)

FileIterator = Iterator[tuple[str, bytes]]

_HUB_URL = "https://huggingface.co"


@dataclass(frozen=True)
class DatasetSource:
    """A dataset's archive, and the function that yields its (path, content) pairs."""

    url: str
    size: int
    sha256: str
    image_count: int
    unpack: Callable[[Path], FileIterator]


def _unpack_pacs(archive: Path) -> FileIterator:
    """Yield files in the layout `domain/class`. Li, Yang, Song and Hospedales, ICCV 2017."""
    with require_extra("train"):
        from pyarrow import parquet

    classes = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
    batches = parquet.ParquetFile(archive).iter_batches(256)
    for image_number, record in enumerate(
        record for batch in batches for record in batch.to_pylist()
    ):
        content = record["image"]["bytes"]
        suffix = "png" if content.startswith(b"\x89PNG") else "jpg"
        yield f"{record['domain']}/{classes[record['label']]}/{image_number:04}.{suffix}", content


def _unpack_colored_mnist(archive: Path) -> FileIterator:
    """Yield files in the layout `domain/class/context`.

    MNIST (LeCun and Cortes), colored as in Arjovsky et al., 2019. The class is whether the digit
    is below 5, with 25% label noise. The domain's name gives the percentage of images whose color
    agrees with the class.
    """
    with np.load(archive) as mnist:
        images = np.concatenate([mnist["x_train"], mnist["x_test"]])[:, ::2, ::2]
        digits = np.concatenate([mnist["y_train"], mnist["y_test"]])
    generator = np.random.RandomState(0)  # unlike Generator, its stream is frozen across releases
    for image_number, (image, digit) in enumerate(zip(images, digits, strict=True)):
        agreement = (80, 90, 10)[image_number % 3]
        is_low = (digit < 5) ^ (generator.rand() < 0.25)
        is_red = is_low ^ (generator.rand() >= agreement / 100)
        pixels = np.zeros((*image.shape, 3), np.uint8)
        pixels[..., 0 if is_red else 1] = image
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG")
        directory = f"agree{agreement}/{'low' if is_low else 'high'}/{'red' if is_red else 'green'}"
        yield f"{directory}/{image_number:05}.png", file.getvalue()


DATASET_REGISTRY = {
    "pacs": DatasetSource(
        f"{_HUB_URL}/datasets/flwrlabs/pacs/resolve/"
        "394113073258ead631f617d2e13bb377c0715c4b/data/train-00000-of-00001.parquet",
        191_395_900,
        "4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5",
        9_991,
        _unpack_pacs,
    ),
    "colored_mnist": DatasetSource(
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz",
        11_490_434,
        "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1",
        70_000,
        _unpack_colored_mnist,
    ),
}


def download_dataset(name: str, archive: Path | None = None) -> Path:
    """Return the cache directory of dataset `name`, unpacking it on first use.

    Args:
        name: A key of `DATASET_REGISTRY`.
        archive: A local archive to use instead of downloading.

    Raises:
        DgdeployError: The download failed, or the archive is invalid.
    """
    directory = get_cache_directory() / name
    if archive:
        directory = directory.with_name(f"{name}-{compute_file_sha256(archive)[:12]}")
    if directory.is_dir():
        return directory
    source = DATASET_REGISTRY[name]
    with staging_directory(directory.parent) as temp_path:
        archive = archive or _download_archive(name, Path(temp_path) / "archive")
        image_directory = Path(temp_path).resolve() / "images"
        try:
            for path, content in track_progress(
                source.unpack(archive), f"Unpacking {name}", source.image_count
            ):
                file = (image_directory / path).resolve()
                if not file.is_relative_to(image_directory):
                    raise ValueError(f"the path {path} is outside the dataset")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
        except (ValueError, LookupError, EOFError, BadZipFile) as error:
            raise DgdeployError(
                f"{archive} is not the archive of {name} ({error}). Get it from {source.url}."
            ) from error
        if not directory.is_dir():  # another process may have finished first
            image_directory.rename(directory)
    return directory


def _download_archive(name: str, archive: Path) -> Path:
    """Download dataset `name` to `archive`. The Hub client resumes interrupted transfers."""
    with require_extra("train"):
        from huggingface_hub import constants
        from huggingface_hub.file_download import http_get

    source = DATASET_REGISTRY[name]
    url = source.url.replace(_HUB_URL, constants.ENDPOINT)  # HF_ENDPOINT names a mirror
    hint = "Try again, or pass a copy on disk with --data."
    logger.info(f"Downloading {name} ({source.size / 1e6:.0f} MB) into {get_cache_directory()}")
    try:
        with archive.open("wb") as file:
            http_get(url, file, displayed_filename=name)
    except Exception as error:  # the client's and the transport's errors share no base class
        cause = summarize_error(error)
        raise DgdeployError(
            f"Cannot download {url} to {get_cache_directory()}: {cause}. {hint}"
        ) from error
    if compute_file_sha256(archive) != source.sha256:
        raise DgdeployError(f"The download from {url} has the wrong checksum. {hint}")
    return archive
