"""Temperature scaling of a classifier's logits."""

import numpy as np
from scipy import optimize, special

from dgdeploy.array_types import FloatArray, IndexArray

_LOG_TEMPERATURE_BOUNDS = (-3, 3)


def fit_temperature(logits: FloatArray, labels: IndexArray) -> float:
    """Return the divisor of `logits` that maximizes the likelihood of `labels`.

    This is temperature scaling (Guo et al., ICML 2017). If every prediction is correct, its optimum
    is 0. As in Platt scaling, the loss therefore counts one more image with a uniform label.
    """
    smoothing = 1 / (len(labels) + 1)

    def compute_loss(log_temperature: float) -> float:
        scaled_logits = logits.astype(float) / np.exp(log_temperature)
        class_losses = -special.log_softmax(scaled_logits, axis=1)
        label_loss = class_losses[np.arange(len(labels)), labels].mean()
        return float((1 - smoothing) * label_loss + smoothing * class_losses.mean())

    result = optimize.minimize_scalar(
        compute_loss, bounds=_LOG_TEMPERATURE_BOUNDS, method="bounded"
    )
    return round(float(np.exp(result.x)), 4)
