import shutil
from pathlib import Path

import numpy as np
import pytest

from dgdeploy import workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.config.loader import load_recipe, with_held_out
from dgdeploy.config.redaction import format_recipe_without_paths, redact_image_path
from dgdeploy.data.builder import build_preprocess_config, load_recipe_with_data, read_split
from dgdeploy.data.image_source import ImageSource
from dgdeploy.data.readers.site import read_site
from dgdeploy.data.split import EXCLUDED, PSEUDO_LABELLED, Split
from dgdeploy.errors import DgdeployError
from dgdeploy.training.resume import read_unsplit_index, restore_recipe, restore_split
from tests.helpers.images import map_labels_by_path, write_images

RECIPE = """\
[data]
root = "data/lab"
layout = "class"
held_out = ["field"]

[data.roots.field]
root = "data/field"
class_map = { "Cats" = "cat", "St. Bernard" = "dog" }

[train]
learning_rate = 0.001
"""


@pytest.fixture(autouse=True)
def _write_dataset(_isolate_directories):
    write_images("data/lab/cat", "data/lab/dog", "data/field/Cats", "data/field/St. Bernard")
    Path("recipe.toml").write_text(RECIPE)


def load_split(*overrides):
    return read_split(load_recipe("recipe.toml", overrides).data)


def create_run(recipe, split):
    recipe = with_held_out(recipe, split.list_held_out_domains())
    return Run.create_in_directory(
        recipe, split, build_preprocess_config(recipe, split), Path("run")
    )


def test_further_root_is_a_held_out_domain_with_mapped_classes():
    split = load_split()
    labels = map_labels_by_path(split.index)
    assert labels["cat/0.png"] == ("cat", "source")
    assert labels["../field/St. Bernard/0.png"] == ("dog", "field")
    assert len(split.held_out) == 12
    assert load_split("data.domain=lab").index.domains == ("field", "lab")


def test_held_out_root_does_not_change_the_source_split():
    pattern = r"data.group_pattern=^\d"
    single_root_split = load_split(pattern, "data.roots={}", "data.held_out=[]")
    assert load_split(pattern).validation.paths == single_root_split.validation.paths


def test_manifest_root_is_held_out_with_all_its_domains_and_resumes():
    Path("data/site.csv").write_text(
        "path,label,camera\nfield/Cats/0.png,0,north\nfield/St. Bernard/0.png,1,south\n"
    )
    overrides = [
        "data.roots.field.root=data/site.csv",
        "data.roots.field.class_map={0 = 'cat', 1 = 'dog'}",
    ]
    recipe = load_recipe("recipe.toml", overrides)
    split = read_split(recipe.data)
    assert map_labels_by_path(split.held_out) == {
        "../field/Cats/0.png": ("cat", "field/north"),
        "../field/St. Bernard/0.png": ("dog", "field/south"),
    }
    assert workflows.check(recipe).domains["field/north"].held_out
    run = create_run(recipe, split)
    assert restore_recipe(run, recipe, split, (), "restart") == run.recipe


def test_copies_are_found_across_roots():
    shutil.copy("data/lab/cat/0.png", "data/field/Cats/copy.png")
    split = load_split()
    assert split.index.select_images(split.role == EXCLUDED).paths == ["../field/Cats/copy.png"]


def test_pattern_groups_are_scoped_to_their_root():
    split = load_split(r"data.group_pattern=^\d", r"data.roots.field.group_pattern=^\d")
    assert len(np.unique(split.index.group)) == 12


def test_val_subset_applies_only_to_its_root():
    write_images(
        *(f"extra/{subset}/{name}" for subset in ("train", "val") for name in ("cat", "dog"))
    )
    paths = load_split("data.roots.extra.root=extra").validation.paths
    extra_paths = [path for path in paths if path.startswith("../../extra/")]
    assert len(extra_paths) == 12
    assert all("/val/" in path for path in extra_paths)
    assert set(paths) - set(extra_paths) == set(load_split().validation.paths)


