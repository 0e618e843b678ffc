"""The detection of a wrong class output_indices or input convention, on simulated predictions."""

import numpy as np
import pytest

from dgdeploy import DgdeployError
from dgdeploy.data.normalization import BYTE_RANGE, IMAGENET, SIGNED_RANGE
from dgdeploy.evaluation.import_settings import check_import_settings, find_class_mapping


def simulate_predictions(generator, labels, accuracy):
    random_predictions = generator.integers(0, labels.max() + 1, len(labels))
    return np.where(generator.random(len(labels)) < accuracy, labels, random_predictions)


def check_settings(predict, labels):
    output_indices = list(range(labels.max() + 1))
    check_import_settings(
        predict, labels, [f"c{index}" for index in output_indices], output_indices, IMAGENET
    )


@pytest.mark.parametrize(
    ("class_count", "cycle"), [(2, [0, 1]), (12, [3, 4]), (100, [7, 91]), (100, [5, 50, 6, 99])]
)
def test_find_class_mapping_detects_cycle(class_count, cycle):
    labels = np.arange(class_count).repeat(10)
    outputs = np.arange(class_count)
    outputs[cycle] = np.roll(cycle, 1)
    for seed in range(10):
        predictions = outputs[simulate_predictions(np.random.default_rng(seed), labels, 0.85)]
        mapping = find_class_mapping(predictions, labels, class_count)
        np.testing.assert_array_equal(mapping, np.argsort(outputs))


def test_find_class_mapping_detects_reversal_with_two_images_per_class():
    labels = np.arange(100).repeat(2)
    np.testing.assert_array_equal(
        find_class_mapping(99 - labels, labels, 100), np.arange(100)[::-1]
    )


def test_find_class_mapping_ignores_one_sided_confusion():
    labels = np.arange(4).repeat(30)
    assert find_class_mapping(np.array([1, 2, 2, 3])[labels], labels, 4) is None


@pytest.mark.parametrize(("class_count", "images_per_class"), [(2, 128), (12, 10), (100, 2)])
@pytest.mark.parametrize("accuracy", [0, 0.3, 0.7])
def test_check_import_settings_accepts_weak_model(class_count, images_per_class, accuracy):
    """Every alternative is as accurate as the given settings, with independent errors."""
    generator = np.random.default_rng(0)
    labels = np.arange(class_count).repeat(images_per_class)
    for _ in range(5):
        check_settings(
            lambda indices, _: simulate_predictions(generator, labels, accuracy)[indices], labels
        )


@pytest.mark.parametrize(
    ("expected", "outputs", "pattern"),
    [
        (IMAGENET._replace(channels="bgr"), [0, 1, 2], r"with --channels bgr\. "),
        (SIGNED_RANGE, [0, 1, 2], r"model\.std=\[0\.5,0\.5,0\.5\]"),
        (BYTE_RANGE, [0, 1, 2], r"model\.std=\[0\.003921569,"),
        (BYTE_RANGE, [1, 2, 0], r"model\.std=.* and --classes c2,c0,c1 "),
    ],
)
def test_check_import_settings_names_better_settings(expected, outputs, pattern):
    labels = np.arange(3).repeat(20)

    def predict(indices, preprocessing):
        return (
            np.array(outputs)[labels[indices]]
            if preprocessing == expected
            else np.zeros_like(indices)
        )

    with pytest.raises(DgdeployError, match=pattern):
        check_settings(predict, labels)
