"""Find a model's weights in a checkpoint that another training script wrote."""

import argparse
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_truncated_list
from dgdeploy.training.checkpoint import StateDict

_AVERAGE_WORDS = {"ema", "swa", "avg", "average", "averaged"}
_WRAPPER_WORDS = {"", "state", "dict", "model", "module", "orig", "mod", "net", "student"}
_TRAINING_ONLY_LAYER = re.compile("aux|loss|criterion|metric|projector|projection|teacher", re.I)


def _list_safe_globals() -> list[Any]:
    """Return the data types that scripts store with weights: flags, paths and NumPy metrics."""
    numpy_constructors = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
    numpy_dtypes = [type(np.dtype(code)) for code in "?bBhiIlLqefdU"]
    return [argparse.Namespace, PosixPath, np.ndarray, np.dtype, *numpy_constructors, *numpy_dtypes]


def load_checkpoint(path: Path) -> tuple[StateDict, dict[str, Any]]:
    """Read `path` without running any code in it.

    Returns:
        Every tensor under its dotted path through nested dictionaries, and the other top-level
        entries.

    Raises:
        DgdeployError: The file is damaged, or contains objects other than data.
    """
    try:
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return safetensors.torch.load_file(path), file.metadata() or {}
        with torch.serialization.safe_globals(_list_safe_globals()):
            checkpoint = torch.load(path, "cpu", weights_only=True)
        entries = {key: value for key, value in checkpoint.items() if not isinstance(value, Tensor)}
        return dict(_flatten_tensors(checkpoint, "")), entries
    except Exception as error:  # unpickling raises many types
        raise DgdeployError(
            f"{path} is damaged, or contains more than weights. Save only the model's "
            "state_dict(), with torch.save or as safetensors."
        ) from error


def _flatten_tensors(entries: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Tensor]]:
    for key, value in entries.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from _flatten_tensors(value, f"{prefix}{key}.")


def select_weights(tensors: StateDict, network: nn.Module, path: Path, backbone: str) -> StateDict:
    """Return the entries of `tensors` that are the state of `network`, without their key prefix.

    Args:
        tensors: The result of `load_checkpoint`.
        network: The model whose keys are expected. Shapes are not compared.
        path: The checkpoint, for error messages.
        backbone: The name of `network`, for error messages.

    Raises:
        DgdeployError: A layer is missing or is not in `network`, or several models match.
    """
    expected_keys = [key for key in network.state_dict() if not key.endswith("num_batches_tracked")]
    first_key = expected_keys[0]
    prefixes = {key.removesuffix(first_key) for key in tensors if key.endswith(first_key)}
    candidates: dict[str, StateDict] = {}
    differences: list[list[str]] = []
    for prefix in sorted(prefixes or {""}):
        weights = {
            key.removeprefix(prefix): value
            for key, value in tensors.items()
            if key.startswith(prefix)
        }
        missing_keys = [key for key in expected_keys if key not in weights]
        unexpected_keys = _list_extra_layers(weights, network)
        if missing_keys or unexpected_keys:
            differences.append(missing_keys + unexpected_keys)
        else:
            candidates[prefix] = {key: weights[key] for key in expected_keys}
    if not candidates:
        smallest_difference: list[str] = min(differences, key=len)
        differing_keys = format_truncated_list(smallest_difference, 3)
        raise DgdeployError(
            f"{path} does not match model.backbone = {backbone!r}. Missing or unexpected keys: "
            f"{differing_keys}. Set model.backbone to the checkpoint's timm architecture, or "
            "import it as an ONNX file."
        )
    best_prefix = max(candidates, key=_rank_prefix)
    best_weights = candidates[best_prefix]
    for prefix, weights in candidates.items():
        if prefix == best_prefix or _rank_prefix(prefix) != _rank_prefix(best_prefix):
            continue
        if not all(torch.equal(weights[key], best_weights[key]) for key in expected_keys):
            raise DgdeployError(
                f"{path} contains different models under the key prefixes {best_prefix!r} and "
                f"{prefix!r}. Save the state_dict() of one of them."
            )
    return best_weights


def _list_extra_layers(weights: StateDict, network: nn.Module) -> list[str]:
    """Return the keys that `network` lacks and whose removal could change the logits."""
    known_keys = {*network.state_dict(), *(name for name, _ in network.named_buffers())}
    extra_keys = []
    for key, value in weights.items():
        if key in known_keys or value.ndim == 0 or key.endswith(("total_ops", "total_params")):
            continue
        root_name = key.partition(".")[0]
        is_layer = key.endswith((".weight", "_token")) and value.ndim > 1
        is_top_level_layer = is_layer and key.count(".") <= 2
        is_training_only = _TRAINING_ONLY_LAYER.search(root_name) is not None
        is_averaged_copy = not _AVERAGE_WORDS.isdisjoint(root_name.split("_"))
        is_inference_layer = is_top_level_layer and not is_training_only and not is_averaged_copy
        if hasattr(network, root_name) or is_inference_layer:
            extra_keys.append(key)
    return extra_keys


def _rank_prefix(prefix: str) -> tuple[bool, bool]:
    """Prefer averaged weights, as timm does, then the usual names of a model and its wrappers."""
    words = set(re.split("[._]", prefix.lower()))
    return bool(words & _AVERAGE_WORDS), words <= _WRAPPER_WORDS | _AVERAGE_WORDS