def test_class_map_merges_drops_and_applies_after_the_root_map():
    write_images("data/lab/kitten", "data/lab/v1.blurred")
    result = workflows.check(
        "recipe.toml",
        overrides=[
            "data.class_map.kitten=1",
            "data.class_map.cat=1",
            "data.class_map.dog=cat",
            "data.class_map.v1.blurred=",
        ],
    )
    assert not result.errors
    assert result.classes == {"1": 18, "cat": 12}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.class_map.dogs=x", "data.class_map has the key 'dogs'.*Did you mean 'dog'"),
        ("data.roots.field.class_map.cats=x", "field.class_map has the key 'cats'.*'Cats'"),
        ("data.class_map={cat = '', dog = ''}", "drops every class"),
        ("data.class_map={cat = 0}", "must be a class name in quotes"),
        ("data.roots.field.class_map={}", r'\[data.class_map\]\n  "Cats" = "cat"'),
        ("data.roots.field.layuot=class", "data.roots.field.layuot'. Did you mean 'layout'"),
        ("data.roots.field.held_out=true", "Add the root's name to data.held_out"),
        ("data.roots.field.root=missing", r"In \[data.roots.field\]: There is no directory"),
        ("data.roots.other.layout=class", "set data.roots.other.root"),
        ("data.roots.other.root=data/lab", "more than one root"),
        ("data.roots.other=data/lab", "data.roots.other is not a table"),
        ("data.roots=['a']", r"table \[data.roots.NAME\]"),
    ],
)
def test_invalid_root_or_class_map_is_rejected(override, message):
    with pytest.raises(DgdeployError, match=message):
        load_split(override)


def test_run_resumes_and_reads_images_after_all_roots_move():
    recipe = load_recipe("recipe.toml")
    run = create_run(recipe, read_split(recipe.data))
    assert run.recipe == recipe
    Path("data").rename("moved")
    moved_recipe = load_recipe_with_data("recipe.toml", data="moved/lab")
    split = restore_split(run, read_unsplit_index(moved_recipe.data), "restart")
    assert restore_recipe(run, moved_recipe, split, (), "restart") == moved_recipe
    source = ImageSource.from_index(run.load_split("moved/lab").index, run.metadata.pixels)
    assert sum(map(len, source.iter_batches(8))) == 24


def test_restore_split_ignores_only_pseudo_labels():
    recipe = load_recipe("recipe.toml")
    split = read_split(recipe.data)
    role = np.where(split.is_source, split.role, PSEUDO_LABELLED).astype(np.int8)
    run = create_run(recipe, Split(split.index, role))
    relabelled_index = load_split("data.roots.field.class_map.Cats=dog").index
    restored_index = restore_split(run, relabelled_index, "restart").index
    assert map_labels_by_path(restored_index) == map_labels_by_path(split.index)
    with pytest.raises(DgdeployError, match="has changed"):
        restore_split(run, load_split("data.class_map.cat=lynx").index, "restart")


def test_read_site_accepts_the_recipe_that_its_error_shows():
    Path("data/field/St. Bernard").rename("data/field/dog")
    with pytest.raises(DgdeployError) as error_info:
        read_site(Path("data/field"), ("cat", "dog"), None, labels=True)
    Path("site.toml").write_text(str(error_info.value).partition("\n")[2])
    index = read_site(Path("site.toml"), ("cat", "dog"), None, labels=True)
    assert map_labels_by_path(index)["Cats/0.png"] == ("cat", "site")


def test_read_site_names_the_entry_with_a_misspelled_value():
    Path("site.toml").write_text('[data]\nroot = "data/field"\nclass_map = { Cats = "catt" }')
    with pytest.raises(DgdeployError, match='"Cats" = "cat"'):
        read_site(Path("site.toml"), ("cat", "dog"), None, labels=True)


def test_init_writes_roots_and_class_maps():
    overrides = ["data.roots.field.root=data/field", "data.class_map.St. Bernard=dog"]
    workflows.init("data/lab", out="new.toml", held_out=["field"], overrides=overrides)
    config = load_recipe("new.toml").data
    assert config.roots["field"].root == str(Path("data/field").resolve())
    assert config.class_map == {"St. Bernard": "dog"}


def test_redaction_removes_local_directories(tmp_path):
    recipe = load_recipe("recipe.toml", ["adapt.run=runs/a", "data.roots.field.images=data"])
    text = format_recipe_without_paths(recipe)
    assert tmp_path.name not in text
    assert 'root = "field"' in text
    assert redact_image_path("../../home/user/field/cat/0.png") == "cat/0.png"
    assert redact_image_path("line1/cat/0.png") == "line1/cat/0.png"
