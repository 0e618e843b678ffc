"""Temperature scaling and out-of-distribution detection."""

import csv
import json

import numpy as np
import pytest
from scipy.special import softmax

from dgdeploy import Classifier, DgdeployError
from dgdeploy.export.card_builder import fit_ood_detector
from dgdeploy.export.temperature import fit_temperature
from tests.helpers.images import STORED_V1, make_image, save_image


@pytest.mark.parametrize(("seed", "temperature"), [(0, 0.3), (1, 1), (2, 4)])
def test_fit_temperature_recovers_generating_temperature(seed, temperature):
    generator = np.random.default_rng(seed)
    logits = generator.normal(0, 2 * temperature, (4000, 5))
    labels = (generator.random((4000, 1)) > softmax(logits / temperature, axis=1).cumsum(1)).sum(1)
    assert fit_temperature(logits, labels) == pytest.approx(temperature, rel=0.07)


@pytest.mark.parametrize("image_count", [4, 40, 400])
def test_fit_temperature_bounds_confidence_by_image_count(image_count):
    labels = np.arange(image_count) % 2
    logits = 3 * np.eye(2)[labels]
    confidence = softmax(logits[0] / fit_temperature(logits, labels)).max()
    assert confidence == pytest.approx(1 - 0.5 / (image_count + 1), abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_fit_ood_detector_flags_five_percent_of_source_and_all_outliers(seed):
    generator = np.random.default_rng(seed)
    cluster_centers = generator.normal(size=(6, 64))
    train, validation, test_embeddings = (
        np.float32(
            cluster_centers[generator.integers(6, size=image_count)]
            + generator.normal(0, 0.4, (image_count, 64))
        )
        for image_count in (300, 1000, 2000)
    )
    detector = fit_ood_detector(train, validation)
    assert (
        detector.compute_distances(test_embeddings) > detector.threshold
    ).mean() == pytest.approx(0.05, abs=0.025)
    assert np.median(detector.compute_distances(100 * test_embeddings)) == pytest.approx(
        detector.median_distance, rel=0.05
    )
    outliers = np.float32([*generator.normal(size=(50, 64)), np.zeros(64)])
    assert (detector.compute_distances(outliers) > detector.threshold).all()


def test_fit_ood_detector_accepts_degenerate_embeddings():
    for embeddings in (np.zeros((5, 8), np.float32), np.ones((1, 8), np.float32)):
        detector = fit_ood_detector(embeddings, embeddings)
        assert 0 < detector.median_distance <= detector.threshold < np.inf


def test_card_calibrates_confidence_to_validation_accuracy(exported):
    index = exported.load_split().validation
    with Classifier(exported.model()) as model:
        predictions = list(model.predict_many(map(index.get_path, range(len(index)))))
    accuracy = np.mean(
        [index.classes.index(prediction.label) for prediction in predictions] == index.label
    )
    unscaled_confidence = (
        softmax(exported.load_reference_logits(index.file_hash), axis=1).max(1).mean()
    )
    error = abs(np.mean([prediction.confidence for prediction in predictions]) - accuracy)
    assert error < abs(unscaled_confidence - accuracy) / 4
    # The threshold equals one image's distance, so rounding may put it on either side.
    assert sum(prediction.unfamiliar for prediction in predictions) <= 0.05 * len(predictions) + 1


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_card_flags_blank_and_unrelated_images(exported, precision):
    with Classifier(exported.model(precision)) as model:
        assert model.predict(np.zeros((32, 32), np.uint8)).unfamiliar is True
        assert np.mean([model.predict(make_image(seed)).unfamiliar for seed in range(30)]) > 0.5


def test_predict_prints_unfamiliar_only_with_flag(dgdeploy, run):
    black_image = save_image("black.png", np.zeros((32, 32), np.uint8))
    command = ("predict", "model.onnx", black_image)
    assert "unfamiliar" not in dgdeploy(*command, "--json").out
    assert json.loads(dgdeploy(*command, "--json", "--unfamiliar").out)["unfamiliar"] is True
    (row,) = csv.DictReader(dgdeploy(*command, "--csv", "--unfamiliar").out.splitlines())
    assert row["unfamiliar"] == "1"
    assert dgdeploy(*command, "--unfamiliar").out.split()[-2] == "yes"


def test_version_1_card_has_unit_temperature_and_no_ood_detector():
    with Classifier(STORED_V1 / "run/model.onnx") as model:
        assert model.card.temperature == 1
        with pytest.raises(DgdeployError, match="export"):
            model.predict(make_image(0)).unfamiliar  # noqa: B018
