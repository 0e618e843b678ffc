"""Reading of a local or network camera through FFmpeg."""

import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from dgdeploy.data.readers.video_decode import (
    DecodedFrames,
    FramePosition,
    decode_frames,
    open_container,
)
from dgdeploy.errors import DgdeployError

_TIMEOUT_SECONDS = 10
_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*://)(?:.*@)?(?P<location>[^?]*)", re.DOTALL)


def read_camera(camera: int | str, options: Mapping[str, str]) -> DecodedFrames:
    """Yield a camera's frames, each with the time at which it was read.

    Args:
        camera: A stream's URL, or a device: on Linux its number or path, on macOS its number or
            name, and on Windows its name.
        options: FFmpeg's options for the input, such as `video_size`.

    Raises:
        ImageError: The camera cannot be opened, or stops working.
        DgdeployError: `camera` is a file, or PyAV is not installed.
    """
    camera = str(camera)
    if url_match := _URL.match(camera):
        # The user information and the query may hold a password, so the name omits them.
        source = url_match["scheme"] + url_match["location"]
        url, input_format = camera, None
    elif Path(camera).is_file() and not camera.isdecimal():
        raise DgdeployError(f"camera must be a device or a URL, got the file {camera}.")
    elif sys.platform == "darwin":
        source, url, input_format = f"camera {camera}", camera, "avfoundation"
        options = {"framerate": "30", **options}  # most devices refuse the default of 29.97
    elif sys.platform == "win32":
        source, url, input_format = f"camera {camera}", f"video={camera}", "dshow"
    else:
        url = f"/dev/video{camera}" if camera.isdecimal() else camera
        source, input_format = url, "v4l2"

    start_time = None
    with open_container(url, source, input_format, options, _TIMEOUT_SECONDS) as container:
        for position, frame in decode_frames(container, source, is_live=True):
            # An MJPEG stream has no timestamps: FFmpeg would assume 25 frames per second.
            read_time = time.monotonic()
            if start_time is None:
                start_time = read_time
            yield FramePosition(source, position.index, read_time - start_time), frame
