"""Augmentation of a whole batch at once, on the training device.

Each transform leaves a fraction of the images unchanged. A class that a transform can erase, such
as a small mark or a brightness level, is therefore still learned from the others.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from dgdeploy.config.schema import AugmentConfig
from dgdeploy.training.distributed import SINGLE_PROCESS, DistributedContext
from dgdeploy.training.image_cache import to_float_nchw

_AFFINE_PROBABILITY = 0.75
_COLOR_JITTER_PROBABILITY = 0.6
_STYLE_PARAMETER_COUNT = 1 + 3 * 3 * 3 * 3  # a blend weight and a 3x3 RGB-to-RGB kernel
_UNIFORM_COUNTS = [7, 3, 1 + _STYLE_PARAMETER_COUNT, 6]  # affine, Fourier, style and color
_LUMA = (0.299, 0.587, 0.114)

Transform = Callable[[Tensor, Tensor], Tensor]
"""Maps images, and a row of uniform random numbers for each, to new images."""


def draw_augmentation(batch_size: int, generator: torch.Generator) -> Tensor:
    """Return each image's uniform random numbers, on the device of `generator`."""
    column_count = sum(_UNIFORM_COUNTS)
    return torch.rand(batch_size, column_count, generator=generator, device=generator.device)


def augment_batch(
    pixels: Tensor,
    shape: tuple[int, int],
    config: AugmentConfig,
    uniform: Tensor,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> Tensor:
    """Return NCHW floats from 0 to 1, at `shape`. On a GPU, no tensor's value reaches the host.

    Args:
        pixels: This process's uint8 NHWC images.
        shape: The output height and width.
        config: The strength of each transform.
        uniform: The result of `draw_augmentation`, for the images of all processes.
        distributed: The processes that share the batch. The result does not depend on their number.
    """
    affine, fourier, style, color = distributed.select_shard(uniform).split(_UNIFORM_COUNTS, 1)
    images = _apply_random_affine(_resize_to_float(pixels, shape), config, affine)
    if config.fourier_mix_probability:
        mix = partial(_mix_fourier_amplitude, batch=distributed.all_gather(images))
        _transform_fraction(images, mix, config.fourier_mix_probability, fourier)
    if config.restyle:
        # An image's index in the whole batch determines its style, which keeps every shape static.
        style_count = len(_STYLE_TRANSFORMS)
        for row in range(min(style_count, len(images))):
            transform = _STYLE_TRANSFORMS[(distributed.rank * len(images) + row) % style_count]
            rows = slice(row, None, style_count)
            _transform_fraction(images[rows], transform, config.restyle, style[rows])
    if config.colour or config.grey:
        images = _apply_color_jitter(images, config, color)
    return images.contiguous(memory_format=torch.channels_last)


def _transform_fraction(
    images: Tensor, transform: Transform, probability: float, uniform: Tensor
) -> None:
    """Apply `transform` in place to each image whose first random number is below `probability`."""
    is_selected, parameters = uniform[:, 0] < probability, uniform[:, 1:]
    if not images.is_cpu:  # selecting rows would synchronize
        transformed = transform(images, parameters)
        images.copy_(torch.where(is_selected[:, None, None, None], transformed, images))
    elif is_selected.any():
        images[is_selected] = transform(images[is_selected], parameters[is_selected])


def _resize_to_float(pixels: Tensor, shape: tuple[int, int]) -> Tensor:
    if pixels.shape[1:3] == shape:
        return to_float_nchw(pixels)
    images = pixels.permute(0, 3, 1, 2)
    images = (
        images if images.is_cpu else images.float()
    )  # only the CPU resizes uint8, and there it is faster
    return F.interpolate(images, shape, mode="bilinear", antialias=True).float().div_(255)


def _apply_random_affine(images: Tensor, config: AugmentConfig, uniform: Tensor) -> Tensor:
    """Crop, stretch, rotate and flip in one resampling."""
    if config.crop == 1 and not config.rotate and not config.flip:
        return images
    is_transformed = (uniform[:, 0] < _AFFINE_PROBABILITY).float()
    area = 1 - is_transformed * uniform[:, 1] * (1 - config.crop)
    half_width = area ** (0.25 + 0.5 * uniform[:, 2])
    half_height = area / half_width
    angle = is_transformed * (2 * uniform[:, 3] - 1) * math.radians(config.rotate)
    mirror = torch.where((uniform[:, 4] < 0.5) & config.flip, -1.0, 1.0)
    cos, sin = angle.cos(), angle.sin()
    aspect = images.shape[2] / images.shape[3]
    x_scale = mirror * half_width
    matrix = [
        (cos * x_scale, -sin * half_height * aspect, (2 * uniform[:, 5] - 1) * (1 - half_width)),
        (sin * x_scale / aspect, cos * half_height, (2 * uniform[:, 6] - 1) * (1 - half_height)),
    ]
    theta = torch.stack([torch.stack(row, 1) for row in matrix], 1)[..., None, None]
    # This is `affine_grid`, without its slow matrix product of inner dimension 3.
    y, x = (
        (2 * torch.arange(side, device=images.device) + 1) / side - 1 for side in images.shape[2:]
    )
    grid = (theta[:, :, 0] * x + theta[:, :, 2]) + theta[:, :, 1] * y[:, None]
    return F.grid_sample(
        images, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
    )


def _mix_fourier_amplitude(images: Tensor, uniform: Tensor, batch: Tensor) -> Tensor:
    """Mix in the Fourier amplitudes of an image of `batch`, and keep the phases.

    Amplitudes encode color and texture, and phases encode position (Xu et al., CVPR 2021).
    """
    spectrum = torch.fft.rfft2(images)
    source_indices = (uniform[:, 0] * len(batch)).long().clamp_max(len(batch) - 1)
    source_amplitude = torch.fft.rfft2(batch[source_indices]).abs()
    # The small constant keeps rounding noise, in a blank image, from becoming a pattern.
    ratio = source_amplitude / (spectrum.abs() + 1e-2)
    mixed_spectrum = spectrum * (1 + _broadcast_column(uniform, 1) * (ratio - 1))
    mixed: Tensor = torch.fft.irfft2(mixed_spectrum, images.shape[2:])
    return mixed.clamp(0, 1)


def _apply_color_jitter(images: Tensor, config: AugmentConfig, uniform: Tensor) -> Tensor:
    """Change hue, saturation, contrast and brightness in one affine color map per image."""
    strength = config.colour * (uniform[:, :1] < _COLOR_JITTER_PROBABILITY)
    hue, saturation, contrast, brightness = (strength * (2 * uniform[:, 1:5] - 1)).T[
        ..., None, None
    ]
    saturation = torch.where(uniform[:, 5, None, None] < config.grey, 0, 1 + saturation)
    luma = torch.stack([uniform.new_full((), weight) for weight in _LUMA]).expand(3, 3)
    identity = torch.eye(3, device=images.device)
    # Rodrigues' formula for a rotation about the grey axis.
    cross_product_matrix = (identity.roll(1, 0) - identity.roll(1, 1)) / math.sqrt(3)
    cos, sin = (math.pi * hue).cos(), (math.pi * hue).sin()
    hue_rotation = cos * identity + sin * cross_product_matrix + (1 - cos) / 3
    matrix = luma + saturation * hue_rotation @ (identity - luma)
    gain = (1 + brightness) * (1 + contrast) * matrix
    offset = -((1 + brightness) * contrast)[..., None] * images.mean((1, 2, 3), keepdim=True)
    jittered: Tensor = offset
    for channel in range(3):
        jittered = jittered.addcmul(images[:, channel, None], gain[:, :, channel, None, None])
    return jittered.clamp_(0, 1)


def _broadcast_column(uniform: Tensor, column: int) -> Tensor:
    return uniform[:, column, None, None, None]


def _apply_blur(images: Tensor) -> Tensor:
    images = F.pad(images, (1, 1, 1, 1), "replicate")
    images = images[..., :-2] + 2 * images[..., 1:-1] + images[..., 2:]
    return (images[..., :-2, :] + 2 * images[..., 1:-1, :] + images[..., 2:, :]) / 16


def _stretch_contrast(images: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return (images - low) / (high - low).clamp_min(0.05)


def _detect_edges(images: Tensor, uniform: Tensor) -> Tensor:
    """Return each pixel's edge strength relative to its image, from 0 to 1."""
    smooth = F.pad(_apply_blur(images), (1, 1, 1, 1), "replicate")
    gradient_x = smooth[..., 1:-1, 2:] - smooth[..., 1:-1, :-2]
    gradient_y = smooth[..., 2:, 1:-1] - smooth[..., :-2, 1:-1]
    edges = (gradient_x.square() + gradient_y.square()).sum(1, keepdim=True).sqrt()
    deviation, mean = torch.std_mean(edges, (2, 3), keepdim=True)
    return ((edges - mean) / (deviation + 1e-3) - _broadcast_column(uniform, 0)).clamp(0, 1)


def _apply_line_drawing(images: Tensor, uniform: Tensor) -> Tensor:
    """Keep only the shape: dark edges on white."""
    return (1 - _detect_edges(images, uniform)).expand_as(images)


def _apply_posterization(images: Tensor, uniform: Tensor) -> Tensor:
    """Remove texture: reduce to a few flat colors, and darken the edges."""
    level_count = (2 + 4 * _broadcast_column(uniform, 1)).floor()
    return (
        (_apply_blur(_apply_blur(images)) * level_count).round()
        / level_count
        * (1 - _broadcast_column(uniform, 2) * _detect_edges(images, uniform))
    )


def _apply_random_convolution(images: Tensor, uniform: Tensor) -> Tensor:
    """Blend the image with a random 3x3 convolution of it (Xu et al., ICLR 2021)."""
    padded = F.pad(images, (1, 1, 1, 1), "replicate").flatten(0, 1)[None]
    kernels = (uniform[:, 1:] - 0.5).reshape(-1, 3, 3, 3)
    filtered = F.conv2d(padded, kernels, groups=len(images)).reshape(images.shape)
    return torch.lerp(
        images, _stretch_contrast(filtered), 0.5 + 0.5 * _broadcast_column(uniform, 0)
    )


def _apply_solarization(images: Tensor, uniform: Tensor) -> Tensor:
    """Invert pixel values above a random threshold."""
    return torch.where(images >= _broadcast_column(uniform, 0), 1 - images, images)


def _apply_sharpness(images: Tensor, uniform: Tensor) -> Tensor:
    """Blur or sharpen by a random amount."""
    return torch.lerp(
        _apply_blur(_apply_blur(images)), images, 3 * _broadcast_column(uniform, 0).square()
    ).clamp(0, 1)


_STYLE_TRANSFORMS: tuple[Transform, ...] = (
    _apply_line_drawing,
    _apply_posterization,
    _apply_random_convolution,
    _apply_solarization,
    _apply_sharpness,
)
