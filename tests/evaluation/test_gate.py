import numpy as np
import pytest

from dgdeploy.evaluation.gate import compare_logits
from tests.helpers.indexes import make_index
from tests.helpers.predictions import corrupt_labels, make_card, make_logits


def compare_classes(labels, domains, reference_predictions, predictions, groups=None, **options):
    """Run `compare_logits` on logits that differ by more than rounding."""
    return compare_logits(
        make_index(labels, domains, groups),
        make_logits(reference_predictions),
        make_logits(predictions, margin=4.5),
        make_card("int8"),
        **options,
    )


def test_compare_logits_false_alarm_rate_over_200_small_domains():
    """Each prediction changes with a probability of 10%, and is lost or gained equally often."""
    failure_count = 0
    for seed in range(40):
        generator = np.random.default_rng(seed)
        domains = np.repeat(np.arange(200), generator.integers(5, 60, 200))
        labels = generator.integers(0, 4, len(domains))
        draws = generator.random(len(domains))
        reference_predictions = corrupt_labels(labels, draws < 0.05)
        predictions = corrupt_labels(labels, draws > 0.95)
        result = compare_classes(labels, domains, reference_predictions, predictions)
        failure_count += result.verdict == "fail"
    assert failure_count <= 2  # the significance level is 5%


def test_compare_logits_fails_drop_confined_to_one_domain():
    labels = np.arange(4000) % 4
    domains = ["big"] * 3800 + ["night"] * 200
    result = compare_classes(labels, domains, labels, corrupt_labels(labels, slice(3800, 3812)))
    assert result.verdict == "fail"
    assert [row.verdict for row in result.domains.values()] == ["pass", "fail"]
    assert result.failures == [
        "In domain night, accuracy dropped by 6.0 points "
        "(12 correct predictions lost, 0 gained, of 200 images)."
    ]


def test_compare_logits_fails_loss_of_rare_class():
    labels = np.r_[np.arange(2000) % 3, [3] * 15]
    result = compare_classes(
        labels, ["line"] * len(labels), labels, corrupt_labels(labels, labels == 3)
    )
    assert result.verdict == "fail"
    assert [failure.split(",")[0] for failure in result.failures] == ["In class c3"]


def test_compare_logits_fails_drop_significant_only_when_pooled():
    labels = np.arange(2000) % 4
    domains = np.arange(2000) // 50
    result = compare_classes(labels, domains, labels, corrupt_labels(labels, slice(None, None, 25)))
    assert result.verdict == "fail"
    assert result.failures[0].startswith("In all domains together")


def test_compare_logits_merges_small_domains_and_names_the_failed_one():
    labels = np.arange(600) % 4
    domains = np.arange(600) // 12
    predictions = corrupt_labels(labels, domains == 7)
    result = compare_classes(labels, domains, labels, predictions, held_out=("0", "1"))
    assert list(result.domains) == ["(48 small domains)", "(2 small held-out domains)"]
    assert any(failure.startswith("In domain 7,") for failure in result.failures)


def test_compare_logits_treats_images_of_a_group_as_correlated():
    labels = np.arange(1000) % 4
    domains = ["a"] * 1000
    groups = np.arange(1000) // 50
    predictions = corrupt_labels(labels, groups == 0)
    assert compare_classes(labels, domains, labels, labels).verdict == "pass"
    assert compare_classes(labels, domains, labels, labels, groups).verdict == "unproven"
    assert compare_classes(labels, domains, labels, predictions).verdict == "fail"
    assert compare_classes(labels, domains, labels, predictions, groups).verdict == "unproven"


def test_compare_logits_estimates_required_image_count():
    def compare_unchanged(image_count):
        labels = np.arange(image_count) % 4
        return compare_classes(labels, ["a"] * image_count, labels, labels).domains["a"]

    row = compare_unchanged(100)
    assert row.verdict == "unproven"
    assert compare_unchanged(row.required_image_count).verdict == "pass"
    assert compare_unchanged(int(0.9 * row.required_image_count)).verdict == "unproven"


@pytest.mark.parametrize(
    ("perturb", "precision", "expected_verdict", "expected_message"),
    [
        (lambda logits: logits + 0.004, "fp32", "pass", None),
        (lambda logits: logits + 0.05, "int8", "unproven", None),
        (lambda logits: logits + 0.05, "fp32", "fail", "fp32 logits differ"),
        (lambda logits: np.where(logits > 1, np.inf, logits), "int8", "fail", "not finite"),
        (lambda logits: logits * np.nan, "int8", "fail", "not finite"),
        (lambda logits: logits * 0, "int8", "fail", "the same logits"),
    ],
)
def test_compare_logits_uses_logit_error_on_four_images(
    perturb, precision, expected_verdict, expected_message
):
    labels = np.arange(4)
    reference_logits = make_logits(labels)
    result = compare_logits(
        make_index(labels, "aaaa"),
        reference_logits,
        perturb(reference_logits),
        make_card(precision),
    )
    assert result.verdict == expected_verdict
    if expected_message is None:
        assert result.failures == []
    else:
        (failure,) = result.failures
        assert expected_message in failure


def test_compare_logits_uses_the_runtime_decision_rule(monkeypatch):
    def decide_with_threshold(logits, card):
        return np.where(logits.max(axis=1) > 4.8, logits.argmax(axis=1), 0)

    monkeypatch.setattr("dgdeploy.evaluation.gate.decide_classes", decide_with_threshold)
    labels = np.arange(400) % 4
    assert compare_classes(labels, ["a"] * 400, labels, labels).domains["a"].accuracy_drop == 0.75
