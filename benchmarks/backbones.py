"""Check that timm families train, export and run, with one training step on random weights.

    python benchmarks/backbones.py [--results FILE] [BACKBONE ...]

Each backbone runs in a forked process, so a crash ends only that backbone. Results are appended to
--results, and a repeated command skips the backbones in it. Named backbones always run again.
Prints a Markdown table, and exits 1 if a backbone neither works nor is refused before training.
"""

import argparse
import importlib
import json
import multiprocessing
import sys
import tempfile
import traceback
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import onnx
import torch

from dgdeploy.config.schema import DataConfig, MethodConfig, ModelConfig, Recipe, TrainConfig
from dgdeploy.data.builder import read_split
from dgdeploy.data.datasets.synthetic import write_shapes
from dgdeploy.data.split import Split
from dgdeploy.errors import DgdeployError
from dgdeploy.export.onnx_utils import save_model
from dgdeploy.runtime.backends import BACKEND_REGISTRY, list_installed_backends, open_backend
from dgdeploy.runtime.card import ModelCard, Provenance
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.training.batch import ModelDimensions
from dgdeploy.training.builder import TrainingSetup, build_trainer
from dgdeploy.training.device import select_device
from dgdeploy.training.models.classifier import TrainingModel
from dgdeploy.training.models.feature_maps import find_pooled_map
from dgdeploy.training.stripping import strip_model

# The smallest variant of each family.
BACKBONES = [
    "repvgg_a0",
    "xcit_nano_12_p16_224",
    "hiera_tiny_224",
    "mobileone_s0",
    "fastvit_t8",
    "repvit_m0_9",
    "levit_128s",
    "naflexvit_base_patch16_gap",
    "resnet10t",
    "convnext_atto",
    "vit_tiny_patch16_224",
    "swin_tiny_patch4_window7_224",
    "mobilenetv4_conv_small_035",
    "efficientnet_lite0",
    "regnetx_002",
    "edgenext_xx_small",
    "mobilevit_xxs",
    "efficientvit_b0",
    "ghostnet_050",
    "hgnetv2_b0",
    "pvt_v2_b0",
    "poolformer_s12",
    "pit_ti_224",
    "tiny_vit_5m_224",
    "mambaout_femto",
    "inception_next_atto",
    "resmlp_12_224",
    "starnet_s050",
    "fasternet_t0",
    "dla46_c",
]
DEFAULT_SIZE = 64
SIZES = {"levit_128s": 224}  # its attention biases are built for one size
TIMEOUT_SECONDS = 600
MAX_RELATIVE_ERROR = 1e-3
COLUMNS = ["backbone", "size", "style map", "RSC masks", "fused", "logit error", "result"]


