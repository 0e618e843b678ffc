"""The recipe and the trainer with which a run continues on a site's frames."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import nn

from dgdeploy.adaptation.site_split import SiteSplit
from dgdeploy.adaptation.teaching import Targets
from dgdeploy.artifacts.run import Run
from dgdeploy.config.loader import load_recipe
from dgdeploy.config.schema import (
    AdaptConfig,
    AugmentConfig,
    MethodConfig,
    Recipe,
    TeacherConfig,
    TrainConfig,
)
from dgdeploy.data.index import DatasetIndex, find_hash_indices
from dgdeploy.data.split import PSEUDO_LABELLED, TRAIN
from dgdeploy.errors import DgdeployError
from dgdeploy.training.builder import TrainingSetup, build_trainer
from dgdeploy.training.distillation.linear_probe import LinearMap, encode_labels
from dgdeploy.training.models.backbones import has_fixed_size
from dgdeploy.training.models.classifier import TrainingModel
from dgdeploy.training.sampler import SamplingWeights, compute_sampling_weights
from dgdeploy.training.trainer import Trainer

_OVERRIDABLE_TABLES = ("adapt", "teacher", "train", "augment")
_CONVOLUTIONAL_LEARNING_RATE = 3e-4
_TRANSFORMER_LEARNING_RATE = 3e-5
_UNPRETRAINED_LEARNING_RATE = 1e-3
_FEATURE_LOSS_WEIGHT = 8.0
_MIN_CROP = 0.3
_MAX_COLOR_JITTER = 0.1
_LABELLED_FRAME_WEIGHT = 2  # relative to an unlabelled frame
_FULL_FRACTION_FRAME_COUNT = 200  # fewer frames get less of each batch, so as not to be memorized
MAX_SOFT_LABEL_COUNT = 500_000_000
"""The limit on training images times classes."""


def build_recipe(parent: Run, overrides: Iterable[str]) -> Recipe:
    """Return the recipe that adapts `parent`, with the user's `table.key=value` overrides.

    Raises:
        DgdeployError: If an override is invalid, or would change the model or its source data.
    """
    overrides = list(overrides)
    for override in overrides:
        key = override.partition("=")[0].strip()
        if key.partition(".")[0] not in _OVERRIDABLE_TABLES or key in ("adapt.run", "train.epochs"):
            raise DgdeployError(
                f"adapt cannot set {key}. --set takes the keys of [teacher], [train], [augment] "
                "and [adapt], and adapt.steps sets the length of training."
            )
    source = parent.recipe
    is_pretrained = source.model.pretrained or parent.metadata.imported is not None
    if not is_pretrained:
        learning_rate = _UNPRETRAINED_LEARNING_RATE
    elif has_fixed_size(source.model.backbone):
        learning_rate = _TRANSFORMER_LEARNING_RATE
    else:
        learning_rate = _CONVOLUTIONAL_LEARNING_RATE
    recipe = Recipe(
        data=source.data,
        model=replace(source.model, pretrained=True),  # by the parent, so BatchNorm is frozen
        method=MethodConfig("erm"),
        teacher=TeacherConfig(weight=_FEATURE_LOSS_WEIGHT),
        adapt=AdaptConfig(run=str(parent.directory.resolve())),
        augment=_limit_augmentation(source.augment),
        train=TrainConfig(
            seed=source.train.seed,
            batch_size=32,
            learning_rate=learning_rate,
            label_smoothing=0.05,
            rsc_probability=0,
            head_only_fraction=0,
            swa_start_fraction=0.6,
            initial_size_fraction=0.6,
            frozen_stages=source.train.frozen_stages if is_pretrained else 0,
            balance_contexts=source.train.balance_contexts,
            device="cpu" if source.train.device == "cpu" else "auto",
            cache_gb=0.5,
            pretrained_fraction=0,
        ),
    )
    return load_recipe(recipe, overrides)


def _limit_augmentation(source: AugmentConfig) -> AugmentConfig:
    """Keep the geometry, and drop what imitates a shift: the site's real style is at hand."""
    return replace(
        source,
        crop=_MIN_CROP if source.crop == AugmentConfig().crop else source.crop,
        colour=min(source.colour, _MAX_COLOR_JITTER),
        grey=0,
        restyle=0,
        fourier_mix_probability=0,
    )


def check_training_size(site: SiteSplit) -> None:
    """Raise `DgdeployError` if the training images' class probabilities would not fit in memory."""
    index = site.split.train
    if len(index) * len(index.classes) > MAX_SOFT_LABEL_COUNT:
        raise DgdeployError(
            f"adapt supports up to {MAX_SOFT_LABEL_COUNT:,} training images times classes, got "
            f"{len(index):,} images and {len(index.classes):,} classes."
        )


def build_student_trainer(
    setup: TrainingSetup, site: SiteSplit, parent_model: TrainingModel, targets: Targets
) -> Trainer:
    """Build the trainer that starts from `parent_model`'s backbone and learns `targets`."""
    assert setup.recipe.adapt
    index = setup.split.train  # in the stored order, if the run is resumed
    is_taught = np.isin(index.file_hash, targets.index.file_hash)
    target_rows = find_hash_indices(index.file_hash[is_taught], targets.index.file_hash.tolist())
    soft_labels = encode_labels(index.label, len(index.classes))
    soft_labels[is_taught] = targets.class_probabilities[target_rows]
    teacher_targets = None
    if targets.embeddings is not None:
        # The cosine loss has no gradient for the zero target of an image that was not embedded.
        teacher_targets = torch.zeros(len(index), targets.embeddings.shape[1], dtype=torch.half)
        embeddings = torch.from_numpy(targets.embeddings[target_rows])
        teacher_targets[torch.from_numpy(is_taught)] = embeddings.half()

    def initialize_student(student: TrainingModel) -> None:
        student.backbone.load_state_dict(parent_model.backbone.state_dict())
        _load_linear_map(student.linear.classifier, targets.head)
        if targets.projector:
            _load_linear_map(student.get_submodule("teacher.projector"), targets.projector)

    return build_trainer(
        setup,
        initialize=initialize_student,
        sampling_weights=_compute_weights(index, site, setup.recipe),
        soft_labels=soft_labels,
        teacher_targets=teacher_targets,
    )


def _load_linear_map(layer: nn.Module, linear_map: LinearMap) -> None:
    layer.load_state_dict(
        {"weight": torch.from_numpy(linear_map.weight), "bias": torch.from_numpy(linear_map.bias)}
    )


def _compute_weights(index: DatasetIndex, site: SiteSplit, recipe: Recipe) -> SamplingWeights:
    """Balance the source images as `train` does, and draw the frames in their own proportions."""
    assert recipe.adapt

    def find_frames(role: int) -> NDArray[np.bool_]:
        frame_hashes = site.split.index.file_hash[site.list_indices(role, is_site=True)]
        return np.isin(index.file_hash, frame_hashes)

    weights: SamplingWeights = _LABELLED_FRAME_WEIGHT * find_frames(TRAIN).astype(float)
    weights += find_frames(PSEUDO_LABELLED)
    is_frame = weights > 0
    size_factor = min(1, math.sqrt(is_frame.sum() / _FULL_FRACTION_FRAME_COUNT))
    site_fraction = size_factor * recipe.adapt.site_fraction
    weights *= site_fraction / weights.sum()
    source_weights = compute_sampling_weights(
        index.select_images(~is_frame), recipe.train.balance_contexts
    )
    weights[~is_frame] = (1 - site_fraction) * source_weights / source_weights.sum()
    return weights
