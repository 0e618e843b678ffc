import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from dgdeploy import cli, workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.data.datasets.synthetic import write_shapes

# Limit each test worker to one core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

RECIPE = """\
[data]
root = '{root}'
held_out = ["chalk"]

[model]
backbone = "test_resnet"
size = 32
pretrained = false

[method]
name = "erm"

[train]
epochs = 2
batch_size = 48
initial_size_fraction = 0.6
learning_rate = 0.008
"""


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str


@contextmanager
def working_directory(directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        yield


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path, monkeypatch):
    """Give each test its own working directory, `runs/` directory and cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DGDEPLOY_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def dgdeploy(capsys):
    """Run a command in this process, as `dgdeploy("verify", model, "--json")`."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            cli.main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        exit_code = int(exit_info.value.code or 0)
        return CommandResult(code=exit_code, out=captured.out, err=captured.err)

    return run_command


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("DGDEPLOY_TEST_DATA")
    if not directory:
        pytest.skip("needs real images: set DGDEPLOY_TEST_DATA (see docs/development.md)")
    return Path(directory)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """4 styles x 4 shapes x 12 images. It is shared: do not modify it."""
    root = tmp_path_factory.mktemp("shapes")
    write_shapes(root, images_per_class=12)
    return root


@pytest.fixture
def recipe(shapes, tmp_path):
    """A recipe that trains in about a second, to near-chance accuracy."""
    path = tmp_path / "recipe.toml"
    path.write_text(RECIPE.format(root=shapes))
    return path


def train_and_export(directory, overrides, **precisions):
    write_shapes(directory / "images", images_per_class=60)
    (directory / "recipe.toml").write_text(RECIPE.format(root="images"))
    with working_directory(directory):
        run = workflows.train("recipe.toml", out=directory / "run", overrides=overrides)
        workflows.export(run, plan=False, **precisions)
    return run


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A converged run with fp32, fp16 and int8 files. It is shared: do not modify it."""
    directory = tmp_path_factory.mktemp("exported")
    return train_and_export(directory, ["train.epochs=20"], fp16=True, int8=True)


@pytest.fixture
def run(exported, tmp_path):
    """A copy of `exported` that a test may modify. It is the latest run."""
    run_copy = Run(Path(shutil.copytree(exported.directory, tmp_path / "runs" / "first")))
    run_copy.make_latest()
    return run_copy
