"""Backbones other than ResNet: feature maps, the preflight, oneDNN's workaround and fusion."""

import copy

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

from dgdeploy import DgdeployError
from dgdeploy.config.loader import load_recipe
from dgdeploy.config.schema import DataConfig, ModelConfig, Recipe, StylizeConfig
from dgdeploy.data.builder import read_split
from dgdeploy.export.fusion import fuse_branches
from dgdeploy.export.torch_rewrites import replace_unexportable_operations
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.training import stripping
from dgdeploy.training.batch import BatchMetadata, ModelDimensions
from dgdeploy.training.builder import TrainingSetup, build_trainer
from dgdeploy.training.checkpoint import save_tensors
from dgdeploy.training.device import DeviceContext
from dgdeploy.training.methods.feature_stylization import FeatureStylization
from dgdeploy.training.models import classifier as model_module
from dgdeploy.training.models.backbones import create_backbone, measure_feature_width
from dgdeploy.training.models.bn_folding import (
    find_foldable_pairs,
    fold_batchnorms,
    list_batchnorms,
)
from dgdeploy.training.models.convolutions import subsample_pointwise_inputs
from dgdeploy.training.models.feature_maps import FeatureMap, find_pooled_map, find_style_map

# Options that make each architecture small enough to build in milliseconds.
TINY_OPTIONS = {
    "xcit_nano_12_p16_224": {"depth": 4, "embed_dim": 32},
    "hiera_tiny_224": {"embed_dim": 8, "stages": (1, 1, 1, 1), "img_size": (64, 96)},
    "naflexvit_base_patch16_gap": {"depth": 4, "embed_dim": 24},
    "swin_tiny_patch4_window7_224": {"embed_dim": 12, "depths": (1,) * 4, "img_size": (64, 96)},
    "repvit_m0_9": {"embed_dim": (8, 16, 32, 64), "depth": (1, 1, 1, 1)},
    "fastvit_t8": {"embed_dims": (8, 16, 32, 64), "layers": (1, 1, 1, 1)},
    "test_resnet": {},
}


def create_tiny_backbone(name):
    torch.manual_seed(0)
    return timm.create_model(name, num_classes=0, **TINY_OPTIONS[name]).eval()


def create_trainer(recipe_path, *overrides, **options):
    recipe = load_recipe(recipe_path, overrides)
    setup = TrainingSetup(
        recipe,
        read_split(recipe.data),
        PreprocessConfig(*recipe.model.shape),
        DeviceContext(torch.device("cpu")),
        **options,
    )
    return build_trainer(setup)


def create_batch_metadata(method, image_count):
    zeros = torch.zeros(image_count)
    method_inputs = method.prepare_inputs(image_count, torch.Generator(), 1.0)
    return BatchMetadata(zeros, zeros, zeros, method_inputs=method_inputs)


def randomize_batchnorm(module):
    for norm in list_batchnorms(module):
        for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 1.5)


@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize("channel_count", [2, 3, 7, 12, 16, 20])
def test_subsample_pointwise_inputs_gives_exact_gradients(channel_count, is_folded):
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, channel_count, 3),
        nn.Conv2d(channel_count, 48, 1, 2),
        nn.BatchNorm2d(48),
    ]
    network = nn.Sequential(*layers).eval()
    randomize_batchnorm(network)
    reference = copy.deepcopy(network).double()
    subsample_pointwise_inputs(network.to(memory_format=torch.channels_last))
    images = torch.randn(4, 3, 33, 18).contiguous(memory_format=torch.channels_last)

    with fold_batchnorms(find_foldable_pairs(network, (33, 18)) if is_folded else []):
        network(images).square().mean().backward()
    reference(images.double()).square().mean().backward()

    for actual, expected in zip(network.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad.float(), rtol=1e-3, atol=1e-5)


