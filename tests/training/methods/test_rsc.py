"""The RSC mask, against a literal transcription."""

import pytest
import timm
import torch

from dgdeploy.training.methods.rsc import RscMask
from dgdeploy.training.models.feature_maps import find_pooled_map


def compute_masked_features(name, size, uniform):
    """Return random images' features, masked features, feature maps and class directions."""
    backbone = timm.create_model(name, num_classes=0).double().eval()
    images = torch.rand(len(uniform), 3, size, size, dtype=torch.float64)
    weight = torch.randn(3, backbone.head_hidden_size, dtype=torch.float64)
    label = torch.randint(3, (len(uniform),))
    mask = RscMask(weight, label, 0.5, torch.tensor(uniform))
    with mask.record_feature_map(backbone, find_pooled_map(backbone, (size, size))):
        features = backbone(images)
    class_directions = (weight - weight.mean(0))[label]
    return features, mask.apply_mask(features), backbone.forward_features(images), class_directions


@pytest.mark.parametrize("seed", range(3))
def test_rsc_mask_removes_strongest_positions_or_channels_of_selected_images(seed):
    torch.manual_seed(seed)
    features, masked_features, maps, class_directions = compute_masked_features(
        "test_resnet", 96, [0.1, 0.4, 0.6]
    )

    positions = sorted(
        maps[0].flatten(1).T, key=lambda position: (position @ class_directions[0]).item()
    )
    torch.testing.assert_close(masked_features[0], torch.stack(positions[:6]).mean(0))

    expected = features[1].clone()
    expected[(features[1] * class_directions[1]).topk(len(expected) // 10).indices] = 0
    torch.testing.assert_close(masked_features[1], expected)
    assert not torch.equal(masked_features[1], features[1])

    assert torch.equal(masked_features[2], features[2])


@pytest.mark.parametrize(
    ("name", "size"), [("test_resnet", 32), ("test_vit", 160), ("mobilenetv3_small_050", 96)]
)
def test_rsc_mask_removes_channels_if_feature_is_not_spatial_mean(name, size):
    torch.manual_seed(0)
    features, masked_features, _, class_directions = compute_masked_features(
        name, size, [0.1, 0.4, 0.6]
    )

    expected = features.clone()
    strongest = (features * class_directions).topk(features.shape[1] // 10).indices
    expected[:2].scatter_(1, strongest[:2], 0)
    torch.testing.assert_close(masked_features, expected, rtol=0, atol=0)
    assert (masked_features != features).any(1).tolist() == [True, True, False]


@pytest.mark.parametrize("name", ["test_byobnet", "test_convnext", "test_efficientnet"])
def test_rsc_mask_selects_configured_fraction(name):
    torch.manual_seed(0)
    features, masked_features, *_ = compute_masked_features(
        name, 64, [(index + 0.5) / 10 for index in range(10)]
    )
    assert (masked_features != features).any(1).tolist() == [True] * 5 + [False] * 5
