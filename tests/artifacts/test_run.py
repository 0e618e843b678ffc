"""Caching, the format version and the runs directory of `Run`."""

import json
import shutil
from pathlib import Path

import pytest

from dgdeploy import DgdeployError
from dgdeploy.artifacts.resolve import find_run
from dgdeploy.artifacts.run import Run
from tests.helpers.images import STORED_V1


@pytest.fixture
def stored_run():
    return Run.open_directory(shutil.copytree(STORED_V1, Path("v1")) / "run")


def create_run(template, directory, **options):
    split = template.load_split()
    return Run.create_in_directory(
        template.recipe, split, template.metadata.pixels, directory, **options
    )


def test_run_create_writes_format_2(stored_run):
    create_run(stored_run, Path("new"))
    assert json.loads(Path("new/run.json").read_text())["format"] == 2


def test_run_parses_split_once_for_every_image_root(stored_run):
    expected_paths = stored_run.load_split().index.paths
    (stored_run.directory / "split.jsonl").unlink()

    index = stored_run.load_split("moved").index

    assert (index.root, index.paths) == (Path("moved"), expected_paths)
    assert stored_run.load_split().index.get_path(0).is_file()


def test_run_metadata_is_refreshed_by_writer_lock_and_reload(stored_run):
    writer = create_run(stored_run, Path("new"))
    locking_reader = Run.open_directory("new")
    reloading_reader = Run.open_directory("new")
    for run in (writer, locking_reader, reloading_reader):
        assert run.metadata.result is None

    writer.store_result(stored_run.result, Path("images"))

    assert writer.result == stored_run.result
    with locking_reader.acquire_lock():
        assert locking_reader.result == stored_run.result
    assert reloading_reader.metadata.result is None
    reloading_reader.reload_metadata()
    assert reloading_reader.result == stored_run.result


def test_run_uses_given_runs_directory(stored_run):
    runs_directory = Path("experiments")
    run = create_run(stored_run, None, runs_directory=runs_directory)
    run.make_latest(runs_directory)

    assert run.directory.parent == runs_directory
    assert find_run(None, runs_directory) == run
    with pytest.raises(DgdeployError, match="no latest run"):
        Run.open_directory()
