"""Moves a fine-tuned backbone part of the way back to its pretrained weights (WiSE-FT).

Wortsman et al., CVPR 2022. Fine-tuning overwrites pretrained features that the source domains do
not need, but a new site may. The interpolated model has the same size and speed.
"""

import copy
import logging
from collections.abc import Callable

from torch import nn

from dgdeploy.training.checkpoint import StateDict

logger = logging.getLogger(__name__)

MAX_VALIDATION_DROPS = {2: 0.1, 1: 0.01}
"""The largest accepted drop in validation accuracy at each multiple of the fraction.

If the pretrained features cannot tell the classes apart, accuracy falls to chance at about twice
the default fraction. Before that, validation can look intact while unseen domains already lose.
The multiple 1 is last, so that the model keeps those weights.
"""


def interpolate_weights(
    backbone: nn.Module,
    pretrained_weights: StateDict,
    fraction: float,
    validation_accuracy: float,
    compute_accuracy: Callable[[], float],
) -> float:
    """Interpolate `backbone` in place, unless source validation rejects it.

    Args:
        backbone: The backbone of the selected epoch, whose parameters require no gradient.
        pretrained_weights: The initial values of its trained parameters. If empty, nothing changes.
        fraction: The value of `train.pretrained_fraction`.
        validation_accuracy: The balanced source validation accuracy of the selected epoch.
        compute_accuracy: Returns that accuracy for the current weights of `backbone`.

    Returns:
        The fraction of the pretrained weights in `backbone`: `fraction`, or 0.
    """
    if not pretrained_weights:
        return 0
    fine_tuned_weights = copy.deepcopy(backbone.state_dict())
    for multiple, max_drop in MAX_VALIDATION_DROPS.items():
        checked_fraction = min(1, multiple * fraction)
        for name, pretrained_weight in pretrained_weights.items():
            weight = fine_tuned_weights[name]
            interpolated_weight = weight.lerp(pretrained_weight.to(weight.device), checked_fraction)
            backbone.get_parameter(name).copy_(interpolated_weight)
        accuracy = compute_accuracy()
        logger.info(f"With {checked_fraction:.0%} pretrained weights: validation {accuracy:.1%}")
        if accuracy < validation_accuracy - max_drop:
            logger.info(f"That is below {validation_accuracy:.1%}, so none are mixed in.")
            backbone.load_state_dict(fine_tuned_weights)
            return 0
    return fraction
