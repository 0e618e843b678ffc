"""Create timm backbones, and inspect their structure."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import timm
import torch
from timm.layers import PatchEmbed
from timm.models import group_parameters, register_model
from torch import Tensor, nn

from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_suggestion, summarize_error


class PixelMlp(nn.Sequential):
    """The two-layer perceptron of the Colored MNIST benchmark."""

    def __init__(self, img_size: tuple[int, int] = (14, 14), width: int = 256) -> None:
        input_count = 3 * img_size[0] * img_size[1]
        super().__init__(
            nn.Flatten(),
            nn.Linear(input_count, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
        )
        self.num_features = self.head_hidden_size = width


default_cfgs = {"pixel_mlp": {"fixed_input_size": True}}  # timm's registry reads this name


@register_model
def pixel_mlp(pretrained: bool = False, **options: Any) -> PixelMlp:
    """Create a `PixelMlp`. This is its entry point in timm's model registry."""
    if pretrained:
        raise RuntimeError("pixel_mlp has no pretrained weights")
    return PixelMlp(options.get("img_size", (14, 14)))


def create_backbone(
    name: str, shape: tuple[int, int], pretrained: bool, class_count: int = 0
) -> nn.Module:
    """Create a timm model.

    Args:
        name: The timm model name.
        shape: The input height and width.
        pretrained: Whether to load timm's weights, which may need a download.
        class_count: The output size of timm's classifier. With 0, the model returns its pooled
            feature.

    Raises:
        DgdeployError: The model cannot be created, or `shape` is not a multiple of its patch size.
    """
    options: dict[str, Any] = {"img_size": shape} if has_fixed_size(name) else {}
    try:
        backbone: nn.Module = timm.create_model(
            name, pretrained, num_classes=class_count, **options
        )
    except Exception as error:  # the hub's client raises many types
        hint = "Choose another model.size or model.backbone."
        if pretrained:
            hint = (
                "Its weights are downloaded once from huggingface.co. Set model.pretrained = false "
                "to train without them."
            )
        raise DgdeployError(
            f"Cannot load {name} for {shape[0]}x{shape[1]} images: {summarize_error(error)}. {hint}"
        ) from error
    _check_patch_size(backbone, name, shape)
    return backbone


def _check_patch_size(backbone: nn.Module, name: str, shape: tuple[int, int]) -> None:
    height, width = shape
    for module in backbone.modules():
        if not isinstance(module, PatchEmbed):
            continue
        patch_height, patch_width = module.patch_size
        if height % patch_height or width % patch_width:
            raise DgdeployError(
                f"The input size of {name} must be a multiple of {patch_height}, its patch size, "
                f"got {height}x{width}. Pixels outside the last full patch would be ignored."
            )


def get_pretrained_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` for `name`, with its normalization and input size.

    Raises:
        DgdeployError: timm has no such architecture, or no such pretrained tag.
    """
    if not timm.is_model(name):
        hint = format_suggestion(name, [*timm.list_pretrained(), *timm.list_models()])
        raise DgdeployError(f"timm has no backbone '{name}'. {hint}")
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        hint = format_suggestion(name, timm.list_pretrained(name.split(".")[0]))
        raise DgdeployError(f"timm has no weights '{name}'. {hint}") from error


def has_fixed_size(name: str) -> bool:
    """Return whether the backbone `name`, such as a ViT, is built for one input size."""
    return bool(get_pretrained_config(name).fixed_input_size)


def get_feature_width(backbone: Any) -> int:
    """Return the length of the pooled feature that timm declares. See `measure_feature_width`."""
    return int(getattr(backbone, "head_hidden_size", backbone.num_features))


@torch.no_grad()
def measure_feature_width(backbone: nn.Module, name: str, shape: tuple[int, int]) -> int:
    """Run a backbone to find the length of its pooled feature, which timm may declare wrongly.

    Args:
        backbone: The result of `create_backbone`.
        name: Its timm name, for the error message.
        shape: The input height and width.

    Raises:
        DgdeployError: The backbone fails at `shape`, or does not return one vector per image.
    """
    with report_backbone_errors(name, shape), evaluation_mode(backbone):
        features = backbone(make_probe_images(backbone, shape))
        if not isinstance(features, Tensor) or features.ndim != 2 or not features.shape[1]:
            raise ValueError("its output is not one feature vector per image")
    return features.shape[1]


@contextmanager
def report_backbone_errors(name: str, shape: tuple[int, int]) -> Iterator[None]:
    """Convert a failure of backbone `name` on probe images of `shape` to a `DgdeployError`."""
    try:
        yield
    except (DgdeployError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # timm's models raise many types
        default_height, default_width = get_pretrained_config(name).input_size[1:]
        raise DgdeployError(
            f"The backbone {name} fails on {shape[0]}x{shape[1]} images: "
            f"{summarize_error(error)}. Choose another size (its default is "
            f"{default_height}x{default_width}; the key is model.size, or teacher.size for a "
            "teacher) or another backbone."
        ) from error


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Run the block in evaluation mode, so that BatchNorm statistics do not change."""
    was_training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(was_training)


def is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether the tensors have one shape and differ by at most `tolerance`.

    `tolerance` is relative to the largest absolute value in `expected`.
    """
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().max() <= tolerance * expected.abs().max())


def freeze_stages(backbone: Any, stage_count: int) -> None:
    """Disable the gradients of the stem and the `stage_count - 1` stages after it."""
    if stage_count and hasattr(backbone, "group_matcher"):
        stages = group_parameters(backbone, backbone.group_matcher(coarse=True))
        for stage in sorted(stages)[:stage_count]:
            for name in stages[stage]:
                backbone.get_parameter(name).requires_grad_(False)


@torch.no_grad()
def has_strided_convolution_on_single_column(backbone: nn.Module, shape: tuple[int, int]) -> bool:
    """Return whether, at `shape`, a strided convolution has an input that is one pixel wide."""
    input_widths: list[int] = []

    def record_input_width(_module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        input_widths.append(inputs[0].shape[3])

    with ExitStack() as hooks, evaluation_mode(backbone):
        for module in backbone.modules():
            if isinstance(module, nn.Conv2d) and module.stride[1] > 1:
                hooks.enter_context(module.register_forward_pre_hook(record_input_width))
        backbone(make_probe_images(backbone, shape))
    return 1 in input_widths


def make_probe_images(module: nn.Module, shape: tuple[int, int]) -> Tensor:
    """Return two seeded noise images of `shape`, with the device and dtype of `module`."""
    images = torch.rand(2, 3, *shape, generator=torch.Generator().manual_seed(0))
    return images.to(next(module.parameters()))
