"""Interleaved timing of every model file in a directory on every installed backend."""

import io
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from PIL import Image

from dgdeploy.array_types import ImageArray
from dgdeploy.artifacts.model_directory import ModelDirectory
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.history import ModelFileStatus, Status, list_file_statuses
from dgdeploy.evaluation.latency import Latency, measure_interleaved
from dgdeploy.evaluation.parity import get_backend_warnings
from dgdeploy.runtime.backends import list_installed_backends
from dgdeploy.runtime.backends.base import Backend
from dgdeploy.runtime.card import ModelCard, Precision
from dgdeploy.runtime.classifier import Classifier
from dgdeploy.runtime.frame import to_frame
from dgdeploy.runtime.pixels import to_pixels

logger = logging.getLogger(__name__)

EncodedImages = Sequence[Path | bytes]

_FRAME_SIZE = (1920, 1080)
_NOISE_SHAPE = (135, 240, 3)  # an eighth of the frame's height and width


class Timing(msgspec.Struct, frozen=True):
    """The latency and verification status of one model file on one backend."""

    model: Path
    precision: Precision
    backend: str
    device: str
    model_alone: Latency
    image_to_label: Latency
    passed: bool
    """Whether the file can ship and was accepted on this backend, so may be recommended."""
    verdict: Status = "unverified"
    """The file's latest verdict on this backend."""
    note: str | None = None
    """Why `passed` is false although `verdict` is not `fail`."""


class _LoadedModel(NamedTuple):
    """A model file that is open on one backend, with the batch to time it on."""

    file_status: ModelFileStatus
    classifier: Classifier
    batch: ImageArray


def rank_files(
    store: ModelDirectory,
    images: EncodedImages,
    seconds: float,
    *,
    backend: str | None = None,
    threads: int | None = None,
    batch_size: int = 1,
    rate: float | None = None,
) -> list[Timing]:
    """Time each model file of `store` on each backend that can run it here.

    Rejected files are skipped. A file that a backend cannot run is skipped with a warning.

    Args:
        store: A run, a bundle or another directory of model files.
        images: The images to classify, as paths or encoded bytes.
        seconds: The duration of each measurement.
        backend: The only backend to use. By default, all installed backends.
        threads: The number of CPU threads per model.
        batch_size: The batch size of the model-only measurement.
        rate: The calls to start per second. By default, calls run back to back.

    Returns:
        The timings, by ascending median image-to-label latency.
    """
    with ExitStack() as exit_stack:
        models = []
        for file_status in list_file_statuses(store):
            if file_status.path.parent != store.directory:
                continue
            batch = make_batch(images, file_status.card, batch_size)
            models.extend(_load_on_backends(file_status, batch, backend, threads, exit_stack))
        if not models:
            return []

        infer_calls = [
            partial(model.classifier.backend_instance.infer, model.batch) for model in models
        ]
        predict_calls = [create_predict_call(model.classifier, images) for model in models]
        infer_latencies = measure_interleaved(
            infer_calls, seconds, batch_size=batch_size, rate=rate
        )
        predict_latencies = measure_interleaved(predict_calls, seconds, rate=rate)
        timings = [
            _build_timing(model, model_alone=infer_latency, image_to_label=predict_latency)
            for model, infer_latency, predict_latency in zip(
                models, infer_latencies, predict_latencies, strict=True
            )
        ]
    return sorted(timings, key=lambda timing: timing.image_to_label.p50)


def _load_on_backends(
    file_status: ModelFileStatus,
    batch: ImageArray,
    requested_backend: str | None,
    threads: int | None,
    exit_stack: ExitStack,
) -> list[_LoadedModel]:
    """Open one file on each backend that runs `batch`. `exit_stack` closes the classifiers."""
    models = []
    for backend in list_installed_backends(file_status.path.suffix, file_status.card.precision):
        if requested_backend is not None and backend != requested_backend:
            continue
        try:
            classifier = exit_stack.enter_context(Classifier(file_status.path, backend, threads))
            classifier.backend_instance.infer(batch)  # a backend may load a graph it cannot run
        except (DgdeployError, RuntimeError) as error:  # such as an engine built for another GPU
            logger.warning(f"{file_status.name} is not timed on {backend}. {error}")
            continue
        models.append(_LoadedModel(file_status, classifier, batch))
    return models


def _build_timing(model: _LoadedModel, *, model_alone: Latency, image_to_label: Latency) -> Timing:
    file_status = model.file_status
    backend = model.classifier.backend_instance
    is_accepted = file_status.is_accepted_on(backend.name, backend.device)
    return Timing(
        model=file_status.path,
        precision=file_status.card.precision,
        backend=backend.name,
        device=backend.device,
        model_alone=model_alone,
        image_to_label=image_to_label,
        passed=is_accepted and not get_backend_warnings(backend),
        verdict=file_status.get_backend_status(backend.name, backend.device),
        note=_get_note(file_status, backend),
    )


def _get_note(file_status: ModelFileStatus, backend: Backend) -> str | None:
    if file_status.get_backend_status(backend.name, backend.device) == "fail":
        return None
    if file_status.status == "fail":
        return f"failed on {', '.join(file_status.failed_backends)}"
    if file_status.is_stale:
        return "lacks the latest calibration"
    if not file_status.can_ship:
        return "changed since it was verified"
    return "needs a GPU to verify" if get_backend_warnings(backend) else None


def create_predict_call(classifier: Classifier, images: EncodedImages) -> Callable[[], object]:
    """Return a function that classifies the next of `images`, cycling through them."""
    image_cycle = cycle(images)
    return lambda: classifier.predict(next(image_cycle))


def make_batch(images: EncodedImages, card: ModelCard, batch_size: int) -> ImageArray:
    """Return `batch_size` inputs for the file with `card`, repeating `images` as needed."""
    if card.frame:  # only one image, because the frames of a batch must have the same size
        arrays = [to_frame(images[0], card.frame, card.pixels)]
    else:
        arrays = [to_pixels(image, card.pixels) for image in images[:batch_size]]
    return np.stack(list(islice(cycle(arrays), batch_size)))


def generate_camera_frame() -> bytes:
    """Return a 1080p JPEG of smooth noise.

    Its file size is similar to a photograph's, which matters because decoding time depends on it.
    """
    noise = np.random.default_rng(0).integers(64, 192, _NOISE_SHAPE, np.uint8)
    frame = Image.fromarray(noise).resize(_FRAME_SIZE, Image.Resampling.BICUBIC)
    buffer = io.BytesIO()
    frame.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
