"""Parse the class names and the input convention that other tools store with a model."""

import ast
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dgdeploy.config.schema import ModelConfig
from dgdeploy.data.normalization import BYTE_RANGE, SIGNED_RANGE, UNIT_RANGE, Preprocessing
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.card import METADATA_KEY
from dgdeploy.runtime.image_decode import Channels

Metadata = Mapping[str, Any]
"""Lower-case keys. A value is text from an ONNX file, or an object from a checkpoint or JSON."""

_CLASS_NAME_KEYS = (
    METADATA_KEY,
    "names",  # Ultralytics
    "model_info labels",  # OpenVINO Model API and its exporters
    "id2label",  # Hugging Face
    "label2id",
    "label_names",  # timm
    "class_to_idx",  # torchvision
    "idx_to_class",
    "class_names",
    "class_labels",
    "classes",
    "labels",
    "categories",
)
_CHANNEL_KEYS = ("image.bitmappixelformat", "channel_order", "color_order", "color_format")
_PIXEL_RANGES = {
    "nominalrange_0_255": BYTE_RANGE,
    "normalized_0_1": UNIT_RANGE,
    "normalized_1_1": SIGNED_RANGE,
}
_SIDECAR_KEYS = {
    "config.json": ("id2label", "label_names"),
    "preprocessor_config.json": ("image_mean", "image_std", "do_normalize"),
}


def collect_metadata(path: Path, embedded: Mapping[Any, Any]) -> Metadata:
    """Merge `embedded`, the entries of the file `path`, over Hugging Face's sidecar files."""
    metadata: dict[str, Any] = {}
    for filename, keys in _SIDECAR_KEYS.items():
        try:
            config = json.loads(path.with_name(filename).read_bytes())
        except (OSError, ValueError):  # absent, or another program's file
            continue
        if isinstance(config, dict):
            metadata |= {key: config[key] for key in keys if key in config}
    return metadata | {str(key).lower(): value for key, value in embedded.items()}


def resolve_preprocessing(
    model_config: ModelConfig,
    channels: Channels | None,
    metadata: Metadata,
    default: Preprocessing,
) -> Preprocessing:
    """Take each value from `model_config` or `channels`, else from `metadata`, else from `default`.

    Raises:
        DgdeployError: The normalization in `metadata` is needed, and is invalid.
    """
    channels = channels or parse_channels(metadata)
    if model_config.mean and model_config.std:
        return Preprocessing(model_config.mean, model_config.std, channels)
    fallback = parse_normalization(metadata) or default
    return Preprocessing(
        model_config.mean or fallback.mean, model_config.std or fallback.std, channels
    )


def parse_class_names(metadata: Metadata) -> list[str]:
    """Return the class name of each output, or an empty list if `metadata` has none."""
    for key in _CLASS_NAME_KEYS:
        value = _parse_literal(metadata.get(key))
        if key == METADATA_KEY and isinstance(value, dict):
            value = value.get("classes")
        names = _convert_to_names(value)
        are_placeholders = all(
            re.fullmatch(rf"(label|class)[_ ]?{index}", name, re.IGNORECASE)
            for index, name in enumerate(names)
        )
        if not are_placeholders:
            return names
    return []


def parse_channels(metadata: Metadata) -> Channels:
    """Return the channel order that `metadata` states, by default "rgb".

    `model_info reverse_input_channels` is relative to the caller's frames, which are BGR for some
    of its writers and RGB for others, so it does not determine the model's order.
    """
    for key in _CHANNEL_KEYS:
        if str(metadata.get(key)).strip().lower().startswith("bgr"):
            return "bgr"
    return "rgb"


def parse_normalization(metadata: Metadata) -> Preprocessing | None:
    """Return the mean and standard deviation that `metadata` states, or None.

    Raises:
        DgdeployError: A stated value is not three numbers, or is out of range.
    """
    if metadata.get("model_info scale_values"):
        is_unit_range = metadata.get("model_info intensity_mode") == "scale_to_unit"
        mean = metadata.get("model_info mean_values") or "0 0 0"
        std = metadata["model_info scale_values"]
        return _parse_mean_and_std(mean, std, divisor=1 if is_unit_range else 255)
    range_name = str(metadata.get("image.nominalpixelrange")).lower()
    if range_name in _PIXEL_RANGES:
        return _PIXEL_RANGES[range_name]
    if str(metadata.get("author")).lower() == "ultralytics":
        return UNIT_RANGE
    if metadata.get("do_normalize", True) and {"image_mean", "image_std"} <= metadata.keys():
        return _parse_mean_and_std(metadata["image_mean"], metadata["image_std"], divisor=1)
    return None


def _parse_mean_and_std(mean: object, std: object, divisor: float) -> Preprocessing:
    means = [number / divisor for number in _parse_numbers(mean)]
    stds = [number / divisor for number in _parse_numbers(std)]
    is_in_range = all(0 <= value <= 1 for value in means) and all(value > 0 for value in stds)
    if len(means) != 3 or len(stds) != 3 or not is_in_range:
        raise DgdeployError(
            f"The model's metadata has the mean {mean!r} and the standard deviation {std!r}, "
            "which are not valid for 3 channels. Set model.mean and model.std."
        )
    return Preprocessing((means[0], means[1], means[2]), (stds[0], stds[1], stds[2]))


def _parse_numbers(value: object) -> list[float]:
    """Return the decimal numbers in the text form of `value`, whatever separates them."""
    return [float(match) for match in re.findall(r"-?\d*\.?\d+(?:e[-+]?\d+)?", str(value))]


def _parse_literal(value: Any) -> Any:
    """Decode JSON or a Python literal. Return any other `value` unchanged."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _convert_to_names(value: Any) -> list[str]:
    """Convert delimited text, a list, or a mapping between indices and names."""
    if isinstance(value, str):
        separator = next((character for character in "\n,;" if character in value.strip()), None)
        return [name.strip() for name in value.strip().split(separator) if name.strip()]
    if isinstance(value, dict):
        indices = [str(index) for index in range(len(value))]
        names_by_key = {str(key): str(name) for key, name in value.items()}
        names_by_value = {str(index): str(name) for name, index in value.items()}
        has_integer_values = all(isinstance(index, int) for index in value.values())
        names = names_by_value if has_integer_values else names_by_key
        return [names[index] for index in indices] if names.keys() == set(indices) else []
    if isinstance(value, list | tuple):
        return [str(name) for name in value]
    return []
