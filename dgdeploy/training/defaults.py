"""The recipe's defaults that depend on the backbone."""

from timm.models import is_model_in_modules

from dgdeploy.config.loader import override_recipe
from dgdeploy.config.schema import Recipe
from dgdeploy.training.models.backbones import has_fixed_size

_CONVOLUTIONAL_RATE = 1e-4
_MOBILE_NETWORK_RATE = 4e-4
_FIXED_SIZE_BACKBONE_RATE = 2e-5
_UNTRAINED_BACKBONE_RATE = 2e-3
_FROZEN_STAGE_COUNT = 2
_MOBILE_NETWORK_FROZEN_STAGE_COUNT = 4  # its stages are more numerous, and shorter


def resolve_defaults(recipe: Recipe) -> Recipe:
    """Return `recipe` with these defaults stated, so that a run keeps them in later releases."""
    values = {
        "train.learning_rate": get_peak_learning_rate(recipe),
        "train.frozen_stages": get_frozen_stage_count(recipe),
    }
    return override_recipe(recipe, values)


def get_peak_learning_rate(recipe: Recipe, convolutional_rate: float | None = None) -> float:
    """Return `train.learning_rate`, or the default for the recipe's backbone.

    Args:
        recipe: The training configuration.
        convolutional_rate: Replaces the default of every pretrained convolutional network.
    """
    if recipe.train.learning_rate:
        return recipe.train.learning_rate
    if not recipe.model.pretrained:
        return _UNTRAINED_BACKBONE_RATE
    if has_fixed_size(recipe.model.backbone):
        return _FIXED_SIZE_BACKBONE_RATE
    if convolutional_rate:
        return convolutional_rate
    return _MOBILE_NETWORK_RATE if _is_mobile_network(recipe) else _CONVOLUTIONAL_RATE


def get_frozen_stage_count(recipe: Recipe) -> int:
    """Return `train.frozen_stages`, or the default for the recipe's backbone."""
    if recipe.train.frozen_stages is not None:
        return recipe.train.frozen_stages
    return _MOBILE_NETWORK_FROZEN_STAGE_COUNT if _is_mobile_network(recipe) else _FROZEN_STAGE_COUNT


def _is_mobile_network(recipe: Recipe) -> bool:
    """timm builds every EfficientNet, and MobileNetV2 to V4, in these two modules."""
    return bool(is_model_in_modules(recipe.model.backbone, ["efficientnet", "mobilenetv3"]))
