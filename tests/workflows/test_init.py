"""The `init` workflow."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dgdeploy import DgdeployError, workflows
from dgdeploy.config.loader import load_recipe
from dgdeploy.workflows._init import propose_size
from tests.helpers.images import make_image, save_image, write_images


def test_init_infers_class_layout(dgdeploy):
    write_images("data/cat", "data/dog")
    code, out, _ = dgdeploy("init", "data")
    assert code == 0
    assert "12 images\n2 classes: cat, dog\n1 domain: all" in out
    assert 'root = "data"' in Path("recipe.toml").read_text()
    assert workflows.check("recipe.toml").classes == {"cat": 6, "dog": 6}


def test_init_rejects_ambiguous_layout(dgdeploy):
    write_images("data/north/cat", "data/north/dog")
    code, _, err = dgdeploy("init", "data")
    assert code == 2
    assert re.search("--layout 'class/domain' +class 'north', domain 'cat'", err)
    assert not Path("recipe.toml").exists()
    assert workflows.init("data", layout="class/domain").domains == ["cat", "dog"]


@pytest.mark.parametrize(
    ("data_path", "options", "expected_message"),
    [
        ("data/x/cat", {}, "not in directories"),
        ("nowhere", {}, "no directory or file"),
        ("data", {"layout": "domain/class/group"}, "less deeply nested"),
        ("data", {"layout": "domain/class", "held_out": ["X"]}, "Did you mean 'x'"),
    ],
)
def test_init_rejects_invalid_data(data_path, options, expected_message):
    write_images("data/x/cat")
    with pytest.raises(DgdeployError, match=expected_message):
        workflows.init(data_path, **options)
    assert not Path("recipe.toml").exists()


def test_init_does_not_overwrite_recipe():
    write_images("data/cat", "data/dog")
    Path("recipe.toml").write_text("mine")
    with pytest.raises(DgdeployError, match="exists already"):
        workflows.init("data")
    assert Path("recipe.toml").read_text() == "mine"


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((227, 227), (224, 224)),
        ((1080, 1920), (160, 288)),
        ((4000, 3000), (256, 192)),
        ((64, 320), (64, 320)),
        ((14, 14), (32, 32)),
        ((100, 20_000), (32, 1024)),
    ],
)
def test_propose_size_keeps_aspect_ratio(shape, size):
    assert propose_size(*shape, 224) == size


def test_init_reports_downscaling_factor(dgdeploy):
    for label in "ab":
        save_image(f"data/{label}/0.jpg", make_image(label, 1080, 1920))
    out = dgdeploy("init", "data").out
    assert "1080 high and 1920 wide. At 128x224 it is reduced 8.6 times" in out
    assert "under about 17 pixels" in out
    assert load_recipe("recipe.toml").model.size == (128, 224)
    result = workflows.init("data", out="part.toml", overrides=["data.region=[0, 0, 0.1, 0.2]"])
    assert (result.shape, result.size) == ((216, 192), (160, 160))


def test_init_reports_16_bit_images():
    save_image("data/a/0.png", np.full((8, 8), 3000, np.uint16))
    assert any("use 12" in note for note in workflows.init("data").notes)


def test_init_writes_options_and_valid_examples():
    write_images("pacs/x/cat", "pacs/y/dog")
    overrides = ["model.size=64", "teacher.weight=3", "data.validation=0.1"]
    workflows.init(
        "pacs", layout="domain/class", held_out=["y"], out="a/r.toml", overrides=overrides
    )
    recipe = load_recipe(path := Path("a/r.toml"))
    assert (recipe.data.root, recipe.data.held_out) == (str(Path("pacs").resolve()), ("y",))
    assert (recipe.model.size, recipe.teacher.weight, recipe.data.validation) == (64, 3, 0.1)
    path.write_text(re.sub(r"# (\w+ = )", r"\1", path.read_text()))
    assert load_recipe(path).data.bit_depth == 12


def test_init_escapes_names_in_recipe():
    name = 'a"\n[train]\nseed = 5 #\\ é😀\x7f'
    write_images(f"{name}/{name}/cat", f"{name}/x/dog", count=1)
    workflows.init(name, layout="domain/class", held_out=[name])
    recipe = load_recipe("recipe.toml")
    assert (Path(recipe.data.root).name, recipe.data.held_out) == (name, (name,))
    assert recipe.train.seed == 0


def test_init_infers_manifest_columns_and_image_directory(dgdeploy):
    paths = write_images("set/photos/a", "set/photos/b")
    lines = [f"{path.parent.name}/{path.name};{path.parent.name};north;Ana" for path in paths]
    Path("set/lists").mkdir()
    Path("set/lists/all.csv").write_text("\n".join(["File;Species;Site;Seen by", *lines]))
    out = dgdeploy("init", "set/lists/all.csv").out
    assert "path from 'File', label from 'Species', domain from 'Site'. Not used: Seen by." in out
    assert 'images = "set/photos"' in Path("recipe.toml").read_text()
    assert workflows.check("recipe.toml").domains["north"].images == 12


def test_init_and_check_need_only_the_base_install():
    write_images("data/cat", "data/dog")
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "timm", "onnx", "onnxruntime", "filelock", "pyarrow"]))
from dgdeploy.cli import main
main(sys.argv[1:])
"""
    for command in (["init", "data"], ["check", "recipe.toml"]):
        subprocess.run([sys.executable, "-c", script, *command], check=True)
