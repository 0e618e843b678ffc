"""`bench`: a model file's latency, throughput and memory on this machine."""

import math
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import msgspec

from dgdeploy.array_types import ImageArray, PathLike
from dgdeploy.artifacts.model_directory import ModelDirectory
from dgdeploy.artifacts.resolve import find_model
from dgdeploy.data.readers.directory import expand_image_paths
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.benchmark import (
    EncodedImages,
    Timing,
    create_predict_call,
    generate_camera_frame,
    make_batch,
    rank_files,
)
from dgdeploy.evaluation.latency import (
    Latency,
    Percentiles,
    compute_percentiles,
    get_peak_memory,
    measure_latency,
)
from dgdeploy.runtime.backends.tensorrt import STAGES, TensorRTBackend
from dgdeploy.runtime.card import Precision
from dgdeploy.runtime.classifier import Classifier

_MAX_IMAGE_COUNT = 64
_MAX_BATCH_SIZE = 4096
_COMPARISON_TIME_FRACTION = 1 / 3  # of `seconds`, for each measurement in `compared`


class BenchmarkResult(msgspec.Struct, frozen=True):
    """The timings of one model file on one backend and device."""

    model: Path
    precision: Precision
    backend: str
    version: str
    device: str
    cuda_graphs: bool
    batch: int
    images: str
    """A description of the images that `image_to_label` was measured on."""
    model_alone: Latency
    stages: dict[str, Percentiles]
    """For a TensorRT engine: the copy_in, compute and copy_out times, from CUDA events."""
    image_to_label: Latency
    peak_memory: int | None
    """The peak resident set size of the whole process, in bytes."""
    compared: list[Timing] = []
    """For a run or a bundle: each of its files on each backend, fastest first."""
    recommended: Timing | None = None
    """The fastest timing in `compared` whose `passed` is true."""


def bench(
    model: PathLike | None = None,
    *,
    backend: str | None = None,
    threads: int | None = None,
    batch: int = 1,
    images: Iterable[PathLike] = (),
    seconds: float = 3,
    rate: float | None = None,
    cuda_graphs: bool = False,
) -> BenchmarkResult:
    """Time a model's inference, and the whole path from an encoded image to its label.

    Args:
        model: A model file, a run or a bundle. By default, the latest run. For a run or a bundle,
            `model.onnx` is timed, and then every file is compared on every backend.
        backend: The backend's name. By default, the one that `Classifier` selects.
        threads: The number of CPU threads for inference.
        batch: The batch size of the model-only measurement. `image_to_label` uses single images.
        images: Image files or directories to classify. By default, a generated 1080p JPEG.
        seconds: The duration of each measurement.
        rate: The calls to start per second, as a camera would. By default, back to back.
        cuda_graphs: Whether to launch a TensorRT engine's kernels as one CUDA graph.

    Returns:
        The latencies and peak memory and, for a run or a bundle, the comparison of its files.

    Raises:
        DgdeployError: `batch`, `seconds` or `rate` is out of range, the model or an image cannot
            be read, or `backend` cannot run the model.
    """
    _validate_arguments(batch, seconds, rate)
    model_path = find_model(model)
    image_paths = list(islice(expand_image_paths(images), _MAX_IMAGE_COUNT))
    encoded_images: EncodedImages = image_paths or [generate_camera_frame()]
    with Classifier(model_path, backend, threads, cuda_graphs=cuda_graphs) as classifier:
        backend_instance = classifier.backend_instance
        pixels = make_batch(encoded_images, classifier.card, batch)
        model_alone = measure_latency(
            lambda: backend_instance.infer(pixels), seconds, batch_size=batch, rate=rate
        )
        stages = {}
        if isinstance(backend_instance, TensorRTBackend):
            stages = _measure_stages(backend_instance, pixels, seconds, rate)
        predict_call = create_predict_call(classifier, encoded_images)
        image_to_label = measure_latency(predict_call, seconds, rate=rate)
    peak_memory = get_peak_memory()  # before the other model files are loaded

    timings = []
    if model is None or Path(model).is_dir():
        timings = rank_files(
            ModelDirectory(model_path.parent),
            encoded_images,
            _COMPARISON_TIME_FRACTION * seconds,
            backend=backend,
            threads=threads,
            batch_size=batch,
            rate=rate,
        )
    return BenchmarkResult(
        model=model_path,
        precision=backend_instance.card.precision,
        backend=backend_instance.name,
        version=backend_instance.version,
        device=backend_instance.device,
        cuda_graphs=cuda_graphs,
        batch=batch,
        images=f"{len(image_paths)} of your images" if image_paths else "a generated 1080p JPEG",
        model_alone=model_alone,
        stages=stages,
        image_to_label=image_to_label,
        peak_memory=peak_memory,
        compared=timings,
        recommended=next((timing for timing in timings if timing.passed), None),
    )


def _validate_arguments(batch: int, seconds: float, rate: float | None) -> None:
    if not 1 <= batch <= _MAX_BATCH_SIZE:
        raise DgdeployError(f"batch must be from 1 to {_MAX_BATCH_SIZE}, got {batch}.")
    if not 0 < seconds < math.inf:
        raise DgdeployError(f"seconds must be finite and greater than 0, got {seconds}.")
    if rate is not None and (rate <= 0 or math.isnan(rate)):
        raise DgdeployError(f"rate must be greater than 0, got {rate}.")


def _measure_stages(
    backend: TensorRTBackend, pixels: ImageArray, seconds: float, rate: float | None
) -> dict[str, Percentiles]:
    """Time each stage in a separate pass, because recording CUDA events adds latency."""
    samples: list[dict[str, float]] = []
    latency = measure_latency(
        lambda: samples.append(backend.time_stages(pixels)), seconds, rate=rate
    )
    timed_samples = samples[-latency.call_count :]  # without the warm-up
    return {
        stage: compute_percentiles([sample[stage] for sample in timed_samples]) for stage in STAGES
    }
