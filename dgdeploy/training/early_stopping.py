"""The rule that ends a run before its last epoch.

It is a function of the schedule and the stored metrics, so a resumed run stops at the same epoch as
an uninterrupted one. It never reads held-out accuracy.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence

from dgdeploy.artifacts.run_metadata import EpochMetrics
from dgdeploy.training.schedule import Schedule

PLATEAU_VALIDATION_COUNT = 3
MAX_ACCURACY_GAIN = 0.002
MAX_LOSS_DECREASE = 0.05
MIN_AVERAGED_FRACTION = 0.5
"""Of the full-size steps that the complete run would average."""


def should_stop_early(schedule: Schedule, epochs: Sequence[EpochMetrics]) -> bool:
    """Return whether a run stops after the last of `epochs`, its validated epochs so far."""
    step_count = epochs[-1].epoch * schedule.steps_per_epoch
    return compute_min_step_count(schedule) <= step_count < schedule.steps and has_converged(epochs)


def compute_min_step_count(schedule: Schedule) -> int:
    """Return the number of steps before which a run never stops.

    Accuracy in unseen domains keeps rising with the weight average after source validation has
    saturated, so the average must hold `MIN_AVERAGED_FRACTION` of its full-size steps. A run that
    averages no weights does not stop early. Nor does an adaptation, because source validation
    says nothing about the site.
    """
    recipe = schedule.recipe
    if recipe.adapt or not recipe.train.early_stopping:
        return schedule.steps

    def is_averaged_at_full_size(step: int) -> bool:
        is_full_size = schedule.get_image_shape(step) == recipe.model.shape
        return is_full_size and schedule.count_averaged_steps(step) > 0

    first_step = bisect_left(range(schedule.steps), True, key=is_averaged_at_full_size)
    return first_step + math.ceil(MIN_AVERAGED_FRACTION * (schedule.steps - first_step))


def has_converged(epochs: Sequence[EpochMetrics]) -> bool:
    """Return whether the last `PLATEAU_VALIDATION_COUNT` of `epochs` made no progress.

    Progress is a source validation accuracy above every earlier one, or a decrease in any training
    loss. The losses count because they are measured on augmented images, which a model still
    learns from after it classifies the validation images correctly.
    """
    earlier = epochs[:-PLATEAU_VALIDATION_COUNT]
    recent = epochs[-PLATEAU_VALIDATION_COUNT:]
    if not earlier:
        return False
    earlier_accuracy = max(epoch.validation for epoch in earlier)
    recent_accuracy = max(epoch.validation for epoch in recent)
    loss_decreases = [earlier[-1].losses[name] - loss for name, loss in recent[-1].losses.items()]
    return (
        recent_accuracy - earlier_accuracy <= MAX_ACCURACY_GAIN
        and max(loss_decreases) <= MAX_LOSS_DECREASE
    )