def test_trainer_trains_a_strided_pointwise_stem(recipe, monkeypatch):
    backbone = nn.Sequential(nn.Conv2d(3, 48, 1, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    monkeypatch.setattr(model_module, "create_backbone", lambda *_: backbone)
    train_step = create_trainer(recipe).train_step
    assert train_step.model.backbone[0].stride == (1, 1)
    assert train_step.swa_model.backbone[0].stride == (2, 2)  # the copy that is exported


@pytest.mark.parametrize(
    ("name", "expected_map"),
    [
        ("test_resnet", FeatureMap("layer2", "NCHW")),
        ("swin_tiny_patch4_window7_224", FeatureMap("layers.1", "NHWC")),
        ("xcit_nano_12_p16_224", FeatureMap("blocks.0", "NLC", 0, 16)),
        ("naflexvit_base_patch16_gap", FeatureMap("blocks.0", "NLC", 4, 16)),
        ("hiera_tiny_224", FeatureMap("patch_embed.proj", "NCHW")),
    ],
)
def test_stylize_appends_a_view_and_keeps_the_clean_one(name, expected_map):
    backbone = create_tiny_backbone(name)
    model_config = ModelConfig(name, (64, 96))
    recipe = Recipe(DataConfig("unused"), model_config, stylize=StylizeConfig(scale=10))
    method = FeatureStylization(recipe, backbone, 8, ModelDimensions(2, 2))
    images = torch.randn(3, 3, 64, 96)

    with method.register_feature_hooks(backbone, create_batch_metadata(method, len(images))):
        clean, stylized = backbone(images).chunk(2)

    assert (method.style_map, method.duplicates_input) == (expected_map, False)
    torch.testing.assert_close(clean, backbone(images), rtol=1e-4, atol=1e-5)
    assert (clean != stylized).any(1).all()


def test_stylize_duplicates_the_input_if_a_skip_connection_bypasses_the_map():
    class Bypassed(nn.Sequential):
        def forward(self, images):
            return (super().forward(images) + F.avg_pool2d(images, 8)).mean((2, 3))

    backbone = Bypassed(nn.Conv2d(3, 3, 8, 8))
    method = FeatureStylization(Recipe(DataConfig("unused")), backbone, 3, ModelDimensions(2, 2))
    images = torch.randn(3, 3, 64, 64)

    with method.register_feature_hooks(backbone, create_batch_metadata(method, len(images))):
        clean, stylized = backbone(images).chunk(2)

    assert method.duplicates_input
    torch.testing.assert_close(clean, backbone(images))
    assert (clean != stylized).all()


def test_feature_map_restores_the_patch_grid():
    grid = torch.randn(2, 5, 3, 4)
    prefix = torch.randn(2, 1, 5)
    tokens = torch.cat([prefix, grid.flatten(2).mT], 1)
    feature_map = FeatureMap("", "NLC", prefix_count=1, stride=16)
    assert torch.equal(feature_map.to_nchw(tokens, (48, 64)), grid)
    assert torch.equal(feature_map.to_nchw(tokens, (40, 50)), grid)  # padded patches
    assert torch.equal(feature_map.from_nchw(grid, tokens), tokens)


def test_find_style_map_returns_none_without_convolutions():
    assert find_style_map(create_backbone("pixel_mlp", (14, 14), False), (14, 14)) is None


@pytest.mark.parametrize(
    ("name", "layout"), [("repvit_m0_9", "NCHW"), ("swin_tiny_patch4_window7_224", "NHWC")]
)
def test_find_pooled_map_needs_no_global_pool_attribute(name, layout):
    assert find_pooled_map(create_tiny_backbone(name), (64, 96)).layout == layout


def test_measure_feature_width_ignores_the_declared_width():
    backbone = create_tiny_backbone("test_resnet")
    expected = backbone.head_hidden_size
    backbone.head_hidden_size = 1
    assert measure_feature_width(backbone, "test_resnet", (32, 32)) == expected


@pytest.fixture
def backbone_with_min_size(monkeypatch):
    """Replace the backbone by one that needs at least 129 pixels."""
    backbone = nn.Sequential(
        nn.AvgPool2d(43), nn.Conv2d(3, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    monkeypatch.setattr(model_module, "create_backbone", lambda *_: backbone)


def test_preflight_rejects_a_size_below_the_minimum(recipe, backbone_with_min_size):
    with pytest.raises(DgdeployError, match=r"fails on 96x96 images.*model\.size"):
        create_trainer(recipe, "model.size=96")


def test_preflight_disables_resizing_below_the_minimum(recipe, backbone_with_min_size):
    assert create_trainer(recipe, "model.size=192").schedule.get_image_shape(0) == (192, 192)


def test_preflight_changes_no_state(recipe):
    train_step = create_trainer(recipe, "method.name=stylize", "model.size=128").train_step
    assert train_step.schedule.list_reduced_shapes() == [(96, 96)]
    torch.testing.assert_close(
        train_step.model.state_dict(), train_step.swa_model.state_dict(), rtol=0, atol=0
    )
    assert all(parameter.grad is None for parameter in train_step.model.parameters())


def test_trainer_resumes_without_pretrained_weights(recipe, tmp_path, monkeypatch):
    def create_offline(name, shape, pretrained):
        assert not pretrained
        return create_backbone(name, shape, pretrained)

    monkeypatch.setattr(model_module, "create_backbone", create_offline)
    train_step = create_trainer(recipe, "train.seed=5").train_step
    state_path = tmp_path / "state.safetensors"
    save_tensors(state_path, train_step.state_dict())

    resumed = create_trainer(recipe, "model.pretrained=true", state_path=state_path).train_step

    torch.testing.assert_close(resumed.model.state_dict(), train_step.model.state_dict())


@pytest.mark.parametrize("name", ["repvit_m0_9", "fastvit_t8"])
def test_fuse_branches_removes_convolutions_and_keeps_features(name):
    backbone = create_tiny_backbone(name)
    images = torch.randn(2, 3, 64, 64)
    randomize_batchnorm(backbone)

    fused = fuse_branches(backbone, (64, 64))

    fused_count, original_count = (
        sum(isinstance(module, nn.Conv2d) for module in network.modules())
        for network in (fused, backbone)
    )
    assert fused_count < original_count
    torch.testing.assert_close(fused(images), backbone(images), rtol=1e-3, atol=1e-4)


def test_fuse_branches_rejects_a_fusion_that_changes_features():
    class WronglyFused(nn.Conv2d):
        def fuse(self):
            return nn.Conv2d(3, 4, 1)

    backbone = nn.Sequential(WronglyFused(3, 4, 1))
    assert fuse_branches(backbone, (8, 8)) is backbone


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("hiera_tiny_224", "scaled_dot_product_attention"),
        ("naflexvit_base_patch16_gap", "interpolate"),
    ],
)
def test_replace_unexportable_operations_keeps_features(name, operation, monkeypatch):
    backbone = create_tiny_backbone(name)
    images = torch.randn(2, 3, 64, 96)
    expected = backbone(images)

    replace_unexportable_operations(backbone, (64, 96))

    monkeypatch.delattr(F, operation)
    torch.testing.assert_close(backbone(images), expected, rtol=1e-4, atol=1e-5)


def test_check_exportable_rejects_data_dependent_control_flow(recipe, monkeypatch):
    class DataDependent(nn.Conv2d):
        def forward(self, images):
            features = super().forward(images).mean((2, 3))
            return features if images.sum() > 0 else -features

    monkeypatch.setattr(model_module, "create_backbone", lambda *_: DataDependent(3, 4, 1))
    with pytest.raises(DgdeployError, match="cannot export this backbone"):
        stripping.check_exportable(
            create_trainer(recipe).train_step.swa_model, PreprocessConfig(32, 32)
        )
