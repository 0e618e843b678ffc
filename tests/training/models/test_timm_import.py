"""The conversion of other tools' checkpoints, on untrained models."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from torch import nn

from dgdeploy import DgdeployError
from dgdeploy.config.schema import DataConfig, MethodConfig, ModelConfig, Recipe
from dgdeploy.data.normalization import UNIT_RANGE
from dgdeploy.training.models.timm_checkpoint import load_checkpoint, select_weights
from dgdeploy.training.models.timm_import import TimmImporter
from tests.helpers.probe_images import IMAGES, PIXELS


def create_layers(count=2):
    return nn.ModuleDict({"layers": nn.Sequential(*(nn.Linear(2, 2) for _ in range(count)))})


def add_prefix(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def load_weights(checkpoint):
    path = Path("net.pt")
    torch.save(checkpoint, path)
    return select_weights(load_checkpoint(path)[0], create_layers(), path, "mlp")


@pytest.mark.parametrize(
    "create_checkpoint",
    [
        lambda weights, other_weights: {"state_dict_ema": None, "model_ema": {}, "model": weights},
        lambda weights, other_weights: {
            "weights": add_prefix("a.b.", weights),
            "top1": np.float64(0.9),
        },
        lambda weights, other_weights: weights | {"criterion.weight": torch.ones(2), "epoch": 3},
        lambda weights, other_weights: (
            add_prefix("model.", weights) | add_prefix("teacher.", other_weights)
        ),
        lambda weights, other_weights: other_weights | {"ema": weights},
        lambda weights, other_weights: {
            "model": other_weights,
            "model_ema": add_prefix("module.", weights) | {"n_averaged": torch.tensor(1)},
        },
    ],
)
def test_select_weights_ignores_prefixes_and_other_entries(create_checkpoint):
    weights, other_weights = create_layers().state_dict(), create_layers().state_dict()
    torch.testing.assert_close(
        load_weights(create_checkpoint(weights, other_weights)), dict(weights)
    )


def test_select_weights_rejects_extra_layers_and_ambiguous_models():
    weights = create_layers().state_dict()
    with pytest.raises(DgdeployError, match=r"layers\.2\.weight"):
        load_weights(create_layers(3).state_dict())
    with pytest.raises(DgdeployError, match="pre_logits"):
        load_weights(weights | {"pre_logits.fc.weight": torch.eye(2)})
    with pytest.raises(DgdeployError, match="different models"):
        load_weights({"first": weights, "second": create_layers().state_dict()})


def convert_checkpoint(backbone, output_count, channels="rgb", **options):
    """Return the outputs of a random `backbone`, and the logits of the model imported from it."""
    torch.manual_seed(0)
    network = timm.create_model(backbone, num_classes=output_count, **options).requires_grad_(False)
    for parameter in network.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    images = IMAGES.flip(1) if channels == "bgr" else IMAGES
    torch.optim.swa_utils.update_bn([torch.cat([images, torch.rand(8, 3, 32, 32)])], network)
    path = Path("net.pt")
    torch.save(network.state_dict(), path)
    model_config = ModelConfig(backbone, 32, mean=UNIT_RANGE.mean, std=UNIT_RANGE.std)
    recipe = Recipe(DataConfig(root="images"), model_config, MethodConfig("erm"))
    train = SimpleNamespace(classes=("a", "b"), context=[0])
    preprocessing = UNIT_RANGE._replace(channels=channels)
    importer = TimmImporter(path, model_config, 2)
    model = importer.build_model(recipe, train, preprocessing, [0, 1], PIXELS)
    return network.eval()(images), model(IMAGES).detach()


@pytest.mark.parametrize("backbone", ["mobilenetv3_small_050", "repvit_m0_9"])
def test_timm_importer_keeps_layers_before_classifier(backbone):
    expected, actual = convert_checkpoint(backbone, 2, "bgr")
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_timm_importer_preserves_single_output_probability():
    outputs, logits = convert_checkpoint("test_resnet", 1)
    torch.testing.assert_close(logits.softmax(1)[:, 1:], outputs.sigmoid())


def test_timm_importer_rejects_classifiers_on_different_tokens():
    with pytest.raises(DgdeployError, match="several classifiers"):
        convert_checkpoint("deit_tiny_distilled_patch16_224", 2, img_size=32)
