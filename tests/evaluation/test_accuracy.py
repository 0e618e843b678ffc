import numpy as np
import pytest

from dgdeploy.evaluation.accuracy import assess_accuracy
from dgdeploy.evaluation.gate import compare_predictions
from tests.helpers.indexes import make_index


def test_assess_accuracy_rarely_reports_random_predictions_above_chance():
    generator = np.random.default_rng(0)
    index = make_index(np.arange(200) % 4, ["site"] * 200)
    findings = [assess_accuracy(index, generator.integers(0, 4, 200)) for _ in range(300)]
    assert sum(finding.status != "chance" for finding in findings) <= 9


@pytest.mark.parametrize(
    ("labels", "predictions", "expected_status"),
    [
        ([0] * 95 + [1] * 5, [0] * 100, "chance"),
        ([0] * 95 + [1] * 5, [0] * 95 + [1] * 5, "above_chance"),
        ([0] * 30, [0] * 30, "above_chance"),
        ([0, 1], [0, 1], "inconclusive"),
        ([0, 1] * 20, [1, 0] * 20, "chance"),
    ],
)
def test_assess_accuracy_status(labels, predictions, expected_status):
    index = make_index(labels, ["site"] * len(labels))
    assert assess_accuracy(index, np.array(predictions)).status == expected_status


def test_min_recall_applies_per_domain_with_enough_images():
    index = make_index(np.arange(464) % 2, np.repeat(["day", "night", "rare"], [400, 60, 4]))
    predictions = index.label.copy()
    predictions[404:] = 1
    result = compare_predictions(index, predictions, predictions, min_recall=0.15)
    assert result.failures == [
        "In class c0 of domain night, recall is 6.7%, below the minimum of 15.0%."
    ]
    assert (result.verdict, result.parity) == ("fail", "unproven")
