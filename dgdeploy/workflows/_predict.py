"""The `predict` workflow: classify image files, video files or a camera's frames."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import groupby
from pathlib import Path

from dgdeploy.array_types import ImageArray, PathLike
from dgdeploy.artifacts.resolve import find_model
from dgdeploy.data.readers.camera import read_camera
from dgdeploy.data.readers.directory import expand_image_paths, get_suffix
from dgdeploy.data.readers.video import VIDEO_SUFFIXES
from dgdeploy.data.readers.video_decode import (
    DecodedFrames,
    FramePosition,
    convert_to_rgb,
    read_video,
)
from dgdeploy.errors import DgdeployError, ImageError
from dgdeploy.runtime.card import ModelCard, read_card
from dgdeploy.runtime.classifier import Classifier
from dgdeploy.runtime.live import drop_stale_frames
from dgdeploy.runtime.postprocess import Prediction

_Result = tuple[Path | FramePosition, Prediction | DgdeployError]


class PredictionStream(Iterator[_Result]):
    """An iterator that classifies images and frames. The model is opened with the first item.

    Attributes:
        card: The model card, whose `classes` name the entries of `Prediction.probabilities`.
        has_frames: Whether the input includes a video file or is a camera.
    """

    def __init__(
        self, card: ModelCard, results: Generator[_Result, None, None], has_frames: bool
    ) -> None:
        self.card = card
        self.has_frames = has_frames
        self._results = results

    def __next__(self) -> _Result:
        return next(self._results)

    def close(self) -> None:
        """Stop classifying, and free the model and the camera."""
        self._results.close()


def predict(
    model: PathLike,
    paths: Iterable[PathLike] = (),
    *,
    camera: int | str | None = None,
    camera_options: Mapping[str, str] | None = None,
    keep_stale: bool = False,
    backend: str | None = None,
    threads: int | None = None,
    bit_depth: int | None = None,
) -> PredictionStream:
    """Classify image files and every frame of video files in order, or a camera's frames.

    Args:
        model: A model file, or a run or bundle directory.
        paths: Image files, video files, and directories to search recursively for images.
        camera: Instead of `paths`: a camera's number or device name, or a live stream's URL.
        camera_options: FFmpeg's options for `camera`, as in `{"video_size": "1280x720"}`.
        keep_stale: Also classify the frames that `camera` produces while the model is busy.
        backend: The backend's name. By default, as for `Classifier`.
        threads: The number of CPU threads for inference. By default, the usable cores.
        bit_depth: The number of significant bits in uint16 images. By default, the card's.

    Returns:
        An iterator of each image's path or frame's `FramePosition`, with its prediction. An
        unreadable or damaged file gives its path and an `ImageError`, after any readable frames.

    Raises:
        DgdeployError: The model or the camera cannot be opened or fails, a directory has no
            images, or the arguments conflict.
    """
    file_paths = list(expand_image_paths(paths))
    if camera is not None and file_paths:
        raise DgdeployError(f"Pass paths or a camera, not both: got {file_paths[0]} and a camera.")
    if camera is None and camera_options:
        raise DgdeployError(f"Camera options need a camera, got {', '.join(camera_options)}.")
    model_path = find_model(model)

    def iter_results() -> Generator[_Result, None, None]:
        with Classifier(model_path, backend, threads, bit_depth=bit_depth) as classifier:
            if camera is None:
                yield from _classify_files(classifier, file_paths)
            elif keep_stale:
                yield from _classify_frames(classifier, read_camera(camera, camera_options or {}))
            else:
                yield from _classify_newest_frames(classifier, camera, camera_options or {})

    has_frames = camera is not None or any(map(_is_video, file_paths))
    return PredictionStream(read_card(model_path), iter_results(), has_frames)


def _is_video(path: Path) -> bool:
    return get_suffix(path.name) in VIDEO_SUFFIXES


def _classify_files(classifier: Classifier, paths: list[Path]) -> Iterator[_Result]:
    for is_video, group in groupby(paths, _is_video):
        group_paths = list(group)
        if not is_video:
            results = classifier.predict_many(group_paths, errors="yield")
            yield from zip(group_paths, results, strict=True)
            continue
        for path in group_paths:
            try:
                yield from _classify_frames(classifier, read_video(path))
            except ImageError as error:
                yield path, error


def _classify_frames(classifier: Classifier, frames: DecodedFrames) -> Iterator[_Result]:
    """Classify every frame, with decoding and inference overlapped."""
    positions: deque[FramePosition] = deque()

    def iter_pixels() -> Iterator[ImageArray]:
        for position, frame in frames:
            positions.append(position)
            yield convert_to_rgb(frame)

    for prediction in classifier.predict_many(iter_pixels()):
        yield positions.popleft(), prediction


def _classify_newest_frames(
    classifier: Classifier, camera: int | str, options: Mapping[str, str]
) -> Iterator[_Result]:
    """Classify the newest frame each time. A dropped frame is never converted to RGB."""
    with closing(drop_stale_frames(read_camera(camera, options), copy=False)) as frames:
        for position, frame in frames:
            yield position, classifier.predict(convert_to_rgb(frame))
