"""An fp32 file passes on a sample only if that bounds each domain's accuracy drop."""

from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from dgdeploy.artifacts.reference_set import ReferenceSet
from dgdeploy.evaluation import parity
from dgdeploy.evaluation.fp32_sample import compare_sample, select_sample
from dgdeploy.runtime.backends.base import Outputs
from dgdeploy.runtime.card import Calibration
from tests.helpers.indexes import make_index
from tests.helpers.predictions import corrupt_labels, make_card, make_logits

LABELS = np.arange(2100) % 4
INDEX = make_index(LABELS, ["day"] * 100 + ["night"] * 2000)
# The reference's errors are all outside the sample, which has the lowest hashes.
REFERENCE_LOGITS = make_logits(corrupt_labels(LABELS, slice(1600, None)))
FP32_CARD = make_card("fp32")


@pytest.fixture
def check_logits(monkeypatch, tmp_path):
    """Check a file whose outputs are `logits`. Return the result and the images that it ran on."""
    model_path = tmp_path / "model.onnx"
    model_path.touch()

    def read_indices(index, preprocess_config, batch_size):
        for start in range(0, len(index), batch_size):
            yield index.file_hash[start : start + batch_size]

    def run_check(logits, card=FP32_CARD, reference_logits=REFERENCE_LOGITS, **options):
        inferred_indices = set()

        def infer(batch):
            inferred_indices.update(batch.tolist())
            return Outputs(logits[batch], logits[batch])

        backend = SimpleNamespace(
            card=card,
            infer=infer,
            infer_throughput=infer,
            throughput_batch_size=4,
            on_gpu=False,
            name="cpu",
            version="0",
            device="cpu",
            close=lambda: None,
        )
        monkeypatch.setattr(parity, "open_backend", lambda *arguments, **options: backend)
        store = SimpleNamespace(check_origin=lambda name, card: None)
        reference_set = ReferenceSet(store, INDEX, ("night",), reference_logits, read_indices)
        options.setdefault("fast", True)
        return parity.check_parity(model_path, reference_set, **options), inferred_indices

    return run_check


def test_check_parity_reports_sample_size_and_accuracy_of_all_images(check_logits):
    result, inferred_indices = check_logits(REFERENCE_LOGITS + 1e-5)
    day, night = result.domains.values()
    assert (result.verdict, len(inferred_indices)) == ("pass", 461)
    assert (day.images, day.sampled_images) == (100, None)
    assert (night.images, night.sampled_images) == (2000, 361)
    assert night.accuracy == night.reference_accuracy == result.accuracy.accuracy == 0.75
    assert 0.0099 < night.accuracy_drop_bound <= 0.01
    assert result.pooled_accuracy_drop_bound >= night.accuracy_drop_bound
    assert "ran on 461 of 2,100 images" in result.notes[0]


@pytest.mark.parametrize(
    "options",
    [
        {"fast": False},
        {"min_recall": 0.5},
        {"tolerance": 0},
        {"card": make_card("int8")},
    ],
)
def test_check_parity_runs_all_images_if_sample_is_insufficient(check_logits, options):
    result, inferred_indices = check_logits(REFERENCE_LOGITS, **options)
    assert len(inferred_indices) == len(INDEX)
    assert result.domains["night"].sampled_images is None


def test_check_parity_compares_review_decisions_on_all_images(check_logits):
    calibration = Calibration(id="0", site="site", image_count=400, review_margins=(1, 0, 0, 0))
    _, inferred_indices = check_logits(
        REFERENCE_LOGITS, replace(FP32_CARD, calibration=calibration)
    )
    assert len(inferred_indices) == len(INDEX)


@pytest.mark.parametrize("error", [0.1, np.nan])
def test_check_parity_fails_on_all_images_after_one_sampled_error(check_logits, error):
    logits = REFERENCE_LOGITS.copy()
    logits[200, 0] += error
    result, inferred_indices = check_logits(logits)
    assert (result.verdict, len(inferred_indices)) == ("fail", len(INDEX))


def test_check_parity_runs_all_images_after_prediction_changes_within_rounding(check_logits):
    reference_logits = REFERENCE_LOGITS.copy()
    reference_logits[200] = [1.0001, 1, 0, 0]
    logits = reference_logits.copy()
    logits[200] = [1, 1.0001, 0, 0]
    result, inferred_indices = check_logits(logits, reference_logits=reference_logits)
    assert (result.verdict, len(inferred_indices)) == ("pass", len(INDEX))
    assert result.domains["night"].lost == 1


@pytest.mark.parametrize(("group_size", "expected_count"), [(1, 361), (2, 722), (10, 2000)])
def test_select_sample_counts_group_as_one_image(group_size, expected_count):
    index = make_index(LABELS[:2000], ["night"] * 2000, np.arange(2000) // group_size)
    assert len(select_sample(index, (), 0.01).indices) == pytest.approx(expected_count, abs=1)


def test_select_sample_includes_rare_class():
    index = make_index([0] * 1997 + [1] * 3, ["night"] * 2000)
    sample = select_sample(index, (), 0.01)
    assert sample.indices.tolist() == [*range(361), 1997, 1998, 1999]


def test_compare_sample_rarely_passes_drop_of_tolerance():
    sample = select_sample(INDEX, (), 0.01)
    generator = np.random.default_rng(0)
    reference_logits = make_logits(LABELS)
    pass_count = 0
    for _ in range(200):
        is_lost = (generator.random(len(LABELS)) < 0.01) & (np.arange(len(LABELS)) >= 100)
        logits = make_logits(corrupt_labels(LABELS, is_lost))[sample.indices]
        result = compare_sample(
            INDEX, reference_logits, sample, logits, FP32_CARD, held_out=(), tolerance=0.01
        )
        pass_count += result is not None
    assert pass_count <= 10  # the significance level is 5%
