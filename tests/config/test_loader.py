import random
from pathlib import Path

import pytest

from dgdeploy.config.loader import BUILTIN_RECIPE_DIRECTORY, load_recipe, to_toml
from dgdeploy.errors import DgdeployError

ROOT = '[data]\nroot = "photos"\n'


def load_recipe_text(text, *overrides, file_name="recipe.toml"):
    path = Path(file_name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return load_recipe(path, overrides)


def test_load_recipe_needs_only_root_relative_to_file(tmp_path):
    recipe = load_recipe_text(ROOT, file_name="project/recipe.toml")
    assert recipe.data.root == str(tmp_path / "project" / "photos")
    assert recipe.model.shape == (160, 160)
    assert recipe.teacher is None


def test_override_root_is_relative_to_working_directory(tmp_path):
    assert load_recipe_text(
        ROOT, "data.root=here", file_name="project/recipe.toml"
    ).data.root == str(tmp_path / "here")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROOT + "[train]\nepoch = 3", "no key 'train.epoch'. Did you mean 'train.epochs'"),
        (ROOT + "[train]\nlr = 0.1", "Did you mean 'train.learning_rate'"),
        (ROOT + "[train]\nWD = 0.1", "Did you mean 'train.weight_decay'"),
        (ROOT + "[train]\nimgsz = 64", "Did you mean 'model.size'"),
        (ROOT + "[augment]\ngray = 0", "Did you mean 'augment.grey'"),
        (ROOT + "[train]\nmomentum = 0.9", "'train.momentum'. The keys of [train] are: "),
        ("momentum = 0.9\n" + ROOT, "outside any table. Put it under"),
        (ROOT + "[trian]\nepochs = 3", "no table [trian]. Did you mean 'train'"),
        (ROOT + "[model]\nepochs = 3", "Did you mean 'train.epochs'"),
        ("epochs = 3\n" + ROOT, "outside any table. Did you mean 'train.epochs'"),
        (ROOT + '[method]\nname = "stylise"', "Did you mean 'stylize'"),
        (ROOT + '[train]\nepochs = "3"', "train.epochs: expected int"),
        (ROOT + "[train]\nepochs = 0", "train.epochs: expected int >= 1"),
        (ROOT + "[train]\nlearning_rate = nan", "train.learning_rate"),
        (ROOT + "[model]\nsize = [224, 2]", "from 8 to 4096"),
        ("[model]\nsize = 64", "set data.root"),
        ("[data\n", "line 1"),
        ("format = 99\n" + ROOT, "Upgrade dgdeploy"),
    ],
)
def test_load_recipe_explains_invalid_recipe(text, message):
    with pytest.raises(DgdeployError) as error:
        load_recipe_text(text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.epochs=3", 3),
        ("train.learning_rate=1e-4", 1e-4),
        ("augment.flip=false", False),
        ("model.size=[64,320]", (64, 320)),
        ("method.name=stylize+decaug", "stylize+decaug"),
        ("data.held_out=007", ("007",)),
        ("data.held_out=[a, b]", ("a", "b")),
        ('data.held_out=["a,b"]', ("a,b",)),
        ("data.held_out=[]", ()),
        ("teacher.weight=1", 1.0),
    ],
)
def test_override_accepts_unquoted_values(override, expected):
    table, key = override.partition("=")[0].split(".")
    assert getattr(getattr(load_recipe_text(ROOT, override), table), key) == expected


@pytest.mark.parametrize("override", ["epochs=3", "train.epochs", "train.epocs=3", "format.x=1"])
def test_load_recipe_rejects_invalid_override(override):
    with pytest.raises(DgdeployError):
        load_recipe_text("format = 1\n" + ROOT, override)


def test_empty_teacher_table_selects_default_teacher():
    recipe = load_recipe_text(ROOT + '[method]\nname = "decaug"\n[teacher]\n')
    assert "dinov2" in recipe.teacher.backbone
    assert (recipe.display_name, recipe.method_names) == ("decaug+teacher", ["decaug", "teacher"])


@pytest.mark.parametrize("seed", range(10))
def test_to_toml_round_trips(seed):
    overrides = [
        "model.size=[64,96]",
        "teacher.size=112",
        "data.held_out=é\\,日本",
        "train.epochs=7",
    ]
    overrides += ["model.mean=[0.1,0.2,0.3]", "augment.flip=false", "decaug.epsilon=1e-5"]
    recipe = load_recipe_text(ROOT, *random.Random(seed).sample(overrides, 3))
    Path("written.toml").write_bytes(to_toml(recipe))
    assert load_recipe("written.toml") == recipe


@pytest.mark.parametrize(
    "name", sorted(path.name for path in BUILTIN_RECIPE_DIRECTORY.glob("*.toml"))
)
def test_load_recipe_finds_builtin_recipes(name):
    assert load_recipe(f"recipes/{name}").data.root in ("pacs", "colored_mnist")


@pytest.mark.parametrize("path", [r"data\new", r"C:\temp", r"C:\Users\me", r"data\set", "data\\"])
def test_load_recipe_explains_backslash_in_double_quotes(path):
    with pytest.raises(DgdeployError, match="'single quotes'"):
        load_recipe_text(f'[data]\nroot = "{path}"\n')
    assert load_recipe_text(f"[data]\nroot = '{path}'\n")


def test_load_recipe_suggests_init_for_manifest_or_directory():
    with pytest.raises(DgdeployError, match=r"dgdeploy init labels\.csv"):
        load_recipe_text("path,label\na.png,cat\n", file_name="labels.csv")
    Path("photos").mkdir()
    with pytest.raises(DgdeployError, match="dgdeploy init photos"):
        load_recipe("photos")
