"""Linear models on frozen embeddings."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from dgdeploy.array_types import FloatArray, IndexArray

TEACHER_L2_PENALTY = 5e-4
"""The `l2_penalty` of a teacher's classifier."""

_MAX_ITERATION_COUNT = 60
_RIDGE_STRENGTH = 2  # relative to the mean diagonal entry of the Gram matrix


class LinearMap(NamedTuple):
    """An affine function, with `weight` in the layout of `torch.nn.Linear`."""

    weight: FloatArray
    bias: FloatArray

    def compute_outputs(self, features: FloatArray) -> FloatArray:
        """Return one row of outputs for each row of `features`."""
        return features @ self.weight.T + self.bias


def encode_labels(label: IndexArray, class_count: int) -> FloatArray:
    """Return one-hot rows for `label`."""
    return np.asarray(label[:, None] == np.arange(class_count), np.float32)


def fit_logistic_regression(
    features: FloatArray, targets: FloatArray, weights: NDArray[np.float64], l2_penalty: float
) -> LinearMap:
    """Fit a multinomial logistic regression in which every class has the same total weight.

    Args:
        features: An array of shape (image, feature). Its offset and scale do not affect the logits.
        targets: Class probabilities, of shape (image, class).
        weights: Each image's relative weight within its class.
        l2_penalty: The coefficient of half the squared weights, for features of unit variance.

    Returns:
        The map from features to logits.
    """
    mean = features.mean(0)
    scale = max(float(np.sqrt(np.square(features - mean).sum(1).mean())), 1e-12)
    inputs = np.column_stack([(features - mean) / scale, np.ones(len(features))]).astype(np.float32)
    weighted_targets = targets * weights[:, None]
    weighted_targets /= weighted_targets.sum(0).clip(min=weights.min())
    weighted_targets /= weighted_targets.sum()
    image_weights = weighted_targets.sum(1, keepdims=True)
    shape = (inputs.shape[1], targets.shape[1])

    def compute_loss_and_gradient(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        coefficients = flat.reshape(shape)
        log_probabilities = special.log_softmax(inputs @ coefficients, axis=1)
        loss = -(weighted_targets * log_probabilities).sum() + l2_penalty * (flat @ flat) / 2
        residuals = image_weights * np.exp(log_probabilities) - weighted_targets
        return loss, (inputs.T @ residuals + l2_penalty * coefficients).ravel()

    solution = optimize.minimize(
        compute_loss_and_gradient,
        np.zeros(shape).ravel(),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": _MAX_ITERATION_COUNT},
    )
    coefficients = solution.x.reshape(shape)
    weight = coefficients[:-1].T / scale
    bias = coefficients[-1] - weight @ mean
    return LinearMap(weight.astype(np.float32), bias.astype(np.float32))


def fit_ridge_regression(features: FloatArray, targets: FloatArray) -> LinearMap:
    """Return the strongly regularized least-squares map from `features` to `targets`."""
    feature_mean = features.mean(0)
    target_mean = targets.mean(0)
    centered = features - feature_mean
    gram = (centered.T @ centered).astype(np.float64)
    penalty = _RIDGE_STRENGTH * gram.diagonal().mean() + 1e-12
    weight = np.linalg.solve(
        gram + penalty * np.eye(len(gram)), centered.T @ (targets - target_mean)
    ).T
    bias = target_mean - weight @ feature_mean
    return LinearMap(weight.astype(np.float32), bias.astype(np.float32))
