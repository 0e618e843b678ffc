"""The search over FLOPs targets that `shrink` runs. It reads source domains only."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from dgdeploy.array_types import ImageArray, IndexArray
from dgdeploy.artifacts.run import Run
from dgdeploy.artifacts.run_metadata import EpochMetrics
from dgdeploy.compression.candidates import Candidate, CandidateGenerator
from dgdeploy.compression.student import StudentFactory
from dgdeploy.config.loader import override_recipe
from dgdeploy.config.schema import Recipe
from dgdeploy.data.corruptions import CORRUPTED_DOMAIN
from dgdeploy.data.loader import (
    EVAL_BATCH_SIZE,
    iter_clean_and_corrupted_batches,
    iter_corrupted_batches,
    iter_image_batches,
    sample_stratified,
)
from dgdeploy.data.split import Split
from dgdeploy.evaluation.gate import compare_predictions
from dgdeploy.runtime.pixels import PreprocessConfig, to_pixels
from dgdeploy.runtime.postprocess import decide_classes
from dgdeploy.training.builder import TrainingSetup
from dgdeploy.training.defaults import get_peak_learning_rate
from dgdeploy.training.device import DeviceContext
from dgdeploy.training.loop import fit_model
from dgdeploy.training.models.backbones import has_fixed_size
from dgdeploy.training.models.classifier import TrainingModel
from dgdeploy.training.time_estimate import measure_step_time
from dgdeploy.training.trainer import Trainer

logger = logging.getLogger(__name__)

FLOPS_REDUCTION_TARGETS = (1.25, 1.7, 2.4, 3.3, 4.5, 6.0, 8.0)
"""The targets of the search, as the parent's FLOPs divided by the student's."""
SHIFT_TOLERANCE_FACTOR = 2
"""The multiple of the tolerance that applies to corrupted copies and held-out domains."""
_INITIAL_TARGET_INDEX = 2
_TRIAL_TIME_FRACTION = 0.6  # of the remaining time: one long trial gains more than three short ones
_MAX_EPOCH_FACTOR = 2  # relative to the parent's epochs
_CORRUPTED_IMAGE_COUNT = 1000
_CANDIDATE_IMAGE_COUNT = 8 * EVAL_BATCH_SIZE
_LEARNING_RATE_FACTOR = 0.75  # relative to the parent's
_MIN_CONVNET_LEARNING_RATE = 1.5e-4  # a pruned convnet has more to relearn than its parent had


class Trial(msgspec.Struct, frozen=True):
    """One student, fine-tuned and evaluated on source domains."""

    size: tuple[int, int]
    widths: dict[str, int]
    """The hidden width of each pruned block."""
    flops_reduction: float = msgspec.field(name="saving")
    """The parent's FLOPs divided by the student's."""
    accuracy_drops: dict[str, float] = msgspec.field(name="falls")
    """The accuracy drop in each source domain and on corrupted copies, as fractions."""
    keeps_accuracy: bool

    def find_worst_domain(self) -> str:
        """Return the source domain with the largest accuracy drop."""
        source_domains = self.accuracy_drops.keys() - {CORRUPTED_DOMAIN}
        return max(source_domains, key=lambda name: (self.accuracy_drops[name], name))


@dataclass(frozen=True)
class TrainedStudent:
    """A trial with its model and its run, which is not yet finalized."""

    trial: Trial
    run: Run
    model: TrainingModel
    epochs: list[EpochMetrics]
    device_context: DeviceContext


class CompressionSearch:
    """Finds the largest FLOPs reduction whose accuracy drop is within the tolerance.

    The target increases while trials keep their accuracy, or decreases until one does.

    Args:
        parent: The finished run to compress.
        split: The parent's split.
        device_context: The device and precision to fine-tune with.
        time_budget_seconds: The time for the search, including this constructor.
        tolerance: The acceptable accuracy drop in each source domain, as a fraction.
    """

    def __init__(
        self,
        parent: Run,
        split: Split,
        device_context: DeviceContext,
        time_budget_seconds: float,
        tolerance: float,
    ) -> None:
        self.start_time = time.monotonic()
        self.trials: list[Trial] = []
        self._deadline = self.start_time + time_budget_seconds
        self._parent = parent
        self._split = split
        self._device_context = device_context
        self._tolerance = tolerance
        self._parent_preprocess_config = parent.metadata.pixels
        self._student_factory = StudentFactory(parent, split.train, device_context)

        self._corruption_index = sample_stratified(split.validation, _CORRUPTED_IMAGE_COUNT)
        self._parent_predictions = decide_classes(
            parent.load_reference_logits(split.validation.file_hash)
        )
        self._parent_corrupted_predictions = self._predict_classes(
            self._student_factory.model,
            self._iter_corrupted_batches(self._parent_preprocess_config),
        )
        candidate_batches = iter_clean_and_corrupted_batches(
            sample_stratified(split.validation, _CANDIDATE_IMAGE_COUNT),
            self._parent_preprocess_config,
            EVAL_BATCH_SIZE,
        )
        self._candidates = CandidateGenerator(self._student_factory, list(candidate_batches))

    def run(self, work_directory: Path) -> TrainedStudent | None:
        """Return the smallest student that kept its accuracy, or None if none did.

        Each trial writes its run to a subdirectory of `work_directory`.
        """
        best_student = None
        tried_candidates: list[Candidate] = []
        target_index = _INITIAL_TARGET_INDEX
        direction = 0
        epoch_seconds = 0.0
        while 0 <= target_index < len(FLOPS_REDUCTION_TARGETS):
            if self.trials and self._get_trial_budget_seconds() < epoch_seconds:
                logger.info("The remaining time is too short for another trial.")
                break
            candidate = self._candidates.select_candidate(FLOPS_REDUCTION_TARGETS[target_index])
            if candidate in tried_candidates:
                target_index += direction
                continue

            next_direction = -1
            if candidate is not None:
                tried_candidates.append(candidate)
                trial_start_time = time.monotonic()
                student = self._train_student(candidate, work_directory / str(target_index))
                epoch_seconds = (time.monotonic() - trial_start_time) / student.epochs[-1].epoch
                self.trials.append(student.trial)
                if student.trial.keeps_accuracy:
                    best_student = student
                    next_direction = 1
            if next_direction == -direction:  # the limit lies between the last two targets
                break
            direction = next_direction
            target_index += direction
        return best_student

    def _get_trial_budget_seconds(self) -> float:
        return _TRIAL_TIME_FRACTION * (self._deadline - time.monotonic())

    def _train_student(self, candidate: Candidate, run_directory: Path) -> TrainedStudent:
        height, width = candidate.shape
        description = f"{height}x{width}"
        if candidate.widths:
            description += f", with {len(candidate.widths)} pruned blocks"
        logger.info(f"\nTrying {description}: {candidate.flops_reduction:.1f} times fewer FLOPs")

        preprocess_config = replace(self._parent_preprocess_config, height=height, width=width)
        recipe = self._build_student_recipe(candidate)
        epoch_count = self._select_epoch_count(recipe, preprocess_config)
        recipe = override_recipe(recipe, {"train.epochs": epoch_count})
        run = Run.create_in_directory(recipe, self._split, preprocess_config, run_directory)
        trainer = self._build_trainer(recipe, preprocess_config)
        model, epochs = fit_model(trainer, run)
        trial = self._evaluate_student(candidate, model, preprocess_config)
        _log_trial(trial)
        return TrainedStudent(trial, run, model, epochs, trainer.device_context)

    def _build_student_recipe(self, candidate: Candidate) -> Recipe:
        """Return the parent's recipe, adapted to distill into `candidate`."""
        recipe = self._parent.recipe
        learning_rate = _LEARNING_RATE_FACTOR * get_peak_learning_rate(recipe)
        if recipe.model.pretrained and not has_fixed_size(recipe.model.backbone):
            learning_rate = max(learning_rate, _MIN_CONVNET_LEARNING_RATE)
        overrides = {
            "model.size": candidate.shape,
            "model.widths": (recipe.model.widths or {}) | candidate.widths,
            "method.name": "erm",
            "parent.run": str(self._parent.directory.resolve()),
            "train.learning_rate": learning_rate,
            "train.rsc_probability": 0,
            "train.initial_size_fraction": 1,
            "train.head_only_fraction": 0,
            "train.frozen_stages": 0,
            "train.pretrained_fraction": 0,
            "train.oracle": False,
        }
        augment = recipe.augment.halve_strength()
        base_recipe = replace(recipe.without_teacher(), adapt=None, augment=augment)
        return override_recipe(base_recipe, overrides)

    def _select_epoch_count(self, recipe: Recipe, preprocess_config: PreprocessConfig) -> int:
        """Return the epochs that fit in a trial's budget, from 1 to twice the parent's."""
        trainer = self._build_trainer(recipe, preprocess_config)
        epoch_seconds = measure_step_time(trainer) * trainer.schedule.steps_per_epoch
        affordable_count = int(self._get_trial_budget_seconds() / epoch_seconds)
        return max(1, min(_MAX_EPOCH_FACTOR * trainer.schedule.epochs, affordable_count))

    def _build_trainer(self, recipe: Recipe, preprocess_config: PreprocessConfig) -> Trainer:
        setup = TrainingSetup(recipe, self._split, preprocess_config, self._device_context)
        return self._student_factory.build_trainer(setup)

    def _evaluate_student(
        self, candidate: Candidate, model: TrainingModel, preprocess_config: PreprocessConfig
    ) -> Trial:
        """Compare `model` with the parent on the validation images and their corrupted copies."""
        validation = self._split.validation
        clean_result = compare_predictions(
            validation,
            self._parent_predictions,
            self._predict_classes(
                model, iter_image_batches(validation, preprocess_config, EVAL_BATCH_SIZE)
            ),
            tolerance=self._tolerance,
        )
        corrupted_result = compare_predictions(
            self._corruption_index.as_domain(CORRUPTED_DOMAIN),
            self._parent_corrupted_predictions,
            self._predict_classes(model, self._iter_corrupted_batches(preprocess_config)),
        )
        source_drops = {name: result.accuracy_drop for name, result in clean_result.domains.items()}
        corrupted_drop = corrupted_result.domains[CORRUPTED_DOMAIN].accuracy_drop
        keeps_accuracy = (
            not clean_result.failures
            and max(source_drops.values()) <= self._tolerance
            and corrupted_drop <= SHIFT_TOLERANCE_FACTOR * self._tolerance
        )
        return Trial(
            size=candidate.shape,
            widths=candidate.widths,
            flops_reduction=candidate.flops_reduction,
            accuracy_drops=source_drops | {CORRUPTED_DOMAIN: corrupted_drop},
            keeps_accuracy=keeps_accuracy,
        )

    def _iter_corrupted_batches(self, preprocess_config: PreprocessConfig) -> Iterator[ImageArray]:
        """Corrupt at the parent's size and then resize, so that all models get the same images."""
        resize_config = PreprocessConfig(preprocess_config.height, preprocess_config.width)
        batches = iter_corrupted_batches(
            self._corruption_index, self._parent_preprocess_config, EVAL_BATCH_SIZE
        )
        for batch in batches:
            yield np.stack([to_pixels(image, resize_config) for image in batch])

    def _predict_classes(self, model: TrainingModel, batches: Iterable[ImageArray]) -> IndexArray:
        fp32_context = DeviceContext(self._device_context.device, "fp32")
        return np.concatenate(
            [decide_classes(model.predict_logits(batch, fp32_context)) for batch in batches]
        )


def _log_trial(trial: Trial) -> None:
    domain = trial.find_worst_domain()
    outcome = "Within the tolerance" if trial.keeps_accuracy else "Outside the tolerance"
    logger.info(
        f"{outcome}. Accuracy drop: {100 * trial.accuracy_drops[domain]:.1f} points in {domain}, "
        f"{100 * trial.accuracy_drops[CORRUPTED_DOMAIN]:.1f} on corrupted copies."
    )
