import copy
from functools import partial

import pytest
import torch

from dgdeploy import workflows
from dgdeploy.config.loader import load_recipe
from dgdeploy.training import weight_interpolation
from dgdeploy.training.checkpoint import load_tensors
from dgdeploy.training.weight_interpolation import interpolate_weights
from tests.helpers.training import create_trainer, raise_interrupt

WEIGHT_NAME = "backbone.layer4.0.conv1.weight"


def create_fine_tuned_trainer(recipe, *overrides):
    """Return a trainer whose trainable parameters have all moved by 1, and its initial weights."""
    trainer = create_trainer(recipe, *overrides)
    train_step = trainer.train_step
    initial_weights = copy.deepcopy(train_step.swa_model.state_dict())
    for name, parameter in train_step.model.named_parameters():
        if parameter.requires_grad:
            train_step.swa_model.get_parameter(name).add_(1)
    return trainer, initial_weights


@pytest.mark.parametrize(
    ("accuracies", "expected_fraction"),
    [({0.3: 0.895, 0.6: 0.85}, 0.3), ({0.3: 0.885, 0.6: 0.85}, 0), ({0.3: 0.9, 0.6: 0.5}, 0)],
)
def test_interpolate_weights_moves_only_backbone_unless_validation_drops(
    recipe, pretrained_override, accuracies, expected_fraction
):
    trainer, initial_weights = create_fine_tuned_trainer(recipe, pretrained_override)

    def get_accuracy_of_current_fraction():
        change = (
            trainer.train_step.swa_model.get_parameter(WEIGHT_NAME) - initial_weights[WEIGHT_NAME]
        )
        return accuracies[round(1 - change.mean().item(), 3)]

    kept_fraction = interpolate_weights(
        trainer.train_step.swa_model.backbone,
        trainer.train_step.pretrained_weights,
        fraction=0.3,
        validation_accuracy=0.9,
        compute_accuracy=get_accuracy_of_current_fraction,
    )

    assert kept_fraction == expected_fraction
    trainable_names = {
        name
        for name, parameter in trainer.train_step.model.named_parameters()
        if parameter.requires_grad
    }
    for name, weight in trainer.train_step.swa_model.state_dict().items():
        expected_weight = initial_weights[name]
        if name in trainable_names:
            fraction = expected_fraction if name.startswith("backbone.") else 0
            expected_weight = expected_weight + (1 - fraction)
        torch.testing.assert_close(weight, expected_weight)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.seed=1", True),
        ("model.pretrained=false", False),
        ("train.frozen_batchnorm=false", False),
        ("train.pretrained_fraction=0", False),
        ("parent.run=large", False),
        ("adapt.run=large", False),
    ],
)
def test_recipe_interpolates_only_from_timm_weights_with_frozen_batchnorm(
    recipe, override, expected
):
    loaded_recipe = load_recipe(recipe, ["model.pretrained=true", override])
    assert loaded_recipe.interpolates_weights == expected


def test_train_stores_interpolated_weights_and_their_fraction(
    recipe, pretrained_override, monkeypatch
):
    monkeypatch.setattr(weight_interpolation, "MAX_VALIDATION_DROPS", {2: 1, 1: 1})
    overrides = [pretrained_override, "train.epochs=1"]
    initial_weights = create_trainer(recipe, *overrides).train_step.swa_model.state_dict()
    weights = {}
    for fraction in (0, 0.25):
        run = workflows.train(
            recipe, overrides=[*overrides, f"train.pretrained_fraction={fraction}"]
        )
        assert run.result.pretrained_fraction == fraction
        weights[fraction], _ = load_tensors(run.checkpoint)

    assert not torch.allclose(weights[0][WEIGHT_NAME], initial_weights[WEIGHT_NAME])
    expected_weight = 0.75 * weights[0][WEIGHT_NAME] + 0.25 * initial_weights[WEIGHT_NAME]
    torch.testing.assert_close(weights[0.25][WEIGHT_NAME], expected_weight)


@pytest.mark.parametrize(("max_drop", "expected_fraction"), [(1, 0.3), (-1, 0)])
def test_finish_interpolates_like_run_that_stops_at_same_epoch(
    recipe, pretrained_override, monkeypatch, caplog, max_drop, expected_fraction
):
    monkeypatch.setattr(weight_interpolation, "MAX_VALIDATION_DROPS", {2: 1, 1: max_drop})
    caplog.set_level("INFO", weight_interpolation.__name__)
    train = partial(workflows.train, recipe, overrides=[pretrained_override, "train.epochs=2"])

    def list_interpolation_messages():
        return [message for message in caplog.messages if "pretrained weights" in message]

    expected_result = train(out="stopped", callback=lambda _: True).result
    expected_messages = list_interpolation_messages()
    with pytest.raises(KeyboardInterrupt):
        train(out="run", callback=raise_interrupt)
    caplog.clear()

    result = train(out="run", finish=True).result

    assert result.pretrained_fraction == expected_fraction
    assert result.checkpoint_sha256 == expected_result.checkpoint_sha256
    assert len(expected_messages) == 2
    assert list_interpolation_messages() == expected_messages
