"""Seeded simulations of the parity check. `pytest -s` prints the tables of docs/parity.md."""

from dataclasses import replace

import numpy as np
import pytest

from dgdeploy.data.loader import select_calibration_images
from dgdeploy.evaluation.gate import compare_predictions
from dgdeploy.evaluation.source_domains import resolve_source_domains
from tests.helpers.indexes import make_index
from tests.helpers.predictions import CLASS_COUNT, corrupt_labels


def make_grouped_index(group_sizes):
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    return make_index(groups % CLASS_COUNT, ["site"] * len(groups), groups)


def simulate_failure_rate(group_count, correlation, lost_rate, gained_rate, trial_count):
    """Each group draws its rates from a Dirichlet distribution with this intraclass correlation."""
    frame_count = max(10, 480 // group_count)
    index = make_grouped_index([frame_count] * group_count)
    generator = np.random.default_rng(0)
    rates = np.array([lost_rate, gained_rate, 1 - lost_rate - gained_rate])
    failure_count = 0
    for _ in range(trial_count):
        group_rates = generator.dirichlet(rates * (1 / correlation - 1), group_count)
        frame_rates = group_rates.repeat(frame_count, axis=0)
        draws = generator.random(len(index))
        expected = corrupt_labels(index.label, draws > 1 - frame_rates[:, 1])
        actual = corrupt_labels(index.label, draws < frame_rates[:, 0])
        failure_count += compare_predictions(index, expected, actual).verdict == "fail"
    return failure_count / trial_count


@pytest.mark.parametrize("group_count", [3, 16, 200])
def test_compare_predictions_false_alarm_rate_and_power(group_count):
    correlations = (0.001, 0.5, 0.99)
    false_alarms = [
        simulate_failure_rate(group_count, correlation, 0.01, 0.01, 400)
        for correlation in correlations
    ]
    power = {
        (drop, correlation): simulate_failure_rate(group_count, correlation, drop + 0.01, 0.01, 100)
        for drop in (0.05, 0.25, 0.5)
        for correlation in correlations[:2]
    }
    print(f"\n{group_count} groups: false alarms {false_alarms}, power {power}")
    assert max(false_alarms) <= 0.05
    assert min(power[0.25, 0.001], power[0.5, 0.001]) >= 0.99
    assert power[0.5, 0.5] >= 0.85


@pytest.mark.parametrize("drop", [0.25, 0.6, 0.99])
@pytest.mark.parametrize(
    "group_sizes", [[100], [50, 50], [40] * 3, [25] * 4, [20] * 16, [900] + [2] * 15]
)
def test_compare_predictions_fails_large_drop_in_any_groups(group_sizes, drop):
    index = make_grouped_index(group_sizes)
    indices = np.arange(len(index))
    for mask in (indices < drop * len(index), indices * drop % 1 < drop):
        result = compare_predictions(index, index.label, corrupt_labels(index.label, mask))
        assert result.verdict == "fail"


def test_compare_predictions_fails_one_class_in_two_groups():
    groups = np.arange(800) // 20
    index = make_index(groups // 2, ["site"] * 800, groups)
    result = compare_predictions(index, index.label, np.maximum(index.label, 1))
    assert [failure.split(",")[0] for failure in result.failures] == ["In class c0"]


def test_compare_predictions_fails_one_class_of_one_domain():
    groups = np.arange(1600) // 20
    index = make_index(groups % 10, np.where(groups < 20, "night", "day"), groups)
    actual = corrupt_labels(index.label, (groups < 20) & (index.label == 0))
    result = compare_predictions(index, index.label, actual)
    assert result.failures[0].startswith("In class c0 of domain night, accuracy dropped by 100.0")


@pytest.fixture(scope="module")
def evaluation():
    """1,382 images: three source domains, the smallest with 29, and a held-out one."""
    domains = np.repeat(["a", "b", "small", "unseen"], [160, 193, 29, 1000])
    return make_index(np.arange(len(domains)) % CLASS_COUNT, domains)


@pytest.fixture(scope="module")
def train():
    domains = np.repeat(["a", "b", "small"], [1440, 1737, 261])
    return make_index(np.arange(len(domains)) % CLASS_COUNT, domains)


def simulate_verdict(evaluation, train, generator, flip_rate, drops):
    """Return the result for `drops`, by domain, where `flip_rate` of held-out predictions change.

    A quarter as many change in source validation, and half of that in training images.
    """

    def predict(index, scale=0.5):
        drop = np.array(drops)[index.domain]
        gained_rate = np.array([0.25, 0.25, 0.25, 1])[index.domain] * (flip_rate - 0.001) / 2
        draws = generator.random(len(index)) / scale
        return (
            corrupt_labels(index.label, draws < gained_rate),
            corrupt_labels(index.label, (draws >= gained_rate) & (draws < 2 * gained_rate + drop)),
        )

    result = compare_predictions(evaluation, *predict(evaluation, 1), ("unseen",))
    return resolve_source_domains(result, evaluation, ("unseen",), 0.01, train, predict)


@pytest.mark.parametrize(
    ("flip_rate", "drops", "verdict", "min_rate", "max_rate"),
    [
        (0.01, [0.001] * 4, "pass", 0.7, 1),
        (0.02, [0.001] * 4, "pass", 0.4, 1),
        (0.01, [0.001, 0.001, 0.001, 0.015], "pass", 0, 0.02),
        (0.01, [0.001, 0.001, 0.05, 0.001], "pass", 0, 0.1),
        (0.01, [0.001, 0.001, 0.001, 0.05], "fail", 0.99, 1),
    ],
)
def test_resolve_source_domains_verdict_rates(
    evaluation, train, flip_rate, drops, verdict, min_rate, max_rate
):
    generator = np.random.default_rng(0)
    verdicts = [
        simulate_verdict(evaluation, train, generator, flip_rate, drops).verdict for _ in range(100)
    ]
    print("\n", flip_rate, drops, {name: verdicts.count(name) for name in sorted(set(verdicts))})
    assert min_rate <= verdicts.count(verdict) / 100 <= max_rate


def resolve_with_losses(evaluation, train, lost_indices=(), training_drop=0.0):
    def predict(index):
        assert not np.isin(index.file_hash, select_calibration_images(train).file_hash).any()
        return index.label, corrupt_labels(index.label, index.file_hash % 100 < 100 * training_drop)

    actual = corrupt_labels(evaluation.label, np.isin(np.arange(len(evaluation)), lost_indices))
    result = compare_predictions(evaluation, evaluation.label, actual, ("unseen",))
    return resolve_source_domains(result, evaluation, ("unseen",), 0.01, train, predict)


def test_resolve_source_domains_uses_training_images_as_evidence(evaluation, train):
    result = resolve_with_losses(evaluation, train, lost_indices=[360])
    row = result.domains["small"]
    assert (row.verdict, row.pooled, row.images, row.lost) == ("pass", True, 29, 1)
    assert 200 < result.training_evidence["small"].images < 261
    assert resolve_with_losses(evaluation, train, lost_indices=[360, 361]).verdict == "unproven"
    assert resolve_with_losses(evaluation, train, training_drop=0.05).verdict == "unproven"
    assert resolve_with_losses(evaluation, train, training_drop=0.3).verdict == "fail"


def test_resolve_source_domains_without_training_images(evaluation):
    assert resolve_with_losses(evaluation, None).verdict == "pass"
    assert resolve_with_losses(evaluation, None, lost_indices=[360]).verdict == "unproven"


def test_resolve_source_domains_never_pools_a_held_out_domain(evaluation):
    index = replace(evaluation, domains=("a", "b", "unseen", "large"))
    assert resolve_with_losses(index, None).domains["unseen"].verdict == "unproven"
