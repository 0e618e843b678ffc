import numpy as np
import pytest

from dgdeploy.training.distillation.linear_probe import (
    fit_logistic_regression,
    fit_ridge_regression,
)


def fit_two_classes(features, label):
    targets = np.eye(2, dtype=np.float32)[label]
    return fit_logistic_regression(features, targets, np.ones(len(label)), l2_penalty=1e-3)


def test_logistic_regression_puts_boundary_between_imbalanced_classes():
    rng = np.random.default_rng(0)
    label = np.repeat([0, 1], [5000, 200])
    features = (rng.normal(size=(len(label), 1)) + 2 * label[:, None]).astype(np.float32)
    weight, bias = fit_two_classes(features, label)
    boundary = (bias[0] - bias[1]) / (weight[1, 0] - weight[0, 0])
    assert boundary == pytest.approx(1, abs=0.1)


def test_logistic_regression_ignores_feature_scale_and_offset():
    rng = np.random.default_rng(0)
    label = np.arange(100) % 2
    features = (rng.normal(size=(100, 5)) + label[:, None]).astype(np.float32)
    expected = fit_two_classes(features, label).compute_outputs(features)
    actual = fit_two_classes(50 * features + 7, label).compute_outputs(50 * features + 7)
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_ridge_regression_shrinks_exact_map_to_a_third():
    features = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]], np.float32) + 5
    weight = np.array([[3, 6]], np.float32)
    linear_map = fit_ridge_regression(features, (features - 5) @ weight.T + 4)
    np.testing.assert_allclose(linear_map.weight, weight / 3, atol=1e-5)
    np.testing.assert_allclose(linear_map.compute_outputs(features).mean(), 4, atol=1e-4)
