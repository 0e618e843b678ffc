"""Exports a model to an fp32 ONNX graph, without its training-only modules."""

import copy
import logging
import math
from typing import NamedTuple

import onnx
import torch

from dgdeploy.artifacts.run import Run
from dgdeploy.export.fusion import fuse_branches
from dgdeploy.export.onnx_export import InferenceModel, count_parameters, export_to_onnx
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.training.checkpoint import load_model
from dgdeploy.training.models.classifier import TrainingModel

logger = logging.getLogger(__name__)

# The modules that define these architectures, whose export the tests and benchmarks cover.
_EXPORTABLE_FAMILIES = (
    "dgdeploy.training.models.backbones",
    "timm.models.convnext",
    "timm.models.efficientnet",
    "timm.models.mobilenetv3",
    "timm.models.resnet",
    "timm.models.vision_transformer",
)


class StrippedModel(NamedTuple):
    """The graph, a description of the removed modules, and the parameter counts."""

    graph: onnx.ModelProto
    removed: list[str]
    trained_parameters: int
    shipped_parameters: int


def strip_run(run: Run) -> StrippedModel:
    """Trace the checkpoint without its training-only modules, or load an imported graph."""
    if run.is_onnx_import:
        graph = onnx.load_from_string(run.verify_checkpoint().read_bytes())
        parameter_count = sum(math.prod(tensor.dims) for tensor in graph.graph.initializer)
        return StrippedModel(graph, [], parameter_count, parameter_count)
    return strip_model(load_model(run), run.metadata.pixels)


def check_exportable(model: TrainingModel, preprocess_config: PreprocessConfig) -> None:
    """Export a copy of an untrained model, unless its family is known to export.

    Args:
        model: The model, on any device. It is not modified.
        preprocess_config: The input size.

    Raises:
        DgdeployError: If PyTorch cannot export the backbone.
    """
    if type(model.backbone).__module__ not in _EXPORTABLE_FAMILIES:
        logger.info("Checking that the backbone can be exported")
        model_copy = copy.deepcopy(model).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        strip_model(model_copy.eval(), preprocess_config)


def strip_model(model: TrainingModel, preprocess_config: PreprocessConfig) -> StrippedModel:
    """Trace a model without its training-only modules and with its branches fused.

    Args:
        model: A model on the CPU, in evaluation mode.
        preprocess_config: The input size.

    Raises:
        DgdeployError: If PyTorch cannot export the backbone.
    """
    backbone = fuse_branches(model.backbone, (preprocess_config.height, preprocess_config.width))
    inference_model = InferenceModel(
        backbone, model.mean, model.std, model.head.fold_to_linear(), preprocess_config.width
    )
    removed = [
        line for method in model.methods.values() for line in method.describe_removed_modules()
    ]
    if count_parameters(backbone) < count_parameters(model.backbone):
        removed.append("fused the backbone's training branches and BatchNorm into single layers")
    return StrippedModel(
        graph=export_to_onnx(inference_model, preprocess_config),
        removed=removed,
        trained_parameters=count_parameters(model),
        shipped_parameters=count_parameters(inference_model),
    )
