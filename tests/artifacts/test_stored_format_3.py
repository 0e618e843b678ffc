"""A recipe and a frame file in format 3 still open."""

import numpy as np
import pytest

from dgdeploy import Classifier
from dgdeploy.config.loader import load_recipe
from dgdeploy.runtime.frame import FrameConfig
from tests.helpers.paths import STORED_DIRECTORY

STORED_V3 = STORED_DIRECTORY / "v3"


def test_stored_recipe_keeps_defaults_of_format_3():
    recipe = load_recipe(STORED_V3 / "recipe.toml")
    train = recipe.train
    assert (recipe.model.backbone, recipe.model.size) == ("tf_efficientnet_b0.ns_jft_in1k", 160)
    assert recipe.method.name == "erm"
    assert (train.batch_size, train.initial_size_fraction, train.frozen_stages) == (32, 1, None)
    assert recipe.data.held_out == ("night",)


def test_stored_frame_file_applies_region_channel_order_and_temperature():
    frame = np.zeros((24, 64, 3), np.uint8)
    frame[:, :40] = (12, 0, 0)  # BGR
    frame[:, 40:] = (0, 0, 255)  # outside the region
    with Classifier(STORED_V3 / "model.frame.onnx") as classifier:
        assert classifier.card.format == 3
        assert classifier.card.frame == FrameConfig((64, 24), "bgr")
        prediction = classifier.predict(frame, channels="bgr")
    assert prediction.label == "blue"
    assert prediction.confidence == pytest.approx(np.e**3 / (np.e**3 + 2), abs=0.001)
