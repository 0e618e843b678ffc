import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from dgdeploy import Classifier, DgdeployError, workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.training import state
from dgdeploy.training.distillation import teacher
from dgdeploy.training.models.backbones import create_backbone
from tests.helpers.paths import STORED_DIRECTORY

SHAPES = ("circle", "square", "star", "triangle")
RANDOM_TEACHER = ["teacher.backbone=test_vit", "teacher.size=32"]
BRIEF_TRAINING = ["adapt.steps=4", "train.batch_size=8"]
FORCED_TEACHER = [*RANDOM_TEACHER, "adapt.teacher=foundation", *BRIEF_TRAINING]


@pytest.fixture(autouse=True)
def _use_untrained_teacher(monkeypatch):
    """Give the teacher seeded random weights, so that nothing is downloaded."""
    import torch

    def create_untrained_backbone(name, shape, pretrained):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return create_backbone(name, shape, False)

    monkeypatch.setattr(teacher, "create_backbone", create_untrained_backbone)


@pytest.fixture
def frames(exported):
    """Half of the held-out images, renamed, in one directory."""
    root = exported.load_split().index.root
    Path("frames").mkdir()
    for shape in SHAPES:
        for number in range(30):
            shutil.copy(root / f"chalk/{shape}/{number}.png", f"frames/{shape}-{number}.png")
    return Path("frames")


def write_labels(count_per_class, **new_names):
    rows = [
        f"{shape}-{number}.png,{new_names.get(shape, shape)}"
        for shape in SHAPES
        for number in range(count_per_class)
    ]
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    return "labels.csv"


def test_adapt_with_labels_improves_site_and_ships(dgdeploy, run, frames):
    options = ["--set=adapt.teacher=parent", "--set=adapt.steps=80", "--json"]
    code, out, _ = dgdeploy("adapt", "--data", frames, "--labels", write_labels(10), *options)

    result = json.loads(out)
    site = result["domains"]["chalk"]
    assert (code, result["teacher"]) == (0, "parent")
    assert (result["labelled_frames"], result["unlabelled_frames"]) == (40, 80)
    assert (site["role"], site["images"]) == ("site", 120)
    assert site["after"] > max(site["before"], 0.85)
    assert Run.open_directory().directory == Path(result["run"])
    assert dgdeploy("export", "--no-plan").code == 0
    assert dgdeploy("pack", "--out", "bundle").code == 0
    assert workflows.verify("bundle").domains["chalk"].accuracy == site["after"]
    site_directory = run.load_split().index.root / "chalk"
    assert workflows.verify(data=site_directory, layout="class").domains["chalk"].images == 120


def test_adapt_keeps_weights_if_teacher_cannot_see_classes(dgdeploy, run, frames):
    options = [f"--set={override}" for override in RANDOM_TEACHER]
    code, out, _ = dgdeploy("adapt", "--data", frames, "--out", "new", *options)

    assert code == 0
    assert "does not teach here: its accuracy on source validation" in out
    assert "The accuracy at the site is unknown" in out
    assert Run.open_directory("new").verify_checkpoint().read_bytes() == run.checkpoint.read_bytes()


def test_adapt_does_not_make_harmful_run_latest(run, frames):
    overrides = [*FORCED_TEACHER, "train.learning_rate=0.05"]
    result = workflows.adapt(data=frames, overrides=overrides)

    assert not result.accepted
    assert "accuracy dropped" in result.failures[0]
    assert Run.open_directory().directory.resolve() == run.directory.resolve()


def test_adapt_adds_new_class_and_can_be_repeated(run, frames):
    labels = write_labels(2, star="asterisk")
    first = workflows.adapt(run, data=frames, labels=labels, overrides=FORCED_TEACHER)
    second = workflows.adapt(first.run, data=frames, overrides=FORCED_TEACHER)

    assert (first.new_classes, second.new_classes) == (["asterisk"], [])
    assert (second.labelled_frames, second.unlabelled_frames) == (0, 112)
    (exported_file,) = workflows.export(second.run, plan=False, strict=True).files
    with Classifier(exported_file.path) as classifier:
        assert classifier.classes == ("asterisk", *SHAPES)


def test_adapt_resumes_to_same_weights(run, frames, monkeypatch):
    whole = workflows.adapt(run, data=frames, out="whole", overrides=FORCED_TEACHER)
    save_tensors = state.save_tensors

    def save_and_interrupt(*arguments):
        save_tensors(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(state, "save_tensors", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            workflows.adapt(run, data=frames, overrides=FORCED_TEACHER)
    (unfinished_directory,) = Path("runs").glob("*-adaptation")
    with pytest.raises(DgdeployError, match="`dgdeploy adapt` command with --resume"):
        workflows.export(unfinished_directory)
    resumed = workflows.adapt(run, data=frames, overrides=FORCED_TEACHER, resume=True)

    expected, actual = (load_file(Run(result.run).checkpoint) for result in (whole, resumed))
    assert all(np.array_equal(actual[name], expected[name]) for name in expected)
    assert Run(resumed.run).result.selected_epoch == 4


def test_adapt_on_whole_held_out_domain_leaves_site_unscored(run):
    site_directory = run.load_split().index.root / "chalk"
    result = workflows.adapt(run, data=site_directory, overrides=FORCED_TEACHER)

    assert {domain.role for domain in result.domains.values()} == {"source"}
    assert Run(result.run).recipe.data.held_out == ()


def test_adapt_continues_imported_checkpoint(recipe, frames):
    import timm
    import torch

    torch.save(timm.create_model("test_resnet", num_classes=4).state_dict(), "model.pth")
    workflows.import_model("model.pth", recipe, settings_check=False)
    result = workflows.adapt(data=frames, overrides=FORCED_TEACHER)

    assert result.teacher == "test_vit"
    assert Run(result.run).origin == ("test_resnet", "adaptation")


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["model.size=64"], "adapt cannot set model.size"),
        (["train.epochs=2"], "adapt.steps sets the length"),
        (["adapt.teacher=parent"], "Pass --labels"),
    ],
)
def test_adapt_rejects_invalid_override(run, overrides, expected_message):
    with pytest.raises(DgdeployError, match=expected_message):
        workflows.adapt(run, data="frames", overrides=overrides)


def test_adapt_rejects_onnx_import():
    with pytest.raises(DgdeployError, match="only an ONNX graph"):
        workflows.adapt(STORED_DIRECTORY / "v1-runs/imported", data="frames")


@pytest.mark.parametrize("command", ["adapt", "select"])
def test_site_commands_reject_12_bit_frames_for_8_bit_run_of_format_1(command):
    Path("frames").mkdir()
    pixel_values = np.random.default_rng(0).integers(0, 4096, (32, 32), np.uint16)
    Image.fromarray(pixel_values).save("frames/0.png")
    with pytest.raises(DgdeployError, match=r"0\.png is stored with 16 bits"):
        getattr(workflows, command)(STORED_DIRECTORY / "v1-runs/finished", data="frames")
