"""After any failure of a command, the last saved state is kept and one message gives the cause."""

import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from dgdeploy import DgdeployError, workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.data.image_source import ImageSource
from dgdeploy.training import trainer
from dgdeploy.utils import filesystem
from tests.conftest import RECIPE
from tests.helpers.images import save_image, write_images
from tests.helpers.paths import REPOSITORY_ROOT

TRAIN = ["train", "recipe.toml", "--out", "run"]
EXPORT = ["export", "run"]


def write_project(directory):
    write_images(
        *(directory / f"data/{domain}/{label}" for domain in ("x", "chalk") for label in "ab")
    )
    (directory / "recipe.toml").write_text(RECIPE.format(root="data"))


@pytest.fixture(scope="module")
def run_forked():
    """Yield a function that forks one process per request, and returns exit codes and seconds."""
    script = REPOSITORY_ROOT / "tests/helpers/fault_injection.py"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], **pipes) as server:

        def run_requests(*requests):
            full_requests = [{"directory": str(Path.cwd())} | request for request in requests]
            print(json.dumps(full_requests), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield run_requests


@pytest.fixture(scope="module")
def uninterrupted(run_forked, tmp_path_factory):
    """An exported run beside its data, and the seconds that `train` and `export` took."""
    directory = tmp_path_factory.mktemp("uninterrupted")
    write_project(directory)
    results = [
        run_forked({"arguments": command, "directory": str(directory)})
        for command in (TRAIN, EXPORT)
    ]
    assert [codes for codes, _ in results] == [[0], [0]], (directory / "log.txt").read_text()
    return Run(directory / "run"), *(seconds for _, seconds in results)


@pytest.fixture
def reference_run(uninterrupted):
    """The uninterrupted run. Its data and recipe are copied to the working directory."""
    run = uninterrupted[0]
    shutil.copytree(run.directory.parent / "data", "data")
    shutil.copy(run.directory.parent / "recipe.toml", ".")
    return run


def check_resumes_to(reference_run):
    run = workflows.train("recipe.toml", out="run", resume=True)
    assert filesystem.compute_file_sha256(run.checkpoint) == run.result.checkpoint_sha256
    assert run.result.checkpoint_sha256 == reference_run.result.checkpoint_sha256
    file_hashes = reference_run.load_split().evaluation.file_hash
    assert (
        run.load_reference_logits(file_hashes) == reference_run.load_reference_logits(file_hashes)
    ).all()
    assert [epoch.losses for epoch in run.load_epochs()] == [
        epoch.losses for epoch in reference_run.load_epochs()
    ]
    assert not list(run.directory.glob("*partial*"))
    shutil.rmtree(run.directory)


def iter_random_kills(run_forked, arguments, seconds):
    """Yield after each try, until ten kills at random moments have hit the running command."""
    rng = random.Random(0)
    kill_count = 0
    while kill_count < 10:
        (code,), elapsed_seconds = run_forked(
            {"arguments": arguments, "seconds": rng.uniform(0.01, 1) * seconds}
        )
        assert code <= 0, Path("log.txt").read_text()
        if code:
            kill_count += 1
        else:
            seconds = elapsed_seconds
        yield


def test_train_resumes_after_ten_random_kills(run_forked, uninterrupted, reference_run):
    for _ in iter_random_kills(run_forked, TRAIN, uninterrupted[1]):
        check_resumes_to(reference_run)


def test_export_keeps_files_after_ten_random_kills(run_forked, uninterrupted, reference_run):
    run = Run(Path(shutil.copytree(reference_run.directory, "run")))
    original_files = {
        path.name: path.read_bytes()
        for path in reference_run.directory.glob("[!.]*")
        if path.is_file() and path.name != "verdicts.jsonl"
    }
    assert run_forked({"arguments": EXPORT, "rename": 2})[0] == [
        -9
    ]  # before the model file is renamed
    for _ in iter_random_kills(run_forked, EXPORT, uninterrupted[2]):
        assert {
            name: (run.directory / name).read_bytes() for name in original_files
        } == original_files
        assert all(map(json.loads, (run.directory / "verdicts.jsonl").read_text().splitlines()))
    assert run_forked({"arguments": EXPORT})[0] == [0]


def test_train_resumes_after_kill_before_every_rename(run_forked, reference_run):
    for rename_count in count(1):
        if run_forked({"arguments": TRAIN, "rename": rename_count})[0] == [0]:
            break
        check_resumes_to(reference_run)
    assert rename_count > 10


@pytest.mark.parametrize("max_file_size", [2_000, 2_000_000])
def test_train_reports_full_disk_and_resumes(run_forked, reference_run, max_file_size):
    assert run_forked({"arguments": TRAIN, "file_size": max_file_size})[0] == [2]
    assert Path("log.txt").read_text().splitlines()[-1].startswith("Error: Cannot write run/")
    check_resumes_to(reference_run)


def test_export_keeps_model_on_full_disk(run_forked, reference_run):
    run = Run(Path(shutil.copytree(reference_run.directory, "run")))
    assert run_forked({"arguments": EXPORT, "file_size": 100_000})[0] == [2]
    assert Path("log.txt").read_text().splitlines()[-1].startswith("Error: ")
    assert run.model().read_bytes() == reference_run.model().read_bytes()
    assert not list(run.directory.glob("*partial*"))


def test_verify_leaves_no_partial_log_line_on_full_disk(run_forked, reference_run):
    log = Path(shutil.copytree(reference_run.directory, "run"), "verdicts.jsonl")
    before = log.read_bytes()
    request = {"arguments": ["verify", "run/model.onnx"], "file_size": len(before) + 10}
    assert run_forked(request)[0] == [0]
    assert log.read_bytes() == before


def test_train_isolates_concurrent_runs(run_forked, reference_run):
    assert run_forked(*[{"arguments": TRAIN[:2]}] * 2)[0] == [0, 0]
    first, second = (Run(directory) for directory in Path("runs").glob("*-erm*"))
    assert first.result.checkpoint_sha256 == second.result.checkpoint_sha256
    assert sorted(run_forked(*[{"arguments": TRAIN}] * 2)[0]) == [0, 2]
    check_resumes_to(reference_run)


def train_until_failure(dgdeploy, error):
    """Train until the loader's threads raise `error`, or lose a file, after the first epoch."""
    read = ImageSource.read

    def read_or_fail(source, index):
        if Path("run/state.safetensors").exists():
            if error:
                raise error
            source = replace(source, get_path=lambda _: Path("missing.png"))
        return read(source, index)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageSource, "read", read_or_fail)
        return dgdeploy(*TRAIN, "--set", "train.cache_gb=0")


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (None, "Cannot read missing.png"),
        (MemoryError(), "Out of memory"),
        (KeyboardInterrupt(), "Interrupted"),
    ],
)
def test_train_resumes_after_loader_failure(dgdeploy, reference_run, error, expected_message):
    code, _, err = train_until_failure(dgdeploy, error)
    assert code not in (0, 1)
    assert expected_message in err
    assert "stays in run: repeat the command with --resume" in err
    assert "is unfinished" in dgdeploy("export").err
    check_resumes_to(reference_run)


