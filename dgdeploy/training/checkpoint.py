"""Weights and training state as safetensors files. Nothing is pickled."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from dgdeploy.artifacts.run import Run
from dgdeploy.errors import DgdeployError
from dgdeploy.training.batch import ModelDimensions
from dgdeploy.training.models.classifier import TrainingModel
from dgdeploy.utils import filesystem

StateDict = dict[str, Tensor]


def encode_tensors(tensors: Mapping[str, Tensor], note: str = "") -> bytes:
    """Serialize `tensors` in the safetensors format, with `note` in the metadata."""
    contiguous = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(contiguous, {"note": note})


def save_tensors(path: Path, tensors: Mapping[str, Tensor], note: str = "") -> None:
    """Write `tensors` and `note` to `path` atomically."""
    filesystem.write_file(path, encode_tensors(tensors, note))


def load_tensors(path: Path) -> tuple[StateDict, str]:
    """Return the tensors and the note that `save_tensors` wrote to `path`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return tensors, (file.metadata() or {}).get("note", "")
    except (OSError, safetensors.SafetensorError) as error:
        raise DgdeployError(f"{path} is missing or damaged ({error}). Train again.") from error


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> StateDict:
    """Return `tensors` with `prefix` before each name."""
    return {prefix + name: tensor for name, tensor in tensors.items()}


def extract_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> StateDict:
    """Return the tensors whose names start with `prefix`, with the prefix removed."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def load_model(run: Run) -> TrainingModel:
    """Load a finished run's model on the CPU, with its training-only modules."""
    weights, _ = load_tensors(run.verify_checkpoint())
    model = TrainingModel(run.recipe, _infer_dimensions(weights), pretrained=False)
    model.load_state_dict(weights)
    return model.eval()


def _infer_dimensions(weights: StateDict) -> ModelDimensions:
    if "linear.classifier.bias" in weights:  # only DecAug depends on the context count
        return ModelDimensions(len(weights["linear.classifier.bias"]), context_count=1)
    return ModelDimensions(
        class_count=len(weights["decaug.classifier.bias"]),
        context_count=len(weights["decaug.context.classifier.bias"]),
    )
