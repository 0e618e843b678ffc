"""Time every command, from the shell and from Python, on a small and a large dataset.

    python benchmarks/commands.py DIRECTORY [SMALL_IMAGE_COUNT LARGE_IMAGE_COUNT]

The model is an MLP, or for `shrink` a small ResNet, so that data handling dominates. Images are
generated in DIRECTORY once. Exits with 1 if a command's time grows over 1.2 times as much as the
image count, or its memory grows over 1.5 times. It also does if `predict`, `compare` or `evaluate`
takes over 1.5 times as long as `verify --data` on the same images of a new site. Linux only.
"""

import logging
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from bytecode import compile_package
from instruction_set import get_instruction_set
from PIL import Image

from dgdeploy.runtime.system_info import count_usable_cores, get_cpu_name

MAX_TIME_GROWTH = 1.2  # relative to the growth of the image count
MAX_MEMORY_GROWTH = 1.5
MAX_RATIO_TO_VERIFY = 1.5
MODEL_COUNT_BY_TITLE = {"`predict`": 1, "`compare`": 2, "`evaluate`": 1}
RECIPE = """\
[data]
root = "images"
held_out = ["site0"]

[model]
backbone = "pixel_mlp"
size = 16
pretrained = false

[method]
name = "erm"

[train]
epochs = 1
batch_size = 256
"""
SITE_LABELS = "path,label\n" + "".join(
    f"class{number % 10}/{10 * number}.jpg,class{number % 10}\n" for number in range(20)
)
# Each command's arguments, and its call in `dgdeploy.workflows`. Later jobs use earlier outputs.
JOBS = {
    "--help": "None",
    "doctor": "doctor()",
    "init images --layout domain/class --out new.toml": (
        "init('images', layout='domain/class', out='new.toml')"
    ),
    "check recipe.toml": "check('recipe.toml')",
    "preview recipe.toml": "preview('recipe.toml', out='augment.png')",
    "train recipe.toml --out run": "train('recipe.toml', out='run')",
    "export --int8 --no-plan": "export(int8=True, plan=False)",
    "verify model.int8.onnx": "verify('model.int8.onnx')",
    "verify model.int8.onnx --data new_site": "verify('model.int8.onnx', data='new_site')",
    "predict model.int8.onnx new_site": "sum(1 for _ in predict('model.int8.onnx', ['new_site']))",
    "compare model.int8.onnx model.onnx --data new_site --tolerance 99": (
        "compare('model.int8.onnx', 'model.onnx', data='new_site', tolerance=0.99)"
    ),
    "bench --seconds 0.1": "bench(seconds=0.1)",
    "report --seconds 0.1": "report(seconds=0.1)",
    "pack": "pack()",
    "evaluate model.int8.onnx --data new_site": "evaluate('model.int8.onnx', data='new_site')",
    "select --data images/site0 --count 20 --teacher parent": (
        "select(data='images/site0', count=20, teacher='parent')"
    ),
    "calibrate --data images/site0": "calibrate(data='images/site0')",
    "adapt --data images/site0 --labels site.csv --set adapt.teacher=parent --tolerance 99": (
        "adapt(data='images/site0', labels='site.csv', overrides=['adapt.teacher=parent'], "
        "tolerance=0.99)"
    ),
    # After so few steps, another class order can be more accurate than the true one.
    "import run/model.onnx recipe.toml --no-settings-check": (
        "import_model('run/model.onnx', 'recipe.toml', settings_check=False)"
    ),
    "sweep recipe.toml --folds 2": "sweep('recipe.toml', folds=2)",
    "train convolutional.toml": "train('convolutional.toml')",
    "shrink --minutes 0.01 --tolerance 99": "shrink(minutes=0.01, tolerance=0.99)",
}
if find_spec("tensorrt_rtx"):
    JOBS["build run/model.onnx --rtx"] = "build('run/model.onnx', rtx=True)"


def generate_images(root: Path, image_count: int, seed: int) -> None:
    """Write 64-pixel JPEGs of 10 classes at 10 sites, unless `root` exists."""
    if root.exists():
        return
    partial_root = root.with_suffix(".partial")
    rng = np.random.default_rng(seed)
    for image_index in range(image_count):
        site = image_index % 10
        label = image_index // 10 % 10
        pixels = rng.integers(0, 160, (4, 4, 3), np.uint8)
        pixels[divmod(label, 4)] = 255
        directory = partial_root / f"site{site}" / f"class{label}"
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((64, 64)).save(directory / f"{image_index}.jpg")
    partial_root.rename(root)


def measure_shell_command(directory: Path, job: str) -> tuple[float, float]:
    """Return a command's duration in seconds, and its peak resident memory in MiB."""
    command = [sys.executable, "-m", "dgdeploy", *job.split()]
    start_time = time.perf_counter()
    with (directory / "log").open("w+") as log:
        process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"dgdeploy {job} failed: {(directory / 'log').read_text()}")
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024


