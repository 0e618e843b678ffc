"""A frozen model whose outputs are distillation targets."""

import hashlib
from abc import ABC, abstractmethod
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgdeploy.artifacts.run import Run
from dgdeploy.errors import DgdeployError
from dgdeploy.training.batch import DistillationTargets
from dgdeploy.training.checkpoint import load_model
from dgdeploy.training.device import DeviceContext
from dgdeploy.training.image_cache import resize_images
from dgdeploy.training.models.backbones import (
    create_backbone,
    get_pretrained_config,
    measure_feature_width,
)
from dgdeploy.training.models.bn_folding import find_foldable_pairs, fold_batchnorms


class OnlineTeacher(Protocol):
    """A classifier that runs on each augmented batch: a `RunTeacher` or a `ProbedTeacher`."""

    def compute_targets(self, images: Tensor) -> DistillationTargets:
        """Return the features and logits of `images`: NCHW floats from 0 to 1, of any size."""


class TeacherModel(ABC):
    """A frozen feature extractor: a `TimmTeacher` or a `RunTeacher`."""

    shape: tuple[int, int]
    """The height and width to which it resizes its input."""
    feature_count: int
    device_context: DeviceContext

    @torch.no_grad()
    def compute_features(self, images: Tensor) -> Tensor:
        """Return float32 features of `images`: NCHW floats from 0 to 1, of any size."""
        with self.device_context.use_precision():
            return self._run_backbone(images).float()

    @abstractmethod
    def describe_identity(self) -> str:
        """Return a text that differs between any two teachers that compute different features."""

    @abstractmethod
    def _run_backbone(self, images: Tensor) -> Tensor:
        """Resize and normalize `images`, and run the backbone."""


class TimmTeacher(TeacherModel):
    """A pretrained timm backbone, at a square input size."""

    def __init__(self, backbone_name: str, size: int, device_context: DeviceContext) -> None:
        self.shape = (size, size)
        self.device_context = device_context
        self._backbone_name = backbone_name
        config = get_pretrained_config(backbone_name)
        self._mean = torch.tensor(config.mean, device=device_context.device).view(3, 1, 1)
        self._std = torch.tensor(config.std, device=device_context.device).view(3, 1, 1)
        self._backbone: nn.Module = create_backbone(backbone_name, self.shape, True)
        self._backbone.to(device_context.device).eval()
        self.feature_count = measure_feature_width(self._backbone, backbone_name, self.shape)
        device_context.configure_attention(self._backbone, self.shape)

    def describe_identity(self) -> str:
        digest = hashlib.sha256()  # the weights that a name refers to can be updated
        for tensor in (self._mean, self._std, *self._backbone.state_dict().values()):
            digest.update(tensor.cpu().contiguous().numpy().data)
        return f"timm {self._backbone_name} {self.shape} {digest.hexdigest()}"

    def _run_backbone(self, images: Tensor) -> Tensor:
        images = F.interpolate(images, self.shape, mode="bilinear", antialias=True)
        with self.device_context.inference_context():
            features: Tensor = self._backbone((images - self._mean) / self._std)
        return features


class RunTeacher(TeacherModel):
    """The model of a finished run. `model.head` converts its features to logits."""

    def __init__(self, run: Run, device_context: DeviceContext) -> None:
        if run.is_onnx_import:
            raise DgdeployError(
                f"{run.directory} has only an ONNX graph, which cannot be trained. "
                "Import its timm checkpoint instead."
            )
        self.run = run
        self.shape = run.recipe.model.shape
        self.device_context = device_context
        self.model = load_model(run).requires_grad_(False)
        self.model.to(device_context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.feature_count = self.model.feature_count
        self._foldable_pairs = find_foldable_pairs(self.model.backbone, self.shape)

    def compute_targets(self, images: Tensor) -> DistillationTargets:
        """Return the features and logits of `images`: NCHW floats from 0 to 1, of any size."""
        features = self.compute_features(images)
        return DistillationTargets(features, self.model.head(features))

    def describe_identity(self) -> str:
        return f"run {self.run.recipe.model} {self.run.result.checkpoint_sha256}"

    def _run_backbone(self, images: Tensor) -> Tensor:
        with fold_batchnorms(self._foldable_pairs):
            return self.model.compute_features(resize_images(images, self.shape))
