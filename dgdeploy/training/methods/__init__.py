"""The training methods by name. `Recipe.method_names` selects them, and is empty for ERM."""

from dgdeploy.training.distillation.losses import FoundationDistillation, ParentDistillation
from dgdeploy.training.methods.base import TrainingMethod
from dgdeploy.training.methods.decaug import DecAug
from dgdeploy.training.methods.feature_stylization import FeatureStylization

METHOD_REGISTRY: dict[str, type[TrainingMethod]] = {
    "stylize": FeatureStylization,
    "decaug": DecAug,
    "teacher": FoundationDistillation,
    "parent": ParentDistillation,
}
