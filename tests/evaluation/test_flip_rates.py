import numpy as np
import pytest

from dgdeploy.evaluation.flip_rates import compare_flip_rates
from tests.helpers.indexes import make_index
from tests.helpers.predictions import corrupt_labels, make_card, make_logits


def compare_unlabelled(reference_predictions, logits):
    index = make_index(reference_predictions, ["site"] * len(logits)).without_labels()
    reference_logits = make_logits(reference_predictions)
    return compare_flip_rates(index, reference_logits, logits, make_card("int8"), tolerance=0.01)


@pytest.mark.parametrize(
    ("image_count", "flip_count", "expected_verdict"),
    [
        (361, 0, "pass"),
        (360, 0, "unproven"),
        (400, 40, "unproven"),
        (400, 41, "fail"),
        (20, 4, "unproven"),
        (20, 5, "fail"),
    ],
)
def test_compare_flip_rates_thresholds(image_count, flip_count, expected_verdict):
    reference_predictions = np.arange(image_count) % 4
    predictions = corrupt_labels(reference_predictions, slice(flip_count))
    domains, failures = compare_unlabelled(reference_predictions, make_logits(predictions, 4.5))
    row = domains["site"]
    assert row.verdict == expected_verdict
    assert row.flip_rate == flip_count / image_count
    assert row.accuracy is None
    assert bool(failures) == (expected_verdict == "fail")


def test_compare_flip_rates_fails_loss_of_rare_predicted_class():
    reference_predictions = np.r_[np.arange(1000) % 3, [3] * 10]
    predictions = corrupt_labels(reference_predictions, reference_predictions == 3)
    _, failures = compare_unlabelled(reference_predictions, make_logits(predictions, 4.5))
    assert failures == ["Of 10 images that the reference predicts as c3, 100.0% changed."]


def test_compare_flip_rates_fails_non_finite_logits():
    reference_predictions = np.arange(4)
    logits = make_logits(reference_predictions) * np.nan
    domains, failures = compare_unlabelled(reference_predictions, logits)
    assert domains["site"].verdict == "fail"
    assert failures == ["In domain site, 4 outputs are not finite."]
