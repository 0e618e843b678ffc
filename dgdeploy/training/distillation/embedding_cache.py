"""A teacher's embeddings, cached on disk by teacher, preprocessing and file hash.

Each teacher and preprocessing has a directory of immutable shards. A shard is an `.npz` file with
the file hashes and embeddings of up to `SHARD_SIZE` images.
"""

import hashlib
import logging
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock

from dgdeploy.array_types import FloatArray, HashArray, IndexArray
from dgdeploy.errors import DgdeployError
from dgdeploy.training.distillation.teacher import TeacherModel
from dgdeploy.training.image_cache import ImageCache, to_float_nchw
from dgdeploy.utils.filesystem import atomic_write_path, get_cache_directory, remove_partials
from dgdeploy.utils.progress import progress_bar

logger = logging.getLogger(__name__)

SHARD_SIZE = 256
_BATCH_SIZE = 16


def compute_embeddings(teacher: TeacherModel, images: ImageCache) -> FloatArray:
    """Return the teacher's features for each image, computing only those that are not cached.

    Apart from the result, only one shard is in memory, and a kill loses only that shard.
    Processes with the same teacher and preprocessing wait for each other and share the results.

    Args:
        teacher: The model. Its device type and precision are part of the cache key.
        images: The images. `ImageCache(index, preprocess_config)` keeps none of them in memory.

    Returns:
        A float32 array of shape (image count, `teacher.feature_count`), not normalized.

    Raises:
        DgdeployError: If an image cannot be read, or the cache directory cannot be written.
    """
    hashes, first_indices, inverse = np.unique(
        images.index.file_hash, return_index=True, return_inverse=True
    )
    embeddings = np.empty((len(hashes), teacher.feature_count), np.float32)
    directory = _get_shard_directory(teacher, images)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / ".lock").acquire()
    except OSError as error:
        raise DgdeployError(
            f"Cannot write {directory}: {error.strerror}. Set DGDEPLOY_CACHE to another directory."
        ) from error
    with lock:
        remove_partials(directory, older_than=0)
        missing = _load_shards(directory, hashes, embeddings)
        missing = missing[np.argsort(first_indices[missing])]  # read files in the index's order
        with progress_bar("Computing teacher embeddings", len(missing)) as advance:
            for shard in _split_indices(missing, SHARD_SIZE):
                for batch in _split_indices(shard, _BATCH_SIZE):
                    pixels = images[first_indices[batch]].to(teacher.device_context.device)
                    features = teacher.compute_features(to_float_nchw(pixels))
                    embeddings[batch] = features.cpu().numpy()
                    advance(len(batch))
                _save_shard(directory, hashes[shard], embeddings[shard])
    return embeddings[inverse]


def _get_shard_directory(teacher: TeacherModel, images: ImageCache) -> Path:
    context = teacher.device_context
    key = (
        f"{teacher.describe_identity()} {context.device.type} {context.precision} "
        f"{images.preprocess_config!r}"
    )
    return get_cache_directory() / "embeddings" / hashlib.sha256(key.encode()).hexdigest()[:32]


def _load_shards(directory: Path, sorted_hashes: HashArray, embeddings: FloatArray) -> IndexArray:
    """Copy cached rows into `embeddings`, and return the indices of the rows that are missing."""
    is_missing = np.ones(len(sorted_hashes), bool)
    for path in sorted(directory.glob("[!.]*.npz")):
        if not is_missing.any():
            break
        try:
            with path.open("rb") as file, np.load(file) as shard:
                shard_hashes = shard["file_hashes"]
                indices = np.searchsorted(sorted_hashes, shard_hashes) % len(sorted_hashes)
                is_requested = sorted_hashes[indices] == shard_hashes
                if is_requested.any():
                    embeddings[indices[is_requested]] = shard["embeddings"][is_requested]
                    is_missing[indices[is_requested]] = False
        except (BadZipFile, EOFError, KeyError, ValueError):
            logger.warning(f"{path} is damaged, so its embeddings are computed again.")
            path.unlink()
    return np.flatnonzero(is_missing)


def _save_shard(directory: Path, hashes: HashArray, embeddings: FloatArray) -> None:
    name = hashlib.sha256(hashes.tobytes()).hexdigest()[:32]
    with atomic_write_path(directory / f"{name}.npz") as temp_path:
        np.savez(temp_path, file_hashes=hashes, embeddings=embeddings)


def _split_indices(indices: IndexArray, size: int) -> list[IndexArray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
