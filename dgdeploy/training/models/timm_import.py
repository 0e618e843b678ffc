"""Import a third-party timm checkpoint as a `TrainingModel`."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from dgdeploy.array_types import FloatArray, ImageArray
from dgdeploy.config.schema import ModelConfig, Recipe
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.normalization import Preprocessing
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_truncated_list
from dgdeploy.training.batch import ModelDimensions
from dgdeploy.training.checkpoint import StateDict
from dgdeploy.training.image_cache import to_float_nchw
from dgdeploy.training.models.backbones import create_backbone
from dgdeploy.training.models.classifier import TrainingModel
from dgdeploy.training.models.timm_checkpoint import load_checkpoint, select_weights

_LOGIT_TOLERANCE = 1e-3  # relative to the range of the logits
_MIN_LOGIT_RANGE = 0.01


class TimmImporter:
    """The timm model `model_config.backbone` with the weights of a checkpoint.

    Args:
        path: The checkpoint.
        model_config: The backbone and its input size.
        class_count: The number of classes in the data.

    Raises:
        DgdeployError: The file does not contain that model.
    """

    def __init__(self, path: Path, model_config: ModelConfig, class_count: int) -> None:
        self._path = path
        self._class_count = class_count
        name = model_config.backbone
        tensors, self.metadata = load_checkpoint(path)
        network = create_backbone(
            name, model_config.shape, pretrained=False, class_count=class_count
        )
        weights = select_weights(tensors, network, path, name)
        mismatches = _list_shape_mismatches(network, weights)
        if mismatches and class_count == 2:
            network = create_backbone(name, model_config.shape, pretrained=False, class_count=1)
            if not _list_shape_mismatches(network, weights):
                mismatches = []
        if mismatches:
            raise DgdeployError(
                f"The tensor shapes in {path} do not match a {name} with {class_count} classes: "
                f"{format_truncated_list(mismatches, 2)}. Check model.backbone, model.size, and "
                "that the data has the classes that the model was trained on."
            )
        network.load_state_dict(weights, strict=False)
        self._network: Any = network.eval()

    @torch.no_grad()
    def compute_logits(self, pixels: ImageArray, preprocessing: Preprocessing) -> FloatArray:
        """Return one logit per class, in the file's order, for the RGB batch `pixels`."""
        images = torch.from_numpy(preprocessing.normalize_pixels(pixels)).permute(0, 3, 1, 2)
        try:
            outputs = self._network(images.contiguous())
        except (RuntimeError, AssertionError) as error:
            raise DgdeployError(
                f"Cannot run {self._path} with model.size = {list(images.shape[2:])}: {error}"
            ) from error
        logits: FloatArray = self._expand_binary_output(outputs).numpy()
        return logits

    @torch.no_grad()
    def build_model(
        self,
        recipe: Recipe,
        train: DatasetIndex,
        preprocessing: Preprocessing,
        output_indices: list[int],
        pixels: ImageArray,
    ) -> TrainingModel:
        """Return a `TrainingModel` with the file's weights. It takes RGB images.

        Args:
            recipe: The run's recipe, from `set_rgb_normalization`.
            train: The training images.
            preprocessing: The file's input convention.
            output_indices: The file's output index for each class of the data.
            pixels: A batch on which the result is compared with the file's own model.

        Raises:
            DgdeployError: A backbone and one linear layer cannot reproduce the file's logits.
        """
        expected = self.compute_logits(pixels, preprocessing)[:, output_indices]
        if not np.isfinite(expected).all():
            raise DgdeployError(f"{self._path} outputs NaN or infinity. Check its weights.")
        model = TrainingModel(recipe, ModelDimensions.from_index(train), pretrained=False).eval()
        weights = self._network.state_dict()
        shared_weights = {
            key: weights[key]
            for key, value in model.backbone.state_dict().items()
            if key in weights and weights[key].shape == value.shape
        }
        model.backbone.load_state_dict(shared_weights, strict=False)
        images = to_float_nchw(torch.from_numpy(pixels)).contiguous()
        if preprocessing.channels == "bgr":
            _reverse_input_channels(model.backbone, images)

        features = model.compute_features(images)
        tolerance = _LOGIT_TOLERANCE * max(float(np.ptp(expected)), _MIN_LOGIT_RANGE)
        for weight, bias in self._fold_heads(model.linear.classifier.in_features):
            model.set_head(weight[output_indices], bias[output_indices])
            if np.allclose(model.head(features).numpy(), expected, atol=tolerance):
                return model
        cause = "its head has other layers before the classifier, or several classifiers"
        if preprocessing.channels == "bgr":
            cause += ", or its first layer cannot be converted from BGR"
        raise DgdeployError(
            f"The pooled feature of {recipe.model.backbone} and one linear layer do not reproduce "
            f"the logits of {self._path}: {cause}. Export it to ONNX, and import that file."
        )

    def _expand_binary_output(self, outputs: Tensor) -> Tensor:
        """Convert one logit z to (-z / 2, z / 2), whose softmax is (1 - sigmoid(z), sigmoid(z))."""
        if outputs.shape[1] == self._class_count:
            return outputs
        return torch.cat([-outputs / 2, outputs / 2], dim=1)

    def _fold_heads(self, feature_count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the weight and bias of each module that may map the pooled feature to the logits.

        An affine head, such as BatchNorm then Linear, or the mean of two such heads, is determined
        by its outputs for the zero vector and the unit vectors.
        """
        classifier = (
            self._network.get_classifier() if hasattr(self._network, "get_classifier") else None
        )
        basis = torch.cat([torch.zeros(1, feature_count), torch.eye(feature_count)]).double()
        for head in (classifier, getattr(self._network, "head", None)):
            modules = head if isinstance(head, tuple) else (head,)
            if not all(isinstance(module, nn.Module) for module in modules):
                continue
            for inputs in (basis, basis[:, :, None, None]):
                try:
                    outputs = [copy.deepcopy(module).double()(inputs) for module in modules]
                except (RuntimeError, ValueError, IndexError, NotImplementedError):
                    continue  # the module takes another shape
                if outputs[0].shape == (len(basis), self._network.num_classes, *inputs.shape[2:]):
                    logits = self._expand_binary_output(torch.stack(outputs).mean(0).flatten(1))
                    yield (logits[1:] - logits[0]).T, logits[0]


def set_rgb_normalization(recipe: Recipe, preprocessing: Preprocessing) -> Recipe:
    """Return `recipe` with the mean and standard deviation of `preprocessing`, in RGB order."""
    mean, std, channels = preprocessing
    if channels == "bgr":
        mean = mean[::-1]
        std = std[::-1]
    return replace(recipe, model=replace(recipe.model, mean=mean, std=std))


def _list_shape_mismatches(network: nn.Module, weights: StateDict) -> list[str]:
    expected = network.state_dict()
    return [
        f"{key} is {list(value.shape)}, not {list(expected[key].shape)}"
        for key, value in weights.items()
        if value.shape != expected[key].shape
    ]


def _reverse_input_channels(backbone: nn.Module, images: Tensor) -> None:
    """Reverse the input channels of each convolution of `backbone` that reads `images`."""
    input_layers: set[nn.Conv2d] = set()

    def record_layer(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].shape[2] >= images.shape[2]:
            input_layers.add(layer)

    with ExitStack() as hooks:
        for layer in backbone.modules():
            if isinstance(layer, nn.Conv2d) and layer.weight.shape[1] == 3:
                hooks.enter_context(layer.register_forward_pre_hook(record_layer))
        backbone(images)
    for layer in input_layers:
        layer.weight.copy_(layer.weight.flip(1))
