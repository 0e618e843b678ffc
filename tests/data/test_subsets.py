"""Datasets with a predefined train/val/test split."""

import shutil
from pathlib import Path

import pytest

from dgdeploy import DgdeployError, workflows
from dgdeploy.config.loader import load_recipe
from dgdeploy.config.schema import DataConfig
from dgdeploy.data.builder import read_index, read_split
from dgdeploy.data.split import ROLES
from dgdeploy.workflows._sweep import fold_domains
from tests.helpers.images import write_images

SUBSET_NAMES = ("train", "val", "test")


def write_dataset(template, subsets=SUBSET_NAMES):
    """Write `data/`, and return the image paths of each subset."""
    paths = {}
    for subset in subsets:
        directories = {
            "data/" + template.format(subset=subset, domain=domain, label=label)
            for domain in "xy"
            for label in "ab"
        }
        paths[subset] = {
            path.relative_to("data").as_posix() for path in write_images(*directories, count=3)
        }
    return paths


def list_paths_by_role(split):
    return [set(index.paths) for index in (split.train, split.validation, split.held_out)]


@pytest.mark.parametrize(
    "subsets",
    [SUBSET_NAMES, ("Training", "VALID", "Testing"), ("seg_train", "val2017", "test_set")],
)
@pytest.mark.parametrize(
    ("template", "layout", "expected_domains"),
    [
        ("{subset}/{label}", None, None),
        ("{subset}/{label}", "class", ("test",)),
        ("{subset}/{label}", "*/class", ("test",)),
        ("{label}/{subset}", "class", ("test",)),
        ("{domain}/{subset}/{label}", None, ("x/test", "y/test")),
        ("{subset}/{domain}/{label}", "*/domain/class", ("x/test", "y/test")),
        ("{domain}/{label}/{subset}", None, ("x/test", "y/test")),
    ],
)
def test_split_follows_subset_directories(template, layout, expected_domains, subsets, caplog):
    paths = write_dataset(template, subsets)
    split = read_split(DataConfig("data", layout))
    assert list_paths_by_role(split) == list(paths.values())
    assert split.index.classes == ("a", "b")
    assert split.list_held_out_domains() == (expected_domains or subsets[2:])
    assert not caplog.text


def test_split_takes_validation_from_train_without_val_directory():
    paths = write_dataset("{subset}/{label}", ("train", "test"))
    train, validation, held_out = list_paths_by_role(read_split(DataConfig("data")))
    assert (train | validation, held_out) == (paths["train"], paths["test"])
    assert validation


def test_split_keeps_copies_of_training_images_out_of_val_and_test():
    paths = write_dataset("{subset}/{label}")
    for subset in ("val", "test"):
        shutil.copy("data/train/a/0.png", f"data/{subset}/a/copy.png")
    split = read_split(DataConfig("data"))
    assert set(split.evaluation.paths) == paths["val"] | paths["test"]
    assert ROLES[split.role[split.index.paths.index("test/a/copy.png")]] == "excluded"


def test_split_ignores_class_named_train_or_test_and_obeys_opt_out():
    write_images("vehicles/train", "vehicles/test", "vehicles/bus", count=3)
    assert not read_split(DataConfig("vehicles", "class")).list_held_out_domains()
    write_dataset("{subset}/{label}")
    assert not read_split(DataConfig("data", predefined_split=False)).list_held_out_domains()


def test_split_follows_manifest_column_and_list_file_names():
    paths = write_dataset("{label}/{subset}", ("p", "q", "r"))
    lines = ["path,label,Split"]
    for subset, subset_paths in zip(SUBSET_NAMES, paths.values(), strict=True):
        lines += [f"{path},{path[0]},{subset.title()}" for path in subset_paths]
        Path(f"data/{subset}.txt").write_text(
            "".join(f"{path} {path[0]}\n" for path in subset_paths)
        )
    Path("data/labels.csv").write_text("\n".join(lines))
    for root in ("data/labels.csv", "data/*.txt"):
        assert list_paths_by_role(read_split(DataConfig(root))) == list(paths.values())
    Path("data/labels.csv").write_text("\n".join(lines).replace("Test", "Tset"))
    with pytest.raises(DgdeployError, match="Tset"):
        read_split(DataConfig("data/labels.csv"))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{subset}/{label}", ("test",)),
        ("{label}/{subset}", ("test",)),
        ("{domain}/{subset}/{label}", ("x/test", "y/test")),
    ],
)
def test_init_recognises_subset_directories(template, expected):
    write_dataset(template)
    assert workflows.init("data").classes == ["a", "b"]
    assert load_recipe("recipe.toml").data.held_out == expected
    assert not workflows.check("recipe.toml").errors


def test_fold_domains_omits_test_domains():
    write_dataset("{domain}/{subset}/{label}")
    assert fold_domains(read_index(DataConfig("data")), 5) == {"x": ["x"], "y": ["y"]}


def test_train_stores_test_domain_as_held_out_and_resumes(recipe):
    write_dataset("{subset}/{label}")
    shutil.copy("data/train/a/0.png", "data/test/a/copy.png")
    overrides = ["data.root=data", "data.held_out=", "train.epochs=1"]
    run = workflows.train(recipe, overrides=overrides)
    assert run.recipe.data.held_out == ("test",)
    assert (run.result.domains["test"].held_out, run.result.domains["test"].images) == (True, 6)
    assert workflows.train(recipe, overrides=overrides, resume=True) == run
