"""Conversion of recipes in earlier formats."""

from pathlib import Path

import pytest

from dgdeploy import DgdeployError
from dgdeploy.config.loader import diff_recipes, load_recipe, load_stored_recipe
from dgdeploy.config.schema import DataConfig, Recipe
from dgdeploy.training.defaults import resolve_defaults

RENAMES = [
    ("augment", "borrow", "fourier_mix_probability"),
    ("train", "challenge", "rsc_probability"),
    ("train", "average_from", "swa_start_fraction"),
    ("train", "head_first", "head_only_fraction"),
    ("train", "first_size", "initial_size_fraction"),
    ("parent", "answers", "kl_weight"),
    ("parent", "features", "feature_weight"),
]
parametrize_renames = pytest.mark.parametrize(("table", "old_name", "new_name"), RENAMES)


def write_recipe(header, table, body=""):
    if table == "parent":
        body += "\nrun = 'parent'"
    path = Path("recipe.toml")
    path.write_text(f"{header}\n[data]\nroot = 'photos'\n[{table}]\n{body}\n")
    return path


@parametrize_renames
@pytest.mark.parametrize("load", [load_recipe, load_stored_recipe])
def test_format_1_key_is_converted_with_its_value(table, old_name, new_name, load):
    default_recipe = load(write_recipe("format = 2", table))
    recipe = load(write_recipe("format = 1", table, f"{old_name} = 0.125"))
    assert diff_recipes(recipe, default_recipe) == {f"{table}.{new_name}": 0.125}
    assert recipe.format == 4


@parametrize_renames
@pytest.mark.parametrize("header", ["", "format = 2"])
def test_old_key_outside_format_1_names_new_key(table, old_name, new_name, header):
    with pytest.raises(DgdeployError, match=f"'{table}.{old_name}' is now '{table}.{new_name}'"):
        load_recipe(write_recipe(header, table, f"{old_name} = 0.125"))


@parametrize_renames
@pytest.mark.parametrize("header", ["format = 1", "format = 2"])
def test_old_key_in_override_names_new_key(table, old_name, new_name, header):
    with pytest.raises(DgdeployError, match=f"is now '{table}.{new_name}'"):
        load_recipe(write_recipe(header, table), [f"{table}.{old_name}=0.125"])


@parametrize_renames
def test_format_1_rejects_both_names_of_a_key(table, old_name, new_name):
    with pytest.raises(DgdeployError, match=f"is now '{table}.{new_name}'"):
        load_recipe(write_recipe("format = 1", table, f"{old_name} = 0.125\n{new_name} = 0.25"))


def summarize_defaults(recipe):
    model, train = recipe.model, resolve_defaults(recipe).train
    return model.backbone, model.size, recipe.method.name, train.batch_size, train.frozen_stages


@pytest.mark.parametrize("header", ["format = 1", "format = 2"])
def test_earlier_format_keeps_its_defaults(header):
    recipe = load_recipe(write_recipe(header, "train"))
    assert summarize_defaults(recipe) == ("resnet18.tv_in1k", 224, "stylize", 48, 2)
    assert resolve_defaults(recipe).train.learning_rate == 1e-4


@pytest.mark.parametrize("header", ["", "format = 3", "format = 4"])
def test_current_format_has_defaults_that_follow_the_backbone(header):
    path = write_recipe(header, "train")
    default_summary = summarize_defaults(load_recipe(path))
    assert default_summary == ("tf_efficientnet_b0.ns_jft_in1k", 160, "erm", 32, 4)
    for source in (path, Recipe(DataConfig("photos"))):
        recipe = load_recipe(source, ["model.backbone=resnet18"])
        assert summarize_defaults(recipe) == ("resnet18", 224, "erm", 32, 2)


@pytest.mark.parametrize(
    ("load", "header", "expected"),
    [
        (load_recipe, "", 0),
        (load_recipe, "format = 1", 0.35),
        (load_stored_recipe, "format = 1", 0),
    ],
)
def test_rsc_is_on_only_in_a_recipe_of_an_earlier_format(load, header, expected):
    assert load(write_recipe(header, "train")).train.rsc_probability == expected


@pytest.mark.parametrize("load", [load_recipe, load_stored_recipe])
@pytest.mark.parametrize(("format_version", "expected"), [(1, 0), (2, 0), (3, 0), (4, 0.3)])
def test_weight_interpolation_is_on_from_format_4(load, format_version, expected):
    recipe = load(write_recipe(f"format = {format_version}", "train"))
    assert recipe.train.pretrained_fraction == expected
