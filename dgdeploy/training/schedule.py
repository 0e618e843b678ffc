"""The learning rate, image size and weight averaging, as functions of the step index."""

import math
from dataclasses import dataclass

from dgdeploy.config.schema import Recipe
from dgdeploy.training.defaults import get_peak_learning_rate
from dgdeploy.training.models.backbones import has_fixed_size

DEFAULT_EPOCHS = 6
MIN_STEPS = 300  # a few hundred images need more epochs, not fewer steps
_ADAPTATION_EPOCH_COUNT = 4  # each ends with validation and a saved state
_MAX_VALIDATION_COUNT = 20
_WARMUP_FRACTION = 0.05
_FULL_SIZE_START_FRACTION = 0.75
_MIN_IMAGE_SIDE = 96
_HEAD_RATE_MULTIPLIER = 10  # new layers learn faster than pretrained ones
_RESIZE_COUNT = 3  # each image size needs its own kernels
_SIDE_MULTIPLE = 32


@dataclass(frozen=True)
class Schedule:
    """The length of a run, and its learning rate, image size and averaging at each step."""

    recipe: Recipe
    image_count: int
    resizes: bool = True
    """False if the backbone only runs at the model's size."""

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches that hold `image_count` images, or a part of `adapt.steps`."""
        if self.recipe.adapt:
            return math.ceil(self.recipe.adapt.steps / _ADAPTATION_EPOCH_COUNT)
        return math.ceil(self.image_count / self.recipe.train.batch_size)

    @property
    def epochs(self) -> int:
        """The recipe's epochs, or the default for this many images."""
        if self.recipe.adapt:
            return _ADAPTATION_EPOCH_COUNT
        min_epochs = math.ceil(MIN_STEPS / self.steps_per_epoch)
        return self.recipe.train.epochs or max(DEFAULT_EPOCHS, min_epochs)

    @property
    def steps(self) -> int:
        """The number of steps in the run."""
        return self.epochs * self.steps_per_epoch

    @property
    def validated_epochs(self) -> list[int]:
        """The epochs after which the model is validated: at most 20, evenly spaced."""
        interval = math.ceil(self.epochs / _MAX_VALIDATION_COUNT)
        return [*range(interval, self.epochs, interval), self.epochs]

    def is_head_only(self, step: int) -> bool:
        """Whether only new layers train, so that their initial gradients spare the backbone."""
        return step < self._backbone_start_step

    def count_averaged_steps(self, step: int) -> int:
        """Return how many earlier steps the weight average holds. At 0, `step` replaces it."""
        return max(0, step - int(self.recipe.train.swa_start_fraction * self.steps))

    def get_learning_rates(self, step: int) -> tuple[float, float]:
        """Return the backbone's and the new layers' rates: a warmup, then cosine decay to 20%."""
        decay_factor = 0.6 + 0.4 * math.cos(math.pi * step / self.steps)
        rate = get_peak_learning_rate(self.recipe) * decay_factor
        warmup_factor = min(
            1.0, max(0, step + 1 - self._backbone_start_step) / (_WARMUP_FRACTION * self.steps)
        )
        has_untrained_head = self.recipe.model.pretrained and not self.recipe.adapt
        head_factor = _HEAD_RATE_MULTIPLIER if has_untrained_head else warmup_factor
        return rate * warmup_factor, rate * head_factor

    def get_image_shape(self, step: int) -> tuple[int, int]:
        """Return the height and width at `step`. Early steps use smaller images, for speed."""
        full_shape = self.recipe.model.shape
        initial_scale = max(
            self.recipe.train.initial_size_fraction, _MIN_IMAGE_SIDE / min(full_shape)
        )
        if initial_scale >= 1 or not self.resizes or has_fixed_size(self.recipe.model.backbone):
            return full_shape
        stage = int(_RESIZE_COUNT * step / (_FULL_SIZE_START_FRACTION * self.steps))
        if stage >= _RESIZE_COUNT:
            return full_shape
        scale = initial_scale + (1 - initial_scale) * stage / _RESIZE_COUNT
        height, width = (
            min(side, _SIDE_MULTIPLE * round(side * scale / _SIDE_MULTIPLE)) for side in full_shape
        )
        return height, width

    def list_reduced_shapes(self) -> list[tuple[int, int]]:
        """Return the image sizes of the run, other than the model's own."""
        steps = range(0, self.steps, max(1, self.steps // 16))  # a size lasts a quarter of the run
        return sorted({self.get_image_shape(step) for step in steps} - {self.recipe.model.shape})

    @property
    def _backbone_start_step(self) -> int:
        if not self.recipe.model.pretrained:
            return 0
        return int(self.recipe.train.head_only_fraction * self.steps)