def check_backbone(name: str, split: Split, directory: Path, connection: Connection) -> None:
    """Send table cells through `connection` as they become known, so that a crash keeps them."""
    size = SIZES.get(name, DEFAULT_SIZE)
    recipe = Recipe(
        DataConfig(str(split.index.root)),
        ModelConfig(name, size, pretrained=False),
        MethodConfig("stylize"),
        train=TrainConfig(batch_size=4, device="cpu", precision="fp32"),
    )
    preprocess_config = PreprocessConfig(size, size)
    device_context = select_device(recipe.train)
    connection.send({"size": size, "result": "failed in preflight"})
    try:
        trainer = build_trainer(TrainingSetup(recipe, split, preprocess_config, device_context))
    except DgdeployError as error:
        connection.send({"result": f"refused: {error}"})
        return

    connection.send({"result": "failed in training"})
    indices = trainer.sample_epoch_indices(0)[0]
    images = trainer.images.train[indices]
    losses = trainer.step(trainer.schedule.steps - 1, indices, images)
    assert all(loss.isfinite() for loss in losses.values()), f"losses are {losses}"
    trainer.train_step.update_bn_statistics([trainer.images.train[np.arange(16)]])
    model = TrainingModel(recipe, ModelDimensions.from_index(split.train), pretrained=False)
    model.load_state_dict(trainer.train_step.swa_model.state_dict())
    expected = model.predict_logits(images[:3], device_context)
    has_pooled_map = find_pooled_map(model.backbone, recipe.model.shape) is not None
    connection.send(
        {
            "style map": f"`{model.stylize.style_map.module_name}`",
            "RSC masks": "positions, channels" if has_pooled_map else "channels",
            "result": "failed in export",
        }
    )

    stripped = strip_model(model, preprocess_config)
    is_fused = any(line.startswith("fused") for line in stripped.removed)
    connection.send({"fused": "yes" if is_fused else ""})
    card = ModelCard(
        split.index.classes, preprocess_config, "fp32", Provenance("", "", name, "", (), (), "")
    )
    model_path = directory / "model.onnx"
    save_model(stripped.graph, card, model_path)
    onnx.checker.check_model(model_path)
    max_error = 0.0
    for backend_name in list_installed_backends(".onnx"):
        if BACKEND_REGISTRY[backend_name].on_gpu:
            continue
        connection.send({"result": f"failed on {backend_name}"})
        with closing(open_backend(model_path, backend_name, threads=1)) as backend:
            actual = backend.infer(images[:3].numpy())[0]
        relative_error = float(np.abs(actual - expected).max() / np.abs(expected).max())
        assert relative_error <= MAX_RELATIVE_ERROR, f"logit error is {relative_error:.1e}"
        max_error = max(max_error, relative_error)
    connection.send({"logit error": f"{max_error:.0e}", "result": "works"})


def run_child(name: str, split: Split, directory: Path, connection: Connection) -> None:
    try:
        check_backbone(name, split, directory, connection)
    except Exception as error:
        traceback.print_exc()
        connection.send({"error": f"{type(error).__name__}: {error}".splitlines()[0]})


def run_isolated(name: str, split: Split, directory: Path) -> dict[str, object]:
    """Return the table row of backbone `name`, from a forked process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_child, args=(name, split, directory, sender))
    process.start()
    process.join(TIMEOUT_SECONDS)
    process.kill()
    process.join()
    row: dict[str, object] = {"backbone": name, "result": "failed"}
    while receiver.poll():
        row |= receiver.recv()
    error = row.pop("error", None)
    if error is None and process.exitcode:
        error = f"exit code {process.exitcode}"
    if error:
        row["result"] = f"{row['result']}: {error}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="*", help="timm names; by default, one of each family")
    parser.add_argument("--results", type=Path, default=Path("runs/benchmarks/backbones.jsonl"))
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    rows = {
        row["backbone"]: row for row in map(json.loads, options.results.read_text().splitlines())
    }

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    for module_name in ("torch._dynamo", "torch.onnx._internal.exporter._compat"):
        importlib.import_module(module_name)  # once, not in every child
    with tempfile.TemporaryDirectory() as directory:
        write_shapes(Path(directory, "images"), images_per_class=4)
        split = read_split(DataConfig(str(Path(directory, "images"))))
        for name in options.backbones or [name for name in BACKBONES if name not in rows]:
            rows[name] = run_isolated(name, split, Path(directory))
            print(f"{name}: {rows[name]['result']}", file=sys.stderr, flush=True)
            with options.results.open("a") as results_file:
                print(json.dumps(rows[name]), file=results_file)

    selected_rows = [rows[name] for name in sorted(options.backbones or rows)]
    print("| " + " | ".join(column[0].upper() + column[1:] for column in COLUMNS) + " |")
    print("|---" * len(COLUMNS) + "|")
    for row in selected_rows:
        print("| " + " | ".join(str(row.get(column, "")) for column in COLUMNS) + " |")
    has_failure = any(row["result"].startswith("failed") for row in selected_rows)
    sys.exit(1 if has_failure else 0)


if __name__ == "__main__":
    main()
