"""Builds a `Trainer`, with its model and image caches, from a recipe."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch

from dgdeploy.array_types import FloatArray
from dgdeploy.config.schema import Recipe
from dgdeploy.data.split import Split
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.training.batch import ModelDimensions
from dgdeploy.training.checkpoint import extract_prefix, load_tensors
from dgdeploy.training.device import DeviceContext
from dgdeploy.training.distillation.foundation import ProbedTeacher
from dgdeploy.training.distillation.losses import FoundationDistillation
from dgdeploy.training.distillation.teacher import OnlineTeacher, RunTeacher, TimmTeacher
from dgdeploy.training.distributed import SINGLE_PROCESS, DistributedContext
from dgdeploy.training.image_cache import ImageCache, SplitImages
from dgdeploy.training.models.backbones import has_strided_convolution_on_single_column
from dgdeploy.training.models.classifier import TrainingModel
from dgdeploy.training.sampler import SamplingWeights
from dgdeploy.training.trainer import Trainer

_BYTES_PER_GB = 1e9

ModelInitializer = Callable[[TrainingModel], object]
"""Loads initial weights into a new model on the CPU. Its result is ignored."""


@dataclass(frozen=True)
class TrainingSetup:
    """What to train, on which images and on which devices."""

    recipe: Recipe
    split: Split
    preprocess_config: PreprocessConfig
    device_context: DeviceContext
    distributed: DistributedContext = SINGLE_PROCESS
    state_path: Path | None = None
    """The training state of a resumed run. If the file exists, it provides the weights."""


def build_trainer(
    setup: TrainingSetup,
    *,
    initialize: ModelInitializer | None = None,
    parent: RunTeacher | None = None,
    sampling_weights: SamplingWeights | None = None,
    soft_labels: FloatArray | None = None,
    teacher_targets: torch.Tensor | None = None,
) -> Trainer:
    """Build a trainer, and check all that can be checked before training.

    Args:
        setup: The recipe, the data and the devices.
        initialize: Provides the initial weights, instead of the pretrained ones.
        parent: The model of `recipe.parent`. It is required if the recipe has that table.
        sampling_weights: See `Trainer`.
        soft_labels: See `Trainer`.
        teacher_targets: See `Trainer`.

    Raises:
        DgdeployError: If the recipe cannot be trained with this setup.
    """
    recipe = setup.recipe
    process_count = setup.distributed.size
    if recipe.train.batch_size % process_count:
        raise DgdeployError(
            f"train.batch_size must be a multiple of the number of processes, {process_count}, "
            f"got {recipe.train.batch_size}."
        )
    if recipe.train.oracle and not recipe.data.held_out:
        raise DgdeployError("train.oracle scores held-out domains. Name one in data.held_out.")
    if (recipe.parent is None) != (parent is None):
        raise ValueError(f"parent is {parent}, but recipe.parent is {recipe.parent}.")
    with setup.device_context.apply_settings():
        torch.default_generator.manual_seed(recipe.train.seed)
        model = build_model(setup, initialize)
        device_context = _select_safe_precision(setup.device_context, model, recipe.model.shape)
        teachers: dict[str, OnlineTeacher] = {"parent": parent} if parent else {}
        if recipe.teacher and teacher_targets is None:
            teachers["teacher"] = ProbedTeacher(
                _load_teacher(model, device_context), setup.split.train, setup.preprocess_config
            )
        return Trainer(
            recipe,
            model,
            build_image_caches(setup, parent.shape if parent else None),
            device_context,
            setup.distributed,
            teachers=teachers,
            teacher_targets=teacher_targets,
            sampling_weights=sampling_weights,
            soft_labels=soft_labels,
        )


def build_model(setup: TrainingSetup, initialize: ModelInitializer | None = None) -> TrainingModel:
    """Build the model on the CPU. Random weights are drawn from the global generator.

    Pretrained weights are loaded only if neither `initialize` nor a saved state replaces them.
    """
    state = None
    if setup.state_path and setup.state_path.exists():
        state, _ = load_tensors(setup.state_path)
    pretrained = setup.recipe.model.pretrained and state is None and initialize is None
    model = TrainingModel(setup.recipe, ModelDimensions.from_index(setup.split.train), pretrained)
    if initialize:
        initialize(model)
    if state:  # the preflight probes need real weights
        model.load_state_dict(extract_prefix("model/", state))
    return model


def build_image_caches(
    setup: TrainingSetup, parent_shape: tuple[int, int] | None = None
) -> SplitImages:
    """Allocate `train.cache_gb` to the training, validation and held-out images, in this order.

    Training images are decoded at no less than `parent_shape`, which is the parent's input size.
    """
    config = train_config = setup.preprocess_config
    if parent_shape:
        height, width = map(max, setup.recipe.model.shape, parent_shape)
        train_config = msgspec.structs.replace(config, height=height, width=width)
    free_bytes = setup.recipe.train.cache_gb * _BYTES_PER_GB
    train = ImageCache(setup.split.train, train_config, free_bytes)
    free_bytes -= train.cache_bytes
    validation = ImageCache(setup.split.validation, config, free_bytes)
    free_bytes -= validation.cache_bytes
    held_out_bytes = free_bytes if setup.recipe.train.oracle else 0
    return SplitImages(train, validation, ImageCache(setup.split.held_out, config, held_out_bytes))


def _select_safe_precision(
    device_context: DeviceContext, model: TrainingModel, shape: tuple[int, int]
) -> DeviceContext:
    """Use fp32 on a CPU if a strided convolution gets one column: its bf16 gradient is wrong."""
    is_mixed_on_cpu = device_context.device.type == "cpu" and device_context.precision != "fp32"
    if is_mixed_on_cpu and has_strided_convolution_on_single_column(model.backbone, shape):
        return DeviceContext(device_context.device, "fp32")
    return device_context


def _load_teacher(model: TrainingModel, device_context: DeviceContext) -> TimmTeacher:
    method = model.methods["teacher"]
    assert isinstance(method, FoundationDistillation)
    teacher = TimmTeacher(method.config.backbone, method.config.size, device_context)
    if teacher.feature_count != method.projector.out_features:
        raise DgdeployError(
            f"teacher.backbone = '{method.config.backbone}' returns {teacher.feature_count} "
            f"features, but timm declares {method.projector.out_features}. Choose another "
            "teacher.backbone."
        )
    return teacher
