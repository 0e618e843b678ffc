from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from dgdeploy.runtime.card import Calibration, read_card
from dgdeploy.runtime.postprocess import build_prediction, decide_classes
from tests.helpers.graphs import write_model


def test_decide_classes_selects_lowest_index_in_tie():
    logits = np.float32([[0, 2, 1], [3, 3, 1], [-2, -1, -1]])
    assert decide_classes(logits).tolist() == [1, 0, 1]


@pytest.mark.parametrize("temperature", [0.5, 1.0, 3.0])
def test_build_prediction_matches_decide_classes_and_softmax(temperature):
    card = replace(read_card(write_model(Path("model.onnx"))), temperature=temperature)
    batch_logits = np.random.default_rng(0).normal(0, 50, (20, 3)).astype(np.float32)
    for logits, class_index in zip(batch_logits, decide_classes(batch_logits, card), strict=True):
        prediction = build_prediction(logits, np.zeros(16, np.float32), card)
        exponentials = np.exp(logits.astype(np.float64) / temperature)
        expected = exponentials / exponentials.sum()
        assert prediction.label == card.classes[class_index]
        np.testing.assert_allclose(prediction.probabilities, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("logits", "margins", "expected"),
    [
        ([0, 1, 0], (), False),
        ([0, 1, 0], (1.5, 0, 0), True),
        ([0, 1, 0], (1, 9, 0), False),
        ([1, 1, 0], (0, 0, 0), False),
        ([1, 1, 0], (0, 0.001, 0), True),
    ],
)
def test_build_prediction_needs_review_within_margin_of_another_class(logits, margins, expected):
    calibration = Calibration(id="0", site="site", image_count=1, review_margins=margins)
    card = read_card(write_model(Path("model.onnx")))
    card = replace(card, temperature=3.0, calibration=calibration)
    assert build_prediction(np.float32(logits), np.zeros(16), card).needs_review is expected
