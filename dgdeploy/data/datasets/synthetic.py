"""The demo's images: the same shapes, drawn in several styles."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

SIZE = 32
_SUPERSAMPLED_SIZE = 4 * SIZE  # for antialiasing

PixelValues = NDArray[np.float64]


# The radius of each vertex, at equal angular steps.
SHAPES = {
    "circle": [0.85] * 32,
    "square": [1.0] * 4,
    "star": [1.1, 0.45] * 5,
    "triangle": [1.1] * 3,
}


def _render_print(
    mask: PixelValues, edge: PixelValues, generator: np.random.Generator
) -> PixelValues:
    return _blend_colors(generator.uniform(0.75, 1, 3), generator.uniform(0, 0.55, 3), mask)


def _render_fabric(
    mask: PixelValues, edge: PixelValues, generator: np.random.Generator
) -> PixelValues:
    y, x = np.mgrid[:SIZE, :SIZE, :1][:2]
    weave = 0.12 * np.sin(generator.uniform(-1.5, 1.5) * x + generator.uniform(0.8, 1.5) * y)
    return _blend_colors(
        generator.uniform(0.55, 0.85, 3) + weave, generator.uniform(0.05, 0.4, 3), mask
    )


def _render_night(
    mask: PixelValues, edge: PixelValues, generator: np.random.Generator
) -> PixelValues:
    grain = generator.normal(0, 0.04, (SIZE, SIZE, 3))
    return (
        _blend_colors(generator.uniform(0, 0.2, 3), generator.uniform(0.35, 0.8, 3), mask) + grain
    )


def _render_chalk(
    mask: PixelValues, edge: PixelValues, generator: np.random.Generator
) -> PixelValues:
    dust = generator.uniform(0.6, 1, (SIZE, SIZE, 1))
    return _blend_colors(
        generator.uniform((0.1, 0.25, 0.15), (0.2, 0.4, 0.3)), np.ones(3), edge * dust
    )


STYLES: dict[str, Callable[[PixelValues, PixelValues, np.random.Generator], PixelValues]] = {
    "print": _render_print,
    "fabric": _render_fabric,
    "night": _render_night,
    "chalk": _render_chalk,
}


def write_shapes(root: Path, images_per_class: int, seed: int = 0) -> None:
    """Write `root/style/shape/N.png`, with `images_per_class` images per shape and style."""
    generator = np.random.default_rng(seed)
    for style, render in STYLES.items():
        for shape, radii in SHAPES.items():
            directory = root / style / shape
            directory.mkdir(parents=True)
            for number in range(images_per_class):
                pixel_values = render(*_draw_masks(radii, generator), generator).clip(0, 1)
                Image.fromarray((255 * pixel_values).astype(np.uint8)).save(
                    directory / f"{number}.png"
                )


def _draw_masks(
    radii: list[float], generator: np.random.Generator
) -> tuple[PixelValues, PixelValues]:
    """Return the shape's fill mask and outline mask, with values in [0, 1]."""
    size = _SUPERSAMPLED_SIZE * generator.uniform(0.26, 0.38)
    x, y = _SUPERSAMPLED_SIZE * generator.uniform(0.42, 0.58, 2)
    angles = generator.uniform(0, math.tau) + np.linspace(0, math.tau, len(radii), endpoint=False)
    vertices = [
        (x + size * radius * math.cos(angle), y + size * radius * math.sin(angle))
        for radius, angle in zip(radii, angles, strict=True)
    ]
    area = Image.new("L", (_SUPERSAMPLED_SIZE, _SUPERSAMPLED_SIZE))
    outline = Image.new("L", (_SUPERSAMPLED_SIZE, _SUPERSAMPLED_SIZE))
    ImageDraw.Draw(area).polygon(vertices, fill=255)
    ImageDraw.Draw(outline).line([*vertices, vertices[0]], fill=255, width=7)
    return _downsample_mask(area), _downsample_mask(outline)


def _downsample_mask(mask: Image.Image) -> PixelValues:
    coverage: PixelValues = np.asarray(mask.reduce(_SUPERSAMPLED_SIZE // SIZE))[..., None] / 255
    return coverage


def _blend_colors(
    background: PixelValues, foreground: PixelValues, mask: PixelValues
) -> PixelValues:
    return background + (foreground - background) * mask
