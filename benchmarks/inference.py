"""Compare image-to-label latency with Ultralytics on OpenVINO int8, interleaved in one run.

    python benchmarks/inference.py PHOTOS [--model INT8] [--default-model INT8] [--shrunk INT8]
                                          [--avx2] [--rounds 7]

PHOTOS is a directory of large photographs, which are re-encoded at each size. The peer runs
ResNet-18 at 224 px, in its own process. The first table runs the same network in dgdeploy. Its
latency does not depend on the weights, so without --model one is trained briefly on generated
images. Each other model gets its own table. Exits with 1 if a target is missed. Linux only.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import peers
from bytecode import compile_package
from inference_workloads import (
    HD_JPEG,
    IMAGE_DIRECTORY,
    LARGE_JPEG,
    MODEL_ONLY,
    NUMPY_FRAME,
    OPENCV_FRAME,
    SMALL_JPEG,
    list_convolution_kernels,
    measure_cpu_utilization,
    measure_startup,
    measure_workload,
    save_photos,
)
from instruction_set import VNNI_INSTRUCTION_SETS, get_instruction_set, limit_to_avx2

from dgdeploy.runtime.card import read_card
from dgdeploy.runtime.system_info import count_usable_cores, get_cpu_name

MAX_DIRECTORY_ROUND_COUNT = 2
MAX_STARTUP_ROUND_COUNT = 3
MAX_CPU_UTILIZATION = 0.2
PEER_CLASS_COUNT = 7
STARTUP_TIME = "Start to first label, `cpu` backend"
STARTUP_MEMORY = "Peak memory at first label, MiB"
LATENCY_WORKLOADS = [SMALL_JPEG, HD_JPEG, LARGE_JPEG, OPENCV_FRAME, NUMPY_FRAME, MODEL_ONLY]
Measurements = dict[tuple[str, str], list[float]]  # by workload and model name


class Comparison(NamedTuple):
    """One table. A target is the minimum ratio of the baseline's time to the model's."""

    title: str
    model_name: str
    baseline_name: str
    workloads: list[str]
    targets: dict[str, float]
    vnni_targets: dict[str, float]
    """These take precedence with VNNI, where the model is a smaller part of the time."""


COMPARISONS = [
    Comparison(
        title="The same network",
        model_name="ResNet-18",
        baseline_name="Peer",
        workloads=[*LATENCY_WORKLOADS, IMAGE_DIRECTORY, STARTUP_TIME, STARTUP_MEMORY],
        targets={
            HD_JPEG: 2,
            LARGE_JPEG: 4,
            OPENCV_FRAME: 2,
            NUMPY_FRAME: 2,
            MODEL_ONLY: 1 / 1.1,
            STARTUP_TIME: 10,
            STARTUP_MEMORY: 5,
        },
        vnni_targets={SMALL_JPEG: 1.25, OPENCV_FRAME: 3, NUMPY_FRAME: 3, IMAGE_DIRECTORY: 2.5},
    ),
    Comparison(
        title="The default model against the peer's ResNet-18",
        model_name="Default",
        baseline_name="Peer",
        workloads=[*LATENCY_WORKLOADS, IMAGE_DIRECTORY],
        targets={SMALL_JPEG: 3, HD_JPEG: 3, OPENCV_FRAME: 4, NUMPY_FRAME: 4},
        vnni_targets={},
    ),
    Comparison(
        title="After `shrink`, against the peer's ResNet-18",
        model_name="Shrunk",
        baseline_name="Peer",
        workloads=[SMALL_JPEG],
        targets={},
        vnni_targets={SMALL_JPEG: 2.5},
    ),
    Comparison(
        title="After `shrink`, against its parent",
        model_name="Shrunk",
        baseline_name="ResNet-18",
        workloads=[MODEL_ONLY],
        targets={MODEL_ONLY: 2},
        vnni_targets={},
    ),
]


def train_minimal_model(directory: Path) -> Path:
    from dgdeploy import workflows
    from dgdeploy.config.loader import load_recipe
    from dgdeploy.config.schema import DataConfig, Recipe
    from dgdeploy.data.datasets.synthetic import write_shapes
    from dgdeploy.training.runner import train_split

    images = directory / "images"
    write_shapes(images, images_per_class=3)
    overrides = [f"model.backbone={peers.BACKBONE}", "method.name=erm", "train.epochs=1"]
    recipe = load_recipe(Recipe(DataConfig(str(images))), overrides)
    run = train_split(recipe, None, directory / "run", resume=False, latest=False)
    # At this tolerance no layer stays in float, as with a well-trained model.
    workflows.export(run, int8=True, plan=False, tolerance=0.99)
    return run.model("int8")


def create_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def get_library(model_name: str) -> str:
    return "peer" if model_name == "Peer" else "dgdeploy"


def list_model_names(workload: str, models: dict[str, Path]) -> list[str]:
    """Return the keys of `models` that a comparison needs on `workload`."""
    required_names = set()
    for comparison in COMPARISONS:
        if workload in comparison.workloads:
            required_names |= {comparison.model_name, comparison.baseline_name}
    return [name for name in models if name in required_names]


def measure_models(models: dict[str, Path], directory: Path, round_count: int) -> Measurements:
    """Measure every workload, alternating between the models within each round."""
    results: Measurements = defaultdict(list)
    workloads = LATENCY_WORKLOADS * round_count
    workloads += [IMAGE_DIRECTORY] * min(round_count, MAX_DIRECTORY_ROUND_COUNT)
    workers: dict[tuple[str, bool], ProcessPoolExecutor] = defaultdict(create_worker)
    for workload in workloads:
        for name in list_model_names(workload, models):
            library = get_library(name)
            # A separate worker keeps OpenCV out of dgdeploy's other measurements.
            worker = workers[library, library == "peer" or workload == OPENCV_FRAME]
            future = worker.submit(measure_workload, library, models[name], workload, directory)
            results[workload, name].append(future.result())
    for worker in workers.values():
        worker.shutdown()

    for _ in range(min(round_count, MAX_STARTUP_ROUND_COUNT)):
        for name in list_model_names(STARTUP_TIME, models):
            startup_ms, memory_mib = measure_startup(
                get_library(name), models[name].resolve(), directory / "many" / "0.jpg"
            )
            results[STARTUP_TIME, name].append(startup_ms)
            results[STARTUP_MEMORY, name].append(memory_mib)
    return results


def print_comparison(comparison: Comparison, results: Measurements, instruction_set: str) -> bool:
    """Print the table of `comparison`, and return whether it meets every target."""
    targets = comparison.targets
    if instruction_set in VNNI_INSTRUCTION_SETS:
        targets = targets | comparison.vnni_targets
    print(f"\n### {comparison.title}\n")
    print(
        f"| Workload, in ms | Instruction set | dgdeploy | {comparison.baseline_name} | Ratio "
        "| Target |\n|---|---|---:|---:|---:|---|"
    )
    meets_targets = True
    for workload in comparison.workloads:
        values = results[workload, comparison.model_name]
        baseline_values = results[workload, comparison.baseline_name]
        target = targets.get(workload)
        target_cell = f"{target:.3g}x" if target else ""
        baseline_cells = ["", ""]
        if baseline_values:
            ratio = median(np.divide(baseline_values, values))
            baseline_cells = [f"{median(baseline_values):.2f}", f"{ratio:.2f}x"]
            if target and ratio < target:
                meets_targets = False
                target_cell += ", missed"
        # The startup rows use ONNX Runtime, which cannot be limited to AVX2.
        is_startup = workload in (STARTUP_TIME, STARTUP_MEMORY)
        instruction_set_cell = get_instruction_set() if is_startup else instruction_set
        cells = [workload, instruction_set_cell, f"{median(values):.2f}", *baseline_cells]
        print(f"| {' | '.join(cells)} | {target_cell} |")
    return meets_targets


def print_models(models: dict[str, Path]) -> None:
    """Print each model's network, and its kernels, which show the instruction set in use."""
    print(f"{get_cpu_name()} with {get_instruction_set()}, {count_usable_cores()} usable cores\n")
    has_openvino = peers.are_installed("openvino")
    with create_worker() as worker:
        for name, model in models.items():
            description = f"Ultralytics, {peers.BACKBONE} at 224x224"
            if get_library(name) == "dgdeploy":
                card = read_card(model)
                size = f"{card.pixels.width}x{card.pixels.height}"
                description = f"dgdeploy, {card.provenance.backbone} at {size}, {card.precision}"
            if has_openvino:
                kernels = worker.submit(list_convolution_kernels, model).result()
                description += f". OpenVINO's kernels: {', '.join(kernels)}"
            print(f"- {name}: {description}", flush=True)