def measure_python_calls(directory: Path) -> list[float]:
    """Return each call's duration in seconds, excluding imports."""
    from dgdeploy import workflows

    logging.disable(logging.WARNING)
    durations = []
    functions = {name: getattr(workflows, name) for name in workflows.__all__}
    os.chdir(directory)
    for call in JOBS.values():
        start_time = time.perf_counter()
        eval(call, functions)
        durations.append(time.perf_counter() - start_time)
    return durations


def measure_jobs(root: Path, image_count: int) -> np.ndarray:
    """Return a row per job: shell seconds, shell memory and Python seconds."""
    site_root = root.with_name(f"{root.name}-site")
    generate_images(root, image_count, seed=0)
    generate_images(site_root, image_count, seed=1)
    convnet_recipe = RECIPE.replace("pixel_mlp", "test_resnet").replace("size = 16", "size = 32")
    with tempfile.TemporaryDirectory() as temp_directory:
        shell_directory = Path(temp_directory, "shell")
        python_directory = Path(temp_directory, "python")
        for directory in (shell_directory, python_directory):
            directory.mkdir()
            (directory / "images").symlink_to(root)
            (directory / "new_site").symlink_to(site_root)
            (directory / "recipe.toml").write_text(RECIPE)
            (directory / "site.csv").write_text(SITE_LABELS)
            (directory / "convolutional.toml").write_text(convnet_recipe)
        shell_results = [measure_shell_command(shell_directory, job) for job in JOBS]
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            python_seconds = executor.submit(measure_python_calls, python_directory).result()
    return np.column_stack([shell_results, python_seconds])


def format_job_title(job: str) -> str:
    name = job.split()[0]
    if name == "verify" and "--data" in job:
        name += " --data"
    if "--int8" in job:
        name += " --int8"
    return f"`{name}`, a small ResNet" if "convolutional" in job else f"`{name}`"


def format_cells(measurements: np.ndarray) -> str:
    shell_seconds, memory_mib, python_seconds = measurements
    return f"{shell_seconds:.1f} s, {memory_mib:,.0f} MiB | {python_seconds:.1f} s"


def print_ratios_to_verify(results: np.ndarray) -> bool:
    """Print the time of each command that classifies a site, and return whether all are in target.

    Plain `verify` reads only the run's evaluation images, about 30% as many, so it is no target.
    """
    seconds = dict(zip(map(format_job_title, JOBS), results[:, [0, 2]], strict=True))
    print("\n| Command | Against `verify --data` | From Python ", end="")
    print("| For each model, against `verify` | From Python |\n|---|---:|---:|---:|---:|")
    meets_target = True
    for title, model_count in MODEL_COUNT_BY_TITLE.items():
        site_ratios = seconds[title] / seconds["`verify --data`"]
        run_ratios = seconds[title] / model_count / seconds["`verify`"]
        cells = [f"{ratio:.2f}x" for ratio in (*site_ratios, *run_ratios)]
        print(f"| {title} | {' | '.join(cells)} |")
        if site_ratios.max() > MAX_RATIO_TO_VERIFY:
            meets_target = False
    return meets_target


def main(directory: str, small_argument: str = "1000", large_argument: str = "10000") -> None:
    compile_package()
    small_count = int(small_argument)
    large_count = int(large_argument)
    small_results = measure_jobs(Path(directory, str(small_count)).resolve(), small_count)
    large_results = measure_jobs(Path(directory, str(large_count)).resolve(), large_count)
    print(f"{get_cpu_name()} with {get_instruction_set()}, {count_usable_cores()} usable cores\n")
    print(
        f"| Command | {small_count:,} images | From Python | {large_count:,} images | From Python |"
    )
    print("|---|---:|---:|---:|---:|")
    for job, small_row, large_row in zip(JOBS, small_results, large_results, strict=True):
        cells = [format_job_title(job), format_cells(small_row), format_cells(large_row)]
        print(f"| {' | '.join(cells)} |")
    meets_ratio_target = print_ratios_to_verify(large_results)
    with tempfile.TemporaryDirectory() as temp_directory:  # `demo` generates its own images
        seconds, memory_mib = measure_shell_command(Path(temp_directory), "demo")
    print(f"\n`demo` takes {seconds:.0f} s and {memory_mib:,.0f} MiB.")
    time_growth, memory_growth, _ = (large_results / small_results).max(0)
    is_too_slow = time_growth > MAX_TIME_GROWTH * large_count / small_count
    is_too_large = memory_growth > MAX_MEMORY_GROWTH
    sys.exit(1 if is_too_slow or is_too_large or not meets_ratio_target else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
