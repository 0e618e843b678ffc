"""A recipe in format 4 still opens."""

from dgdeploy.config.loader import diff_recipes, load_recipe
from tests.helpers.paths import STORED_DIRECTORY


def test_stored_recipe_differs_from_format_3_only_in_weight_interpolation():
    recipe = load_recipe(STORED_DIRECTORY / "v4/recipe.toml")
    format_3_recipe = load_recipe(STORED_DIRECTORY / "v3/recipe.toml")
    assert diff_recipes(recipe, format_3_recipe) == {"train.pretrained_fraction": 0.3}
