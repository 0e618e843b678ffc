"""Decoding of video files and streams with PyAV, which is imported on first use."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from dgdeploy.array_types import ImageArray
from dgdeploy.errors import ImageError, require_extra
from dgdeploy.formatting import format_count

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from av import VideoFrame
    from av.container import InputContainer

_DEFAULT_FRAME_RATE = 25


@dataclass(frozen=True)
class FramePosition:
    """Identifies one frame of a video file or a camera."""

    source: str
    """The file's path, or the camera's name."""
    index: int
    """The number of earlier frames, including dropped and damaged ones."""
    time: float
    """The seconds since the start of the file, or since the camera's first frame."""


DecodedFrames = Generator[tuple[FramePosition, "VideoFrame"], None, None]


def read_video(path: Path) -> DecodedFrames:
    """Yield every frame of the video file at `path`. It raises what `decode_frames` raises."""
    with open_video_file(path) as container:
        yield from decode_frames(container, str(path))


def open_video_file(path: Path) -> "AbstractContextManager[InputContainer]":
    """Open the video file at `path`, as `open_container` does."""
    # FFmpeg would read a relative name with a colon as a URL.
    return open_container(str(path.resolve()), str(path))


@contextmanager
def open_container(
    url: str,
    source: str,
    input_format: str | None = None,
    options: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> Iterator["InputContainer"]:
    """Open an FFmpeg input, and convert FFmpeg's errors within the block to `ImageError`.

    Args:
        url: A path, a URL or a device, as FFmpeg takes it.
        source: The input's name in error messages.
        input_format: FFmpeg's name of the demuxer or device type. By default, it is detected.
        options: FFmpeg's options for the input.
        timeout: The seconds to wait for a network stream's data.

    Raises:
        ImageError: The input cannot be opened or read.
        DgdeployError: PyAV is not installed.
    """
    with require_extra("video"):
        import av

    try:
        with av.open(
            url, "r", format=input_format, container_options=dict(options or {}), timeout=timeout
        ) as container:
            yield container
    except av.ExitError as error:  # FFmpeg's error for an interrupted read
        raise ImageError(f"Cannot read {source}: no data for {timeout} seconds.") from error
    except av.FFmpegError as error:
        raise ImageError(f"Cannot read {source}: {error.strerror}.") from error


def decode_frames(container: "InputContainer", source: str, is_live: bool = False) -> DecodedFrames:
    """Yield the frames of the first video stream, and continue after a damaged packet.

    Args:
        container: The open input.
        source: The input's name.
        is_live: Whether damaged packets are expected, as they are from a camera.

    Raises:
        ImageError: There is no frame. Or, after the last frame, a file had damaged packets.
    """
    import av

    if not container.streams.video:
        raise ImageError(f"Cannot read {source}: it has no video frames.")
    stream = container.streams.video[0]
    frame_rate = float(stream.guessed_rate or _DEFAULT_FRAME_RATE)
    start_time = (container.start_time or 0) / av.time_base
    index = 0
    has_frame = False
    damaged_count = 0
    first_damaged_index = 0
    for packet in container.demux(stream):
        is_damaged = packet.is_corrupt
        if not damaged_count:
            first_damaged_index = index
        try:
            frames = packet.decode()
        except av.FFmpegError:
            frames = []
            is_damaged = True
            index += 1
        damaged_count += is_damaged
        for frame in frames:
            timestamp = frame.time  # None in a raw stream
            time = index / frame_rate if timestamp is None else timestamp - start_time
            yield FramePosition(source, index, time), frame
            has_frame = True
            index += 1
    if not has_frame:
        raise ImageError(f"Cannot read {source}: it has no video frames.")
    if damaged_count and not is_live:
        raise ImageError(
            f"{source} has {format_count(damaged_count, 'damaged packet')}, the first near frame "
            f"{first_damaged_index}. Frames from there on may be missing or distorted."
        )


def convert_to_rgb(frame: "VideoFrame") -> ImageArray:
    """Return `frame` as an upright uint8 RGB array."""
    if frame.rotation:
        # PyAV and Pillow both measure the angle counterclockwise.
        return np.asarray(frame.to_image().rotate(frame.rotation, expand=True))
    return cast(ImageArray, frame.to_ndarray(format="rgb24"))
