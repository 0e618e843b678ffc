"""The workloads of `inference.py`. Each function measures one library, in a worker process."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import peers  # noqa: F401 (it turns telemetry off)
from PIL import Image

ROUND_SECONDS = 0.3
DIRECTORY_IMAGE_COUNT = 1000
PHOTO_COUNT = 12
SMALL_JPEG = "227 px JPEG"
HD_JPEG = "1080p JPEG"
LARGE_JPEG = "12-megapixel JPEG"
JPEG_SIZES = {SMALL_JPEG: (227, 227), HD_JPEG: (1920, 1080), LARGE_JPEG: (4000, 3000)}
OPENCV_FRAME = "1080p frame from OpenCV"
NUMPY_FRAME = "1080p frame, without OpenCV loaded"
IMAGE_DIRECTORY = f"A directory of {DIRECTORY_IMAGE_COUNT:,} 1080p JPEGs"
MODEL_ONLY = "Model alone"
# Code that classifies `image` with `model`, run in a new interpreter.
STARTUP_SCRIPTS = {
    "dgdeploy": "from dgdeploy import Classifier; Classifier(model, 'cpu').predict(image).label",
    "peer": "import peers; from ultralytics import YOLO; "
    "YOLO(model, task='classify')(image)[0].probs.top1",
}


class Implementation(NamedTuple):
    predict_image: Callable[[Any], object]
    predict_directory: Callable[[Path], Iterable[object]]
    infer_model: Callable[[], object]


@cache
def load_implementation(library: str, model: Path) -> Implementation:
    if library == "peer":
        import openvino
        from ultralytics import YOLO

        yolo = partial(YOLO(model, task="classify"), verbose=False)
        compiled_model = openvino.compile_model(
            model / "peer.xml", "CPU", {"PERFORMANCE_HINT": "LATENCY"}
        )
        return Implementation(
            lambda image: yolo(image)[0].probs.top1,
            lambda directory: (result.probs.top1 for result in yolo(directory, stream=True)),
            partial(compiled_model, np.zeros((1, 3, 224, 224), np.float32)),
        )
    from dgdeploy import Classifier
    from dgdeploy.runtime.backends import list_installed_backends

    backend = list_installed_backends(".onnx", "int8")[0]  # overrides the card's preference
    classifier = Classifier(model, backend)
    pixels = np.zeros((1, classifier.card.pixels.height, classifier.card.pixels.width, 3), np.uint8)
    return Implementation(
        lambda image: classifier.predict(image, channels="bgr").label,
        lambda directory: (
            prediction.label for prediction in classifier.predict_many(sorted(directory.iterdir()))
        ),
        partial(classifier.backend_instance.infer, pixels),
    )


def measure_workload(library: str, model: Path, workload: str, directory: Path) -> float:
    """Return the milliseconds per image: the mean over photos of each one's median."""
    predict_image, predict_directory, infer_model = load_implementation(library, model)
    if workload == IMAGE_DIRECTORY:
        start_time = time.perf_counter()
        count = sum(1 for _ in predict_directory(directory / "many"))
        return 1000 * (time.perf_counter() - start_time) / count
    inputs: list[Any] = sorted(
        (directory / (workload if workload in JPEG_SIZES else HD_JPEG)).iterdir()
    )
    if workload == OPENCV_FRAME:
        import cv2

        inputs = [cv2.imread(str(file)) for file in inputs]
    elif workload == NUMPY_FRAME:
        inputs = [np.asarray(Image.open(file))[..., ::-1].copy() for file in inputs]
    calls = [
        infer_model if workload == MODEL_ONLY else partial(predict_image, image) for image in inputs
    ]
    calls[0]()
    call_durations: list[list[float]] = [[] for _ in calls]
    end_time = time.perf_counter() + ROUND_SECONDS
    while time.perf_counter() < end_time:
        for call, durations_ms in zip(calls, call_durations, strict=True):
            start_time = time.perf_counter()
            call()
            durations_ms.append(1000 * (time.perf_counter() - start_time))
    return float(np.mean([median(durations_ms) for durations_ms in call_durations]))


def measure_startup(library: str, model: Path, image: Path) -> tuple[float, float]:
    """Return the milliseconds from process start to the first label, and the peak memory in MiB."""
    peak_memory_code = "open('/proc/self/status').read().split('VmHWM:')[1].split()[0]"
    code = f"import sys; model, image = sys.argv[1:]; {STARTUP_SCRIPTS[library]}; "
    code += f"print({peak_memory_code}, flush=True)"
    command = [sys.executable, "-c", code, str(model), str(image)]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parent) as process:
        assert process.stdout
        kilobytes = int(process.stdout.readline().split()[-1])
        return 1000 * (time.perf_counter() - start_time), kilobytes / 1024


def measure_cpu_utilization(model: Path, backend: str) -> float:
    """Return the fraction of one core that classifying 5 frames per second uses."""
    from dgdeploy import Classifier

    classifier = Classifier(model, backend)
    frame = np.zeros((1080, 1920, 3), np.uint8)
    classifier.predict(frame)
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    for _ in range(10):
        classifier.predict(frame)
        time.sleep(0.2)
    return (time.process_time() - start_cpu_time) / (time.perf_counter() - start_time)


def list_convolution_kernels(model: Path) -> list[str]:
    """Return the names of the kernels that OpenVINO selects, which include the instruction set."""
    import openvino

    network = openvino.Core().read_model(model / "peer.xml" if model.is_dir() else model)
    network.reshape([1, *network.input().partial_shape[1:]])
    kernels = set()
    for operation in openvino.compile_model(network, "CPU").get_runtime_model().get_ops():
        properties = operation.get_rt_info()
        if properties["layerType"].astype(str) == "Convolution":
            kernels.add(properties["primitiveType"].astype(str))
    return sorted(kernels)


def save_photos(photos: Path, directory: Path) -> None:
    """Write JPEGs of quality 90 at each size, and a directory of links to the 1080p ones."""
    from dgdeploy.data.readers.directory import find_images

    for index, photo in zip(range(PHOTO_COUNT), find_images(photos), strict=False):
        image = Image.open(photo).convert("RGB")
        for name, size in JPEG_SIZES.items():
            (directory / name).mkdir(exist_ok=True)
            image.resize(size).save(directory / name / f"{index}.jpg", quality=90)
    (directory / "many").mkdir()
    for index, file in zip(range(DIRECTORY_IMAGE_COUNT), cycle((directory / HD_JPEG).iterdir())):
        (directory / "many" / f"{index}.jpg").hardlink_to(file)
