import pytest

from dgdeploy.training.distillation import teacher
from dgdeploy.training.models import classifier as model_module
from dgdeploy.training.models.backbones import create_backbone


@pytest.fixture
def pretrained_override(monkeypatch):
    """Take the paths for pretrained weights (freezing, folding, head first) with no download."""
    monkeypatch.setattr(
        model_module, "create_backbone", lambda name, shape, _: create_backbone(name, shape, False)
    )
    return "model.pretrained=true"


@pytest.fixture
def teacher_overrides(monkeypatch):
    monkeypatch.setattr(
        teacher, "create_backbone", lambda name, shape, _: create_backbone(name, shape, False)
    )
    return ["teacher.backbone=test_vit", "teacher.size=48"]
