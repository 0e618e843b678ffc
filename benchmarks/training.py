"""ERM training speed on ResNet-18 at 224 px, as ratios to peers in one interleaved run.

    python benchmarks/training.py IMAGE_DIRECTORY [--device cuda] [--batch-size 48]

Each implementation runs in its own process, because dgdeploy tunes the allocator. All read the same
images, and are timed in a steady state, after a warm-up.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from dgdeploy.runtime.system_info import count_usable_cores

# The warm-up steps and the timed steps.
STEP_COUNTS = {"cpu": (2, 4), "cuda": (40, 200)}
MAX_IMAGE_COUNT = 1000


class Workload(NamedTuple):
    root: Path
    device: str
    batch_size: int


def measure_throughput(losses: Iterator[Any], workload: Workload) -> float:
    """Return the images per second of a generator that trains one step for each loss."""
    warmup_count, timed_count = STEP_COUNTS[workload.device]
    end_times = []
    for step_count in (warmup_count, timed_count):
        *_, last_loss = itertools.islice(losses, step_count)
        last_loss.item()  # waits for a GPU
        end_times.append(time.perf_counter())
    return timed_count * workload.batch_size / (end_times[1] - end_times[0])


def time_dgdeploy(workload: Workload, *overrides: str) -> float:
    """Time full-size steps of the whole network, with the default augmentation."""
    import numpy as np

    from dgdeploy.config.loader import load_recipe
    from dgdeploy.config.schema import DataConfig, ModelConfig, Recipe
    from dgdeploy.data.builder import read_split
    from dgdeploy.runtime.pixels import PreprocessConfig
    from dgdeploy.training.builder import TrainingSetup, build_trainer
    from dgdeploy.training.device import configure_process, select_device

    configure_process()
    recipe = load_recipe(
        Recipe(DataConfig(str(workload.root), "class"), ModelConfig("resnet18.tv_in1k", 224)),
        [
            "method.name=erm",
            f"train.device={workload.device}",
            f"train.batch_size={workload.batch_size}",
            *overrides,
        ],
    )
    device_context = select_device(recipe.train)
    setup = TrainingSetup(
        recipe, read_split(recipe.data), PreprocessConfig(224, 224), device_context
    )
    with device_context.apply_settings():
        trainer = build_trainer(setup)
        image_count = len(trainer.images.train.index)
        trainer.images.train[np.arange(image_count)]  # fills the cache, as a first epoch does
        batch_shape = (sum(STEP_COUNTS[workload.device]), workload.batch_size)
        batches = np.random.default_rng(0).integers(image_count, size=batch_shape)
        losses = (
            trainer.step(trainer.schedule.steps - 1, indices, pixels)["class"]
            for indices, pixels in trainer.load_batches(batches)
        )
        return measure_throughput(losses, workload)


def time_timm(workload: Workload, has_loader: bool) -> float:
    """Time timm's model in channels-last, with bf16 where the device has it."""
    import timm
    import timm.data
    import torch

    is_gpu = workload.device == "cuda"
    torch.backends.cudnn.benchmark = True
    images = timm.data.create_dataset("", str(workload.root))
    images.reader.samples *= 1 + sum(STEP_COUNTS[workload.device]) * workload.batch_size // len(
        images
    )
    loader: Iterable[Any] = timm.data.create_loader(
        images,
        (3, 224, 224),
        workload.batch_size,
        is_training=True,
        use_prefetcher=is_gpu,
        pin_memory=is_gpu,
        num_workers=min(12, max(1, count_usable_cores() - 1)),
    )
    if not has_loader:
        loader = itertools.repeat(next(iter(loader)))
    model = timm.create_model("resnet18", num_classes=len(images.reader.class_to_idx))
    model = model.to(workload.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.004, momentum=0.9)
    has_bf16 = is_gpu or torch.cpu._is_avx512_bf16_supported()

    def iter_losses() -> Iterator[Any]:
        for inputs, labels in loader:
            with torch.autocast(workload.device, torch.bfloat16, enabled=has_bf16):
                logits = model(inputs.to(memory_format=torch.channels_last))
                loss = torch.nn.functional.cross_entropy(logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.detach()

    return measure_throughput(iter_losses(), workload)


UNFROZEN_OVERRIDES = ["train.frozen_stages=0", "train.frozen_batchnorm=false"]
# Each implementation's timing function, and dgdeploy's target speedup over it on each device.
IMPLEMENTATIONS: dict[str, tuple[Callable[[Workload], float], dict[str, float]]] = {
    "dgdeploy": (time_dgdeploy, {}),
    "dgdeploy, nothing frozen": (lambda work: time_dgdeploy(work, *UNFROZEN_OVERRIDES), {}),
    "dgdeploy, CUDA graphs": (lambda work: time_dgdeploy(work, "train.cuda_graphs=true"), {}),
    "timm": (lambda work: time_timm(work, has_loader=True), {"cpu": 1.0, "cuda": 2.0}),
    "timm, one repeated batch": (lambda work: time_timm(work, has_loader=False), {}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of domain/class/image")
    parser.add_argument("--device", choices=list(STEP_COUNTS), default="cpu")
    parser.add_argument("--batch-size", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        workload = Workload(options.images, options.device, options.batch_size)
        print(IMPLEMENTATIONS[options.one][0](workload))
        return

    names = [name for name in IMPLEMENTATIONS if options.device == "cuda" or "CUDA" not in name]
    throughputs: dict[str, list[float]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as root:
        files = sorted(options.images.glob("*/*/*"))
        for index, file in enumerate(files[:: 1 + len(files) // MAX_IMAGE_COUNT]):
            Path(root, file.parent.name).mkdir(exist_ok=True)
            Path(root, file.parent.name, f"{index}{file.suffix}").write_bytes(file.read_bytes())
        command = [sys.executable, __file__, root, f"--device={options.device}"]
        command.append(f"--batch-size={options.batch_size}")
        for name in names * options.rounds:
            throughputs[name].append(float(subprocess.check_output([*command, "--one", name])))

    is_target_missed = False
    for name in names:
        ratio = median(throughputs["dgdeploy"]) / median(throughputs[name])
        target = IMPLEMENTATIONS[name][1].get(options.device)
        target_text = f" (target {target}x)" if target else ""
        print(
            f"{name:26} {median(throughputs[name]):8.1f} images/s   "
            f"dgdeploy is {ratio:.2f}x{target_text}"
        )
        if target and ratio < target:
            is_target_missed = True
    sys.exit(1 if is_target_missed else 0)


if __name__ == "__main__":
    main()
