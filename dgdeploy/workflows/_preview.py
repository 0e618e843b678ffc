"""The `preview` command: a grid of a recipe's augmented images."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from dgdeploy.array_types import PathLike
from dgdeploy.config.schema import Recipe
from dgdeploy.data.builder import build_preprocess_config, load_recipe_with_data, read_split
from dgdeploy.data.loader import iter_image_batches, sample_stratified
from dgdeploy.errors import DgdeployError
from dgdeploy.training.augment import augment_batch, draw_augmentation
from dgdeploy.utils.filesystem import atomic_write_path

_ROW_COUNT = 6
_VIEW_COUNT = 8
_GAP_PIXELS = 4
_GAP_GRAY_VALUE = 128


def preview(
    recipe: PathLike | Recipe,
    *,
    data: PathLike | None = None,
    out: PathLike = "augment.png",
    overrides: Iterable[str] = (),
) -> Path:
    """Write a grid with one training image per row: first preprocessed, then augmented.

    Args:
        recipe: A TOML file, or a `Recipe`.
        data: A copy of the recipe's data, which overrides `data.root`.
        out: The PNG file to write.
        overrides: Changes to the recipe, each `table.key=value`.

    Returns:
        The path of the PNG file.

    Raises:
        DgdeployError: If the recipe or data is invalid, or `out` does not end in `.png`.
    """
    path = Path(out)
    if path.suffix.lower() != ".png":
        raise DgdeployError(f"--out must end in .png, got {path}.")
    recipe = load_recipe_with_data(recipe, overrides, data)
    split = read_split(recipe.data)
    sample = sample_stratified(split.train, _ROW_COUNT)
    images = torch.from_numpy(
        next(iter_image_batches(sample, build_preprocess_config(recipe, split), _ROW_COUNT))
    )
    generator = torch.Generator().manual_seed(recipe.train.seed)
    columns = [images.numpy()]
    for shift in range(_VIEW_COUNT):
        # The roll varies each image's index in the batch, which determines its style.
        uniform = draw_augmentation(len(images), generator)
        view = augment_batch(images.roll(shift, 0), recipe.model.shape, recipe.augment, uniform)
        view = view.roll(-shift, 0)
        columns.append((255 * view).round().byte().permute(0, 2, 3, 1).numpy())
    padding = ((0, 0), (0, _GAP_PIXELS), (0, _GAP_PIXELS), (0, 0))
    rows = np.concatenate(
        [np.pad(column, padding, constant_values=_GAP_GRAY_VALUE) for column in columns], axis=2
    )
    with atomic_write_path(path) as temp_path:
        Image.fromarray(np.concatenate(rows)[:-_GAP_PIXELS, :-_GAP_PIXELS]).save(temp_path)
    return path
