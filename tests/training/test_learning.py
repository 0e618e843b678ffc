"""Tasks that photo recipes get wrong, learnt with the default sampling and augmentation."""

import numpy as np
import pytest
from PIL import Image

from dgdeploy import workflows
from dgdeploy.config.schema import DataConfig, MethodConfig, ModelConfig, Recipe, TrainConfig
from dgdeploy.data.datasets.synthetic import SIZE, write_shapes


def draw_small_mark(pixel_values, is_positive, rng):
    y, x = rng.integers(2, 27, 2)
    pixel_values[y : y + 3, x : x + 3] -= 100 * is_positive


def draw_defect(pixel_values, is_positive, rng):
    y, x = rng.integers(2, 18, 2)
    pixel_values[y : y + 2, x : x + 12] -= 100 * is_positive


def draw_brightness(pixel_values, is_positive, rng):
    pixel_values += 40 * is_positive


def draw_left_edge(pixel_values, is_positive, rng):
    pixel_values[:, :12] -= 100 * is_positive


def draw_left_or_right(pixel_values, is_positive, rng):
    pixel_values[12:20, slice(4, 12) if is_positive else slice(20, 28)] -= 100


def measure_worst_recall(
    tmp_path, draw_class, *overrides, counts=(60, 60), shape=(32, 32), size=32
):
    rng = np.random.default_rng(0)
    for domain in ("a", "b", "unseen"):
        for is_positive, count in enumerate((50, 50) if domain == "unseen" else counts):
            directory = tmp_path / "images" / domain / str(is_positive)
            directory.mkdir(parents=True)
            for image_index in range(count):
                pixel_values = rng.normal(rng.uniform(130, 150), 8, shape)
                draw_class(pixel_values, is_positive, rng)
                Image.fromarray(pixel_values.clip(0, 255).astype(np.uint8)).save(
                    directory / f"{image_index}.png"
                )
    data = DataConfig(str(tmp_path / "images"), held_out=("unseen",))
    recipe = Recipe(data, ModelConfig("test_resnet", size, pretrained=False))
    return workflows.train(recipe, overrides=overrides).result.domains["unseen"].worst_recall


@pytest.mark.parametrize("draw_class", [draw_small_mark, draw_brightness])
def test_train_learns_class_that_augmentation_can_erase(tmp_path, draw_class):
    """BatchNorm's statistics, if taken from plain images, cost up to a fifth of this."""
    assert measure_worst_recall(tmp_path, draw_class) >= 0.98


def test_train_keeps_edge_of_wide_image(tmp_path):
    assert measure_worst_recall(tmp_path, draw_left_edge, shape=(64, 320)) >= 0.9


def test_train_distinguishes_left_from_right_without_flips(tmp_path):
    assert measure_worst_recall(tmp_path, draw_left_or_right, "augment.flip=false") >= 0.9


def test_train_recalls_one_percent_class(tmp_path):
    assert measure_worst_recall(tmp_path, draw_defect, counts=(1000, 10)) >= 0.9


def test_stylize_converges_without_pretraining(tmp_path):
    """With its losses at full weight from the first step, this seed ends near chance, 25%."""
    write_shapes(tmp_path / "images", images_per_class=125)
    recipe = Recipe(
        DataConfig(str(tmp_path / "images"), held_out=("print",)),
        ModelConfig("test_resnet", SIZE, pretrained=False),
        MethodConfig("stylize"),
        train=TrainConfig(epochs=10, batch_size=48, learning_rate=0.008, seed=1, precision="fp32"),
    )
    domains = workflows.train(recipe).result.domains
    assert min(domains[name].accuracy for name in ("chalk", "fabric", "night")) >= 0.75
