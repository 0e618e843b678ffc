import numpy as np
import pytest
from msgspec.structs import replace

from dgdeploy.evaluation.review_parity import compare_review_decisions
from dgdeploy.runtime.card import Calibration
from tests.helpers.indexes import make_index
from tests.helpers.predictions import CLASS_COUNT, make_card, make_logits


def compare_after_release(released_count, has_labels=True, **targets):
    """Move errors of class c0 out of review, without changing any predicted class."""
    labels = np.arange(100 * CLASS_COUNT) // 100
    index = make_index(labels, np.zeros_like(labels))
    reference_logits = make_logits(labels)
    reference_logits[:60, 1] = 5.5
    logits = reference_logits.copy()
    logits[:released_count, 1] = 7
    calibration = Calibration(
        id="0", site="site", image_count=400, review_margins=(1, 0, 0, 0), **targets
    )
    card = replace(make_card("int8"), calibration=calibration)
    index = index if has_labels else index.without_labels()
    return compare_review_decisions(index, reference_logits, logits, card, 0.01).verdict


@pytest.mark.parametrize(
    ("released_count", "targets", "expected"),
    [
        (0, {"recall": {"c0": 0.95}}, "pass"),
        (2, {"recall": {"c0": 0.95}}, "unproven"),
        (1, {"recall": {"c0": 0.995}}, "unproven"),
        (3, {"recall": {"c0": 0.98}}, "fail"),
        (10, {"recall": {"c0": 0.95}}, "fail"),
        (10, {"recall": {"c2": 0.95}}, "pass"),
        (1, {"max_error": 0.02}, "pass"),
        (10, {"max_error": 0.02}, "fail"),
    ],
)
def test_compare_review_decisions_detects_lost_target(released_count, targets, expected):
    assert compare_after_release(released_count, **targets) == expected


@pytest.mark.parametrize(("count", "expected"), [(1, "pass"), (10, "unproven"), (60, "fail")])
def test_compare_review_decisions_tests_review_rate_without_labels(count, expected):
    assert compare_after_release(count, has_labels=False, recall={"c0": 0.95}) == expected
