"""Simulations of the review thresholds' guarantees. `pytest -s` prints the measured rates."""

import dataclasses

import numpy as np
import pytest

from dgdeploy import DgdeployError
from dgdeploy.evaluation.review_parity import ReviewOutcomes
from dgdeploy.evaluation.thresholds import check_label_counts, fit_review_margins
from tests.helpers.indexes import make_index

CLASS_COUNT = 3
GROUP_COUNT = 600


def sample_site(random, group_count, frame_count=1):
    """Return labels and overconfident logits. The frames of a group are almost equal."""
    labels = random.choice(CLASS_COUNT, group_count, p=[0.2, 0.3, 0.5])
    logits = 6 * np.eye(CLASS_COUNT)[labels] + random.normal(0, 3, (group_count, CLASS_COUNT))
    logits = logits.repeat(frame_count, axis=0)
    return labels.repeat(frame_count), np.float32(logits + random.normal(0, 0.1, logits.shape))


def replace_labels(index, labels):
    return dataclasses.replace(index, optional_label=labels)


def make_grouped_index(group_count, frame_count=1):
    groups = np.arange(group_count).repeat(frame_count)
    return make_index(groups % CLASS_COUNT, np.zeros_like(groups), groups)


@pytest.mark.parametrize(
    ("recall", "max_error", "frame_count"),
    [
        ({"c0": 0.95}, None, 1),
        ({"c0": 0.95}, None, 5),
        ({"c0": 0.95, "c1": 0.95, "c2": 0.95}, None, 1),
        ({}, 0.05, 1),
        ({}, 0.05, 5),
        ({"c0": 0.95}, 0.08, 1),
    ],
)
def test_fit_review_margins_meets_targets_in_95_percent_of_draws(recall, max_error, frame_count):
    random = np.random.default_rng(0)
    index = make_grouped_index(GROUP_COUNT, frame_count)
    site_labels, site_logits = sample_site(random, 20_000)
    site = replace_labels(index, site_labels)
    trial_count = 200 if max_error else 400
    violation_count = 0
    review_rates = []
    for _ in range(trial_count):
        labels, logits = sample_site(random, GROUP_COUNT, frame_count)
        try:
            margins = fit_review_margins(replace_labels(index, labels), logits, recall, max_error)
        except DgdeployError:
            continue
        outcomes = ReviewOutcomes.from_logits(site, site_logits, margins)
        is_met = [
            outcomes.is_recalled[site_labels == index.classes.index(name)].mean() >= target
            for name, target in recall.items()
        ]
        is_met.append(outcomes.compute_error_rate(site_labels >= 0) <= (max_error or 1))
        violation_count += not all(is_met)
        review_rates.append(outcomes.needs_review.mean())
    success_rate = 1 - violation_count / trial_count
    print(
        f"\n{recall} {max_error} x{frame_count}: {violation_count} of {trial_count} violate, "
        f"{len(review_rates)} stored, review {np.mean(review_rates):.1%}"
    )
    assert success_rate >= 0.95
    assert len(review_rates) >= 0.85 * trial_count
    assert np.mean(review_rates) < 0.6  # reviewing every image would meet any target


@pytest.mark.parametrize(
    ("recall", "expected_count"),
    [({"c0": 0.95}, 59), ({"c0": 0.99}, 299), ({"c0": 0.95, "c1": 0.5}, 72)],
)
def test_check_label_counts_requires_wilks_sample_size_in_groups(recall, expected_count):
    check_label_counts(make_grouped_index(3 * expected_count), recall, None)
    with pytest.raises(DgdeployError, match=f"at least {expected_count} .* label 1 more"):
        check_label_counts(make_grouped_index(3 * (expected_count - 1), 4), recall, None)


def test_fit_review_margins_covers_one_large_hard_group():
    groups = np.concatenate([np.arange(600), np.zeros(100, int)])
    index = make_index(groups % CLASS_COUNT, np.zeros_like(groups), groups)
    logits = np.float32(5 * np.eye(CLASS_COUNT)[np.where(groups == 0, 1, index.label)])
    margins = fit_review_margins(index, logits, {"c0": 0.95}, None)
    assert ReviewOutcomes.from_logits(index, logits, margins).is_recalled.all()


def test_fit_review_margins_reviews_nothing_for_perfect_model():
    index = make_grouped_index(600)
    logits = np.float32(np.eye(CLASS_COUNT)[index.label])
    assert fit_review_margins(index, logits, {"c0": 0.95}, 0.05) == (0, 0, 0)


def test_fit_review_margins_rejects_unreachable_max_error():
    logits = np.random.default_rng(0).normal(size=(600, CLASS_COUNT)).astype(np.float32)
    with pytest.raises(DgdeployError, match="No threshold is shown to meet --max-error 5,"):
        fit_review_margins(make_grouped_index(600), logits, {}, 0.05)
