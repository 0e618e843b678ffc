import numpy as np
import pytest
from scipy import optimize, stats

from dgdeploy.evaluation.statistics import PairedCounts, apply_holm_correction, compute_tango_bound


def make_counts(lost, gained):
    return PairedCounts.from_independent_images(1000, lost, gained)


@pytest.mark.parametrize("image_count", [20, 200, 2000])
@pytest.mark.parametrize(
    ("loss_rate", "gain_rate"),
    [(0.0014, 0), (0.01, 0), (0.014, 0), (0.02, 0.01), (0.03, 0.03), (0.12, 0), (0.15, 0.05)],
)
def test_tango_bound_has_95_percent_coverage(image_count, loss_rate, gain_rate):
    draws = np.random.default_rng(0).multinomial(
        image_count, [loss_rate, gain_rate, 1 - loss_rate - gain_rate], 20_000
    )
    outcomes, counts = np.unique(draws[:, :2], axis=0, return_counts=True)
    is_covered = [
        compute_tango_bound(lost, gained, image_count) >= loss_rate - gain_rate
        for lost, gained in outcomes
    ]
    assert np.average(is_covered, weights=counts) >= 0.95


@pytest.mark.parametrize(
    ("lost", "gained", "sample_size"), [(9, 3, 100), (1, 7, 40), (60, 50, 2000)]
)
def test_tango_bound_is_critical_value_of_score_test(lost, gained, sample_size):
    drop = compute_tango_bound(lost, gained, sample_size)

    def compute_negative_log_likelihood(gain):
        probabilities = [gain + drop, gain, 1 - 2 * gain - drop]
        return -np.dot([lost, gained, sample_size - lost - gained], np.log(probabilities))

    limits = (max(0, -drop) + 1e-9, (1 - drop) / 2 - 1e-9)
    gain = optimize.minimize_scalar(
        compute_negative_log_likelihood, bounds=limits, options={"xatol": 1e-10}
    ).x
    score = (sample_size * drop - (lost - gained) - 0.5) / np.sqrt(
        sample_size * (2 * gain + drop * (1 - drop))
    )
    assert score == pytest.approx(stats.norm.ppf(0.95), abs=1e-4)


def test_tango_bound_at_extreme_counts():
    assert compute_tango_bound(5, 0, 5) == 1
    assert -1 < compute_tango_bound(0, 5, 5) < 0
    assert compute_tango_bound(0, 0, 361) <= 0.01 < compute_tango_bound(0, 0, 360)


@pytest.mark.parametrize(("lost", "gained"), [(5, 0), (12, 4), (0, 3), (40, 41)])
def test_p_value_equals_exact_mcnemar_test(lost, gained):
    expected = stats.binomtest(lost, lost + gained, alternative="greater").pvalue
    assert make_counts(lost, gained).compute_p_value() == pytest.approx(expected)


def test_holm_correction_counts_only_testable_subsets():
    assert apply_holm_correction([make_counts(5, 0)] + [make_counts(1, 1)] * 1000)[0]
    assert apply_holm_correction([make_counts(5, 0), make_counts(9, 9)]) == [False, False]
    assert apply_holm_correction([make_counts(5, 0), make_counts(9, 0)]) == [True, True]
