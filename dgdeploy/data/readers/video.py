"""Extraction of a video's frames to JPEG files in the cache directory."""

import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from PIL import Image

from dgdeploy.data.readers.video_decode import convert_to_rgb, decode_frames, open_video_file
from dgdeploy.errors import DgdeployError, ImageError
from dgdeploy.utils.filesystem import compute_file_sha256, get_cache_directory, staging_directory
from dgdeploy.utils.progress import progress_bar

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".ts"}
    | {".wmv", ".flv", ".3gp", ".h264", ".h265", ".mjpeg"}
)
MAX_FRAMES_PER_SECOND = 2
MAX_FRAME_COUNT = 2000
_MICROSECONDS_PER_SECOND = 1_000_000
_JPEG_QUALITY = 95
_MAX_STEM_LENGTH = 40
_FRAME_PATH = re.compile(r"[^/\\]*-(?P<key>[0-9a-f]{16}[/\\]frame-[0-9]+\.jpg)$")


def extract_frames(video: Path) -> list[Path]:
    """Return evenly spaced upright frames of `video`, decoding it unless it is cached.

    Returns:
        Paths that end in `STEM-HASH/frame-NUMBER.jpg`. The video's first frame has the number 0.

    Raises:
        ImageError: `video` cannot be read, or has no frame.
        DgdeployError: PyAV is not installed, or the cache directory cannot be written.
    """
    try:
        content_hash = compute_file_sha256(video)[:16]
    except OSError as error:
        raise ImageError(f"Cannot read {video}: {error.strerror}.") from error
    parent = get_cache_directory() / "video-frames"
    directory = min(parent.glob(f"*-{content_hash}"), default=None)
    if directory is None:
        stem = re.sub(r"\W", "_", video.stem)[:_MAX_STEM_LENGTH]
        directory = parent / f"{stem}-{content_hash}"
        try:
            _write_frames(video, directory)
        except OSError as error:
            if not directory.is_dir():  # otherwise, another process has extracted the same video
                raise DgdeployError(
                    f"Cannot write {directory}: {error.strerror}. "
                    "Set DGDEPLOY_CACHE to another directory."
                ) from error
    return sorted(directory.glob("frame-*.jpg"))


def get_frame_key(path: str) -> str | None:
    """Return `HASH/frame-NUMBER.jpg` if `path` names an extracted frame, or None."""
    match = _FRAME_PATH.search(path)
    return match["key"].replace("\\", "/") if match else None


def shorten_frame_path(path: str) -> str:
    """Return an extracted frame's `path` without the cache directory, and any other unchanged."""
    match = _FRAME_PATH.search(path)
    return match[0] if match else path


def _write_frames(video: Path, directory: Path) -> None:
    with staging_directory(directory.parent) as staging:
        frames_directory = staging / "frames"
        frames_directory.mkdir()
        for frame_number, image in islice(_iter_sampled_frames(video), MAX_FRAME_COUNT):
            image.save(frames_directory / f"frame-{frame_number:07d}.jpg", quality=_JPEG_QUALITY)
        frames_directory.rename(directory)


def _iter_sampled_frames(video: Path) -> Iterator[tuple[int, Image.Image]]:
    """Yield the index and the upright image of the first frame in each sampling interval."""
    last_interval_index = -1
    try:
        with open_video_file(video) as container:
            duration = (container.duration or 0) / _MICROSECONDS_PER_SECOND
            interval = max(1 / MAX_FRAMES_PER_SECOND, duration / MAX_FRAME_COUNT)
            with progress_bar(f"Decoding {video.name}", int(duration / interval) + 1) as advance:
                for position, frame in decode_frames(container, str(video)):
                    interval_index = max(0, int(position.time / interval))
                    if interval_index != last_interval_index:
                        last_interval_index = interval_index
                        yield position.index, Image.fromarray(convert_to_rgb(frame))
                        advance(1)
    except ImageError as error:
        if last_interval_index < 0:
            raise
        logger.warning(str(error))
