from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from dgdeploy.data.index import DatasetIndex, Sample
from dgdeploy.evaluation.classification_metrics import (
    ScoredImages,
    compute_accuracy_interval,
    compute_classification_metrics,
    compute_domain_metrics,
)
from dgdeploy.evaluation.reports.error_gallery import select_confident_errors


def make_scored(labels, predicted, confidence=1.0, groups=None):
    samples = [Sample(f"{number}.png", "abc"[label]) for number, label in enumerate(labels)]
    hashes = np.arange(len(labels), dtype=np.uint64)
    index = DatasetIndex.from_samples(Path(), samples, hashes, hashes if groups is None else groups)
    confidence = np.broadcast_to(confidence, len(labels))
    return ScoredImages(index.with_classes(tuple("abc")), np.array(predicted), confidence)


@pytest.mark.parametrize("correct_count", [0, 1, 17, 40])
def test_accuracy_interval_is_exact_for_independent_images(correct_count):
    interval = compute_accuracy_interval(np.arange(40) < correct_count, np.arange(40))
    assert interval == pytest.approx(tuple(stats.binomtest(correct_count, 40).proportion_ci()))


def test_accuracy_interval_covers_the_accuracy_of_correlated_frames():
    generator = np.random.default_rng(0)
    covered_count = 0
    for _ in range(300):
        groups = np.repeat(np.arange(15), generator.integers(1, 60, 15))
        lower, upper = compute_accuracy_interval((generator.random(15) < 0.7)[groups], groups)
        covered_count += lower <= 0.7 <= upper
    assert covered_count >= 285


def test_classification_metrics_match_a_worked_example():
    scored = make_scored([0, 0, 0, 1], [0, 0, 2, 0], [0.95, 1.0, 0.55, 0.51])
    metrics = compute_classification_metrics(scored)
    assert metrics.confusion == {"a": {"a": 2, "c": 1}, "b": {"a": 1}}
    assert [(row.precision, row.recall, row.f1) for row in metrics.classes.values()] == [
        (2 / 3, 2 / 3, 2 / 3),
        (None, 0, 0),
        (0, None, None),
    ]
    assert metrics.ece == pytest.approx((0.025 + 0.53) / 2)


@pytest.mark.parametrize(
    ("labels", "predicted", "expected_rating"),
    [
        ([0, 1] * 50, [0, 1] * 50, "good"),
        ([0, 1] * 3, [0, 1] * 3, "fair"),
        ([0] * 990 + [1] * 10, [0] * 1000, "poor"),
    ],
    ids=["accurate", "few images", "misses the rare class"],
)
def test_domain_metrics_rating(labels, predicted, expected_rating):
    assert (
        compute_domain_metrics(make_scored(labels, predicted), "unseen").rating == expected_rating
    )


def test_select_confident_errors_shows_one_frame_per_group():
    groups = np.array([1, 1, 2, 3], np.uint64)
    scored = make_scored([0] * 4, [1, 1, 1, 0], [0.8, 0.9, 0.95, 1.0], groups)
    assert select_confident_errors(scored).tolist() == [2, 1]
