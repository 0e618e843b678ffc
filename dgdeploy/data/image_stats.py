"""A single pass over all images that collects the statistics used by splits and checks."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dgdeploy.data.index import Sample, compute_hash64
from dgdeploy.data.issues import IssueCollector
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import escape_filename
from dgdeploy.runtime.concurrency import iter_batches, map_inline_while_fast, ordered_map
from dgdeploy.runtime.image_decode import convert_frame, read_frame
from dgdeploy.runtime.pixels import Region
from dgdeploy.runtime.system_info import count_usable_cores
from dgdeploy.utils.filesystem import compute_file_sha256
from dgdeploy.utils.progress import track_progress

THUMBNAIL_SIZE = 8
IMAGE_STATS_DTYPE = np.dtype(
    [
        ("file_hash", np.uint64),
        ("pixel_hash", np.uint64),  # unaffected by metadata edits and lossless re-encoding
        ("shape", np.uint32, 2),  # (0, 0) if it cannot be read
        ("bit_depth", np.uint8),  # bits in use if 16-bit with no declared depth, else 0
        ("thumbnail", np.uint8, THUMBNAIL_SIZE**2),  # of the region, in grayscale
    ]
)
_MIN_DECODE_SIZE = (64, 64)  # affects a JPEG's pixel hash, and therefore every split
_MAX_CHUNK_SIZE = 16
_MIN_CHUNKS_PER_CORE = 4


def scan_images(
    root: Path, samples: Sequence[Sample], region: Region | None, issues: IssueCollector
) -> NDArray[Any]:
    """Return one `IMAGE_STATS_DTYPE` record per sample. Unreadable files go to `issues`."""

    def scan_sample(sample: Sample) -> tuple[object, ...] | DgdeployError:
        return _scan_image(root / sample.path, region)

    def scan_chunk(chunk: list[Sample]) -> list[tuple[object, ...] | DgdeployError]:
        return [scan_sample(sample) for sample in chunk]

    chunk_size = len(samples) // (_MIN_CHUNKS_PER_CORE * count_usable_cores())
    remaining_samples = iter(samples)
    chunks = iter_batches(remaining_samples, max(1, min(_MAX_CHUNK_SIZE, chunk_size)))
    results = chain(
        map_inline_while_fast(scan_sample, remaining_samples),
        chain.from_iterable(ordered_map(scan_chunk, chunks)),
    )
    image_stats = np.zeros(len(samples), IMAGE_STATS_DTYPE)
    for sample_index, result in enumerate(track_progress(results, "Reading images", len(samples))):
        if isinstance(result, DgdeployError):
            issues.add_error("These files cannot be read. Replace or remove them:", [str(result)])
        else:
            image_stats[sample_index] = result
    return image_stats


def _scan_image(path: Path, region: Region | None) -> tuple[object, ...] | DgdeployError:
    if escape_filename(str(path)) != str(path):
        return DgdeployError(f"The name of {path} is not UTF-8, so a run cannot store it.")
    try:
        frame = read_frame(path, _MIN_DECODE_SIZE)
    except DgdeployError as error:
        return error
    pixel_values = frame.pixel_values
    bit_depth = 0
    if pixel_values.itemsize == 2 and frame.bit_depth is None:
        max_value = int(np.atleast_3d(pixel_values)[..., :3].max())
        # Sensors have an even number of bits, and a dim frame may leave the top one unused.
        bit_depth = max(8, (max_value.bit_length() + 1) // 2 * 2)
    gray = Image.fromarray(convert_frame(frame, bit_depth or 16)).convert("L")
    box = np.multiply(region or (0, 0, 1, 1), gray.size * 2).tolist()
    thumbnail = gray.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.HAMMING, box)
    pixel_hash = compute_hash64(np.ascontiguousarray(pixel_values).data)
    return (
        int(compute_file_sha256(path)[:16], 16),
        pixel_hash,
        frame.shape,
        bit_depth,
        np.asarray(thumbnail).ravel(),
    )