def test_train_keeps_last_state_after_non_finite_loss(dgdeploy, reference_run):
    step = trainer.Trainer.step

    def step_with_nan(self, *arguments):
        if Path("run/state.safetensors").exists():
            self.train_step.model.mean.fill_(float("nan"))
        return step(self, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.Trainer, "step", step_with_nan)
        code, _, err = dgdeploy(*TRAIN)
    assert code == 2
    assert "loss is not finite in epoch 2" in err
    check_resumes_to(reference_run)


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        (lambda: save_image("data/x/a/new.png"), "x/a/new.png"),
        (lambda: save_image("data/x/a/0.png"), "x/a/0.png"),
        (lambda: Path("data/chalk/b/1.png").unlink(), "chalk/b/1.png"),
        (lambda: Path("data/x/a/2.png").rename("data/x/b/moved.png"), "x/b/moved.png"),
        (lambda: Path("recipe.toml").write_text(RECIPE.format(root="data") + "seed = 1"), "seed"),
    ],
    ids=["added", "replaced", "removed", "relabelled", "recipe"],
)
def test_resume_rejects_changed_data_or_recipe(dgdeploy, reference_run, change, expected_message):
    train_until_failure(dgdeploy, KeyboardInterrupt())
    state = Path("run/state.safetensors").read_bytes()
    change()
    code, _, err = dgdeploy(*TRAIN, "--resume")
    assert code == 2
    assert expected_message in err.splitlines()[-1]
    assert Path("run/state.safetensors").read_bytes() == state


def test_resume_accepts_moved_data(dgdeploy, reference_run):
    train_until_failure(dgdeploy, KeyboardInterrupt())
    Path("data").rename("elsewhere")
    run = workflows.train("recipe.toml", data="elsewhere", resume=True)
    assert run.result.checkpoint_sha256 == reference_run.result.checkpoint_sha256
    assert run.load_split().index.get_path(0).is_file()


def test_train_rejects_non_empty_output_directory(reference_run):
    shutil.copytree(reference_run.directory, "run")
    for out, resume in (("run", False), (".", False), (".", True), ("recipe.toml", False)):
        with pytest.raises(DgdeployError, match="is not empty"):
            workflows.train("recipe.toml", out=out, resume=resume)
    assert Path("recipe.toml").read_text() == RECIPE.format(root="data")


def test_resume_rejects_locked_run(dgdeploy, reference_run):
    train_until_failure(dgdeploy, KeyboardInterrupt())
    with Run(Path("run")).acquire_lock():
        assert "Another dgdeploy is writing" in dgdeploy(*TRAIN, "--resume").err
