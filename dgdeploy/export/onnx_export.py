"""Trace an inference model to ONNX, and finalize an ONNX model for deployment."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from dgdeploy.errors import DgdeployError
from dgdeploy.export.torch_rewrites import replace_unexportable_operations
from dgdeploy.export.trt_compatibility import redirect_input_to_cast
from dgdeploy.formatting import summarize_error
from dgdeploy.runtime.card import EMBEDDING_NAME, INPUT_NAME, LOGITS_NAME
from dgdeploy.runtime.pixels import PreprocessConfig

# Pinned, so that a newer PyTorch does not write files that a device's older runtime rejects.
OPSET = 18
IR_VERSION = 8


class InferenceModel(nn.Module):
    """A backbone and one linear layer that map uint8 NHWC images to logits and embeddings.

    Every training method is exported as this module, so none costs more at inference than ERM.

    Args:
        backbone: Maps normalized NCHW images to embeddings.
        mean: The mean of each channel, for pixel values from 0 to 1.
        std: The standard deviation of each channel, on the same scale.
        head: The weight and bias of the linear layer.
        width: The image width in pixels.
    """

    mean: Tensor
    scale: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        mean: Tensor,
        std: Tensor,
        head: tuple[Tensor, Tensor],
        width: int,
    ) -> None:
        super().__init__()
        # Repeated for a whole image row: ONNX Runtime broadcasts a 3-element tensor very slowly.
        self.register_buffer("mean", (255 * mean).flatten().repeat(width, 1))
        self.register_buffer("scale", (1 / (255 * std)).flatten().repeat(width, 1))
        self.backbone = backbone
        weight, bias = (tensor.detach().float() for tensor in head)
        self.head = nn.Linear(weight.shape[1], len(weight))
        self.head.load_state_dict({"weight": weight, "bias": bias})
        self.eval()

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        # TensorRT cannot transpose uint8, so the cast comes first.
        normalized = (image.to(torch.float32) - self.mean) * self.scale
        # Without `contiguous`, channels-last pooling is traced as a sequence of index operators.
        embedding = self.backbone(normalized.permute(0, 3, 1, 2).contiguous())
        return self.head(embedding), embedding


def count_parameters(module: nn.Module) -> int:
    """Return the number of scalar parameters in `module`."""
    return sum(parameter.numel() for parameter in module.parameters())


def export_to_onnx(model: InferenceModel, preprocess_config: PreprocessConfig) -> onnx.ModelProto:
    """Return `model` as an fp32 ONNX model with a dynamic batch size.

    Args:
        model: The module to trace. Layers that cannot be exported are rewritten in place.
        preprocess_config: The input size.

    Raises:
        DgdeployError: PyTorch cannot export the backbone.
    """
    shape = (preprocess_config.height, preprocess_config.width)
    example_batch = torch.zeros(2, *shape, 3, dtype=torch.uint8)
    replace_unexportable_operations(model, shape)
    try:
        with _suppress_exporter_warnings():
            program = torch.onnx.export(
                model,
                (example_batch,),
                input_names=[INPUT_NAME],
                output_names=[LOGITS_NAME, EMBEDDING_NAME],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = summarize_error(error.__cause__ or error)
        raise DgdeployError(
            f"PyTorch cannot export this backbone to ONNX: {cause}. Choose another model.backbone."
        ) from error
    assert program
    return finalize_onnx_model(program.model_proto)


def finalize_onnx_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Pin the IR version of `model`, make its input valid for TensorRT, and remove its metadata.

    Returns:
        `model`, which is modified in place.
    """
    model.ir_version = IR_VERSION
    redirect_input_to_cast(model)
    # An exporter's metadata contains stack traces, with paths on the training machine.
    graph = model.graph
    messages: list[Any] = [model, graph, *graph.node, *graph.initializer]
    messages += [*graph.input, *graph.output, *graph.value_info]
    for message in messages:
        message.ClearField("metadata_props")
        message.ClearField("doc_string")
    return model


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Within the block, suppress the exporter's warnings, which concern its own internals."""
    exporter_logger = logging.getLogger("torch.onnx")
    previous_level = exporter_logger.level
    exporter_logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        exporter_logger.setLevel(previous_level)