def print_cpu_utilization(model: Path) -> bool:
    """Print each backend's CPU utilization, and return whether all are within the target."""
    backends = ["cpu", "openvino"] if peers.are_installed("openvino") else ["cpu"]
    utilizations = []
    print()
    with create_worker() as worker:
        for backend in backends:
            utilization = worker.submit(measure_cpu_utilization, model, backend).result()
            print(f"At 5 frames per second, `{backend}` uses {utilization:.0%} of one core.")
            utilizations.append(utilization)
    return max(utilizations) <= MAX_CPU_UTILIZATION


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", type=Path, help="an int8 ResNet-18 at 224 px")
    parser.add_argument("--default-model", type=Path, help="an int8 file of the default recipe")
    parser.add_argument("--shrunk", type=Path, help="the int8 file of --model's shrunk run")
    parser.add_argument("--avx2", action="store_true", help="limit both libraries to AVX2")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    if options.avx2 and get_instruction_set() not in (*VNNI_INSTRUCTION_SETS, "AVX-512", "AVX2"):
        parser.error(f"--avx2 needs a CPU with AVX2, and this one has {get_instruction_set()}")
    if options.model:
        card = read_card(options.model)
        shape = (card.pixels.height, card.pixels.width)
        if card.provenance.backbone.partition(".")[0] != "resnet18" or shape != (224, 224):
            parser.error(
                f"--model must be ResNet-18 at 224 px, got {card.provenance.backbone} at {shape}. "
                "Pass another network with --default-model"
            )
    return options


def main() -> None:
    options = parse_options()
    if options.avx2:
        limit_to_avx2()
    compile_package()

    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        save_photos(options.photos, directory)
        with create_worker() as worker:
            resnet = options.model or worker.submit(train_minimal_model, directory).result()
            models = {"ResNet-18": resnet}
            if peers.are_installed("ultralytics", "nncf", "openvino"):
                future = worker.submit(peers.write_ultralytics_model, directory, PEER_CLASS_COUNT)
                models["Peer"] = future.result()
        if options.default_model:
            models["Default"] = options.default_model
        if options.shrunk:
            models["Shrunk"] = options.shrunk
        print_models(models)
        results = measure_models(models, directory, options.rounds)
        instruction_set = "AVX2" if options.avx2 else get_instruction_set()
        meets_targets = [
            print_comparison(comparison, results, instruction_set)
            for comparison in COMPARISONS
            if comparison.model_name in models
        ]
        meets_targets.append(print_cpu_utilization(resnet))
    sys.exit(0 if all(meets_targets) else 1)


if __name__ == "__main__":
    main()
