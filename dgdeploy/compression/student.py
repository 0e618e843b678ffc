"""Students: models initialized from a parent run, with another input size or narrower blocks."""

import copy
import logging
from collections.abc import Mapping
from functools import cached_property, partial
from itertools import chain
from typing import Any

from torch import nn

from dgdeploy.artifacts.run import Run
from dgdeploy.compression.pruning import PruningPlan, plan_pruning
from dgdeploy.config.schema import Recipe
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.loader import (
    EVAL_BATCH_SIZE,
    iter_corrupted_batches,
    iter_image_batches,
    sample_stratified,
)
from dgdeploy.errors import DgdeployError
from dgdeploy.training.builder import TrainingSetup, build_trainer
from dgdeploy.training.device import DeviceContext
from dgdeploy.training.distillation.teacher import RunTeacher
from dgdeploy.training.models.channels import find_prunable_groups
from dgdeploy.training.models.classifier import TrainingModel
from dgdeploy.training.trainer import Trainer

logger = logging.getLogger(__name__)

# The numbers of training images whose activations determine the pruning.
_CLEAN_IMAGE_COUNT = 320
_CORRUPTED_IMAGE_COUNT = 128


class StudentFactory:
    """Creates students of the finished `run` that train on `train_index`."""

    def __init__(self, run: Run, train_index: DatasetIndex, device_context: DeviceContext) -> None:
        self.run = run
        self.device_context = device_context
        self._train_index = train_index
        self._parent = RunTeacher(run, device_context)
        self.model = self._parent.model
        groups = find_prunable_groups(self.model.backbone)
        self.widths = {name: group.width for name, group in groups.items()}

    def prune_backbone(self, shape: tuple[int, int], widths: Mapping[str, int]) -> nn.Module:
        """Return a copy of the parent's backbone for input `shape`, pruned to `widths`."""
        backbone: Any = copy.deepcopy(self.model.backbone)
        if hasattr(backbone, "set_input_size"):  # resamples a ViT's position embedding
            backbone.set_input_size(img_size=shape)
        groups = find_prunable_groups(backbone)
        for name, width in widths.items():
            if width < self.widths[name]:
                self._pruning_plans[name].prune_group(groups[name], width)
        return backbone  # type: ignore[no-any-return]

    def build_trainer(self, setup: TrainingSetup) -> Trainer:
        """Build the trainer of a student that starts from the parent and distills from it."""
        initialize = partial(self.initialize_student, recipe=setup.recipe)
        return build_trainer(setup, initialize=initialize, parent=self._parent)

    def initialize_student(self, student: TrainingModel, recipe: Recipe) -> None:
        """Load the parent's pruned weights into `student`, which was built from `recipe`.

        Raises:
            DgdeployError: If the two models are incompatible, or the student holds out a domain
                that the parent did not.
        """
        self._check_compatibility(student, recipe)
        backbone = self.prune_backbone(recipe.model.shape, recipe.model.widths or {})
        student.backbone.load_state_dict(backbone.state_dict())
        if hasattr(student, "linear"):
            student.set_head(*self.model.head.fold_to_linear())

    @cached_property
    def _pruning_plans(self) -> dict[str, PruningPlan]:
        logger.info("Ranking each block's channels for pruning")
        preprocess_config = self.run.metadata.pixels
        clean_index = sample_stratified(self._train_index, _CLEAN_IMAGE_COUNT)
        corrupted_index = sample_stratified(self._train_index, _CORRUPTED_IMAGE_COUNT)
        batches = chain(
            iter_image_batches(clean_index, preprocess_config, EVAL_BATCH_SIZE),
            iter_corrupted_batches(corrupted_index, preprocess_config, EVAL_BATCH_SIZE),
        )

        def run_model() -> None:
            for batch in batches:
                self.model.predict_logits(batch, self.device_context)

        return plan_pruning(find_prunable_groups(self.model.backbone), run_model)

    def _check_compatibility(self, student: TrainingModel, recipe: Recipe) -> None:
        parent_name = f"parent.run {self.run.directory}"
        for key in ("backbone", "mean", "std"):
            student_value = getattr(recipe.model, key)
            parent_value = getattr(self.run.recipe.model, key)
            if student_value != parent_value:
                raise DgdeployError(
                    f"model.{key} is {student_value!r}, but {parent_name} uses {parent_value!r}. "
                    "They must be equal."
                )
        for name, group in find_prunable_groups(student.backbone).items():
            if group.width > self.widths[name]:
                raise DgdeployError(
                    f"model.widths['{name}'] must be at most {self.widths[name]}, its width in "
                    f"{parent_name}, got {group.width}."
                )
        parent_classes = self.run.load_split().index.classes
        if parent_classes != self._train_index.classes:
            raise DgdeployError(
                f"The data has the classes {list(self._train_index.classes)}, but {parent_name} "
                f"has {list(parent_classes)}. They must be equal."
            )
        for domain in sorted(recipe.data.held_out):
            if domain not in self.run.recipe.data.held_out:
                raise DgdeployError(
                    f"data.held_out includes '{domain}', but {parent_name} did not hold "
                    f"'{domain}' out."
                )


def build_trainer_with_parent(setup: TrainingSetup) -> Trainer:
    """Build the trainer for any recipe: that of a student if the recipe has `parent.run`."""
    if setup.recipe.parent is None:
        return build_trainer(setup)
    parent_run = Run.open_directory(setup.recipe.parent.run)
    return StudentFactory(parent_run, setup.split.train, setup.device_context).build_trainer(setup)
