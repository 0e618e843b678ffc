import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from dgdeploy import Classifier, DgdeployError, workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.artifacts.run_metadata import EpochMetrics
from dgdeploy.compression import search as search_module
from dgdeploy.compression.candidates import Candidate, CandidateGenerator
from dgdeploy.compression.search import (
    FLOPS_REDUCTION_TARGETS,
    CompressionSearch,
    TrainedStudent,
    Trial,
)
from dgdeploy.compression.student import StudentFactory
from dgdeploy.config.loader import override_recipe
from dgdeploy.config.schema import AugmentConfig
from dgdeploy.data.corruptions import CORRUPTED_DOMAIN
from dgdeploy.data.loader import iter_image_batches, sample_stratified
from dgdeploy.export.onnx_export import count_parameters
from dgdeploy.training.device import DeviceContext
from dgdeploy.training.distillation.teacher import TeacherModel
from dgdeploy.training.image_cache import to_float_nchw
from dgdeploy.workflows import _shrink

CPU = DeviceContext(torch.device("cpu"))


@pytest.fixture
def single_target(monkeypatch):
    monkeypatch.setattr(search_module, "FLOPS_REDUCTION_TARGETS", (1.25,))
    monkeypatch.setattr(search_module, "_INITIAL_TARGET_INDEX", 0)


def test_shrink_creates_smaller_independent_run(dgdeploy, run, single_target):
    exit_code, stdout, _ = dgdeploy("shrink", "--tolerance", 10, "--out", "small", "--json")
    result = json.loads(stdout)
    student = Run.open_directory()
    assert (exit_code, student.directory) == (0, Path("small"))
    assert result["vetoes"] == []
    chosen = result["chosen"]
    assert chosen["saving"] >= 1.25
    assert [student.metadata.pixels.height, student.metadata.pixels.width] == chosen["size"]
    assert student.recipe.model.widths == chosen["widths"]
    for name, domain in result["domains"].items():
        assert domain["reference_accuracy"] == run.result.domains[name].accuracy
        assert domain["accuracy"] == student.result.domains[name].accuracy
        assert domain["accuracy"] > 0.7
    assert not list(Path().glob(".*")), "a staging directory remains"

    shutil.rmtree(run.directory)  # the student must not depend on its parent
    assert workflows.export(plan=False).files[0].verdicts[0].verdict == "pass"
    assert Classifier(student.model()).card.provenance.method == "erm+parent"
    assert str(Path.cwd()) not in workflows.report(seconds=0.01).read_text()


def test_shrink_uses_held_out_domain_only_to_reject_result(
    recipe, shapes, single_target, monkeypatch
):
    noisy_root = shutil.copytree(shapes, Path("noisy"))
    for seed, path in enumerate((noisy_root / "chalk").rglob("*.png")):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32), "u1")).save(path)
    clean_parent = workflows.train(recipe, data=shapes)
    noisy_parent = workflows.train(recipe, data=noisy_root)
    # Tracing both graphs to time them is slow, and another test covers it.
    monkeypatch.setattr(_shrink, "_measure_fp32_speedup", lambda *_: 1.0)
    clean_result = workflows.shrink(clean_parent, tolerance=0.4)

    # Make the noisy parent correct on every held-out image, so that any student regresses.
    index = noisy_parent.load_split().evaluation
    logits = noisy_parent.load_reference_logits(index.file_hash).copy()
    is_held_out = index.domain == index.domains.index("chalk")
    logits[is_held_out] = np.eye(4)[index.label[is_held_out]]
    np.savez(noisy_parent.reference_path, keys=index.file_hash, logits=logits)
    find_regressions = _shrink._find_held_out_regressions
    monkeypatch.setattr(
        _shrink, "_find_held_out_regressions", lambda domains, _: find_regressions(domains, 0.2)
    )
    noisy_result = workflows.shrink(noisy_parent, tolerance=0.4)

    assert clean_result.trials == noisy_result.trials
    clean_hash = Run(clean_result.run).result.checkpoint_sha256
    assert Run(noisy_result.run).result.checkpoint_sha256 == clean_hash
    assert clean_result.accepted
    assert not noisy_result.accepted
    assert "In held-out domain chalk" in noisy_result.held_out_regressions[0]
    assert Run.open_directory().directory == clean_result.run


def mock_trials(monkeypatch, max_reduction, trial_seconds=0):
    """Replace training with trials that keep their accuracy up to `max_reduction`."""
    clock = SimpleNamespace(now=0.0)

    def train_student(_search, candidate, _run_directory):
        clock.now += trial_seconds
        trial = Trial(
            size=candidate.shape,
            widths=candidate.widths,
            flops_reduction=candidate.flops_reduction,
            accuracy_drops={"a": 0, CORRUPTED_DOMAIN: 0},
            keeps_accuracy=candidate.flops_reduction <= max_reduction,
        )
        epochs = [EpochMetrics(1, {}, 1, 1)]
        return TrainedStudent(trial, run=None, model=None, epochs=epochs, device_context=None)

    generator = SimpleNamespace(select_candidate=lambda target: Candidate((8, 8), {}, target))
    monkeypatch.setattr(search_module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(search_module, "CandidateGenerator", lambda *_: generator)
    monkeypatch.setattr(CompressionSearch, "_train_student", train_student)


def create_search(parent):
    return CompressionSearch(
        parent, parent.load_split(), CPU, time_budget_seconds=60, tolerance=0.01
    )


@pytest.mark.parametrize("max_reduction", [1, *FLOPS_REDUCTION_TARGETS])
def test_search_selects_largest_flops_reduction_within_tolerance(
    exported, monkeypatch, max_reduction
):
    mock_trials(monkeypatch, max_reduction)
    search = create_search(exported)
    student = search.run(Path())
    selected_reduction = student.trial.flops_reduction if student else 1
    assert selected_reduction == max_reduction
    assert len({trial.flops_reduction for trial in search.trials}) == len(search.trials)


def test_search_starts_no_trial_beyond_time_budget(exported, monkeypatch):
    mock_trials(monkeypatch, max_reduction=100, trial_seconds=20)
    search = create_search(exported)
    assert search.run(Path()).trial == search.trials[-1]
    assert len(search.trials) == 2


def test_shrink_creates_no_run_if_no_trial_keeps_accuracy(dgdeploy, run, monkeypatch):
    mock_trials(monkeypatch, max_reduction=1)
    exit_code, stdout, _ = dgdeploy("shrink")
    assert exit_code == 1
    assert "No smaller model" in stdout
    assert sorted(path.name for path in Path("runs").iterdir()) == ["first", "latest"]


@pytest.mark.parametrize("backbone", ["test_resnet", "test_efficientnet", "test_vit"])
def test_student_supports_smaller_input_and_pruning_in_family(recipe, backbone):
    overrides = [f"model.backbone={backbone}", "model.size=[48,64]", "train.epochs=1"]
    parent = workflows.train(recipe, overrides=overrides)
    factory = StudentFactory(parent, parent.load_split().train, CPU)
    assert len(factory.widths) >= 2
    batch = np.random.default_rng(0).integers(0, 256, (2, 48, 64, 3), np.uint8)
    generator = CandidateGenerator(factory, [batch])
    for target_reduction in (1.25, 3):
        candidate = generator.select_candidate(target_reduction)
        assert candidate.flops_reduction >= 0.9 * target_reduction
    assert generator.select_candidate(1e6) is None

    student_overrides = {
        "parent.run": str(parent.directory),
        "model.widths": {name: width // 2 for name, width in factory.widths.items()},
        "model.size": 32,
    }
    student = workflows.train(override_recipe(parent.recipe, student_overrides))
    export_result = workflows.export(student, plan=False)
    assert export_result.files[0].verdicts[0].verdict == "pass"
    assert export_result.shipped_parameters < 0.9 * count_parameters(factory.model)


def test_logit_error_ignores_feature_scale(exported):
    """A smaller feature map can scale the features by 1.5 without changing any prediction."""
    split = exported.load_split()
    factory = StudentFactory(exported, split.train, CPU)
    index = sample_stratified(split.validation, 32)
    batch = next(iter_image_batches(index, exported.metadata.pixels, 32))
    generator = CandidateGenerator(factory, [batch])
    scaled_backbone = factory.prune_backbone((32, 32), {})
    scaled_backbone.register_forward_hook(lambda _module, _inputs, features: 1.5 * features)
    assert generator._compute_logit_error(scaled_backbone, (32, 32)) < 1e-6
    assert generator._compute_logit_error(scaled_backbone, (16, 16)) > 1e-3


def test_student_starts_from_parent_weights(recipe):
    vit_overrides = ["model.backbone=test_vit", "model.size=48"]
    parent = workflows.train(recipe, overrides=[*vit_overrides, "method.name=decaug"])
    student_overrides = [f"parent.run={parent.directory}", "train.learning_rate=1e-12"]
    student = workflows.train(recipe, overrides=[*vit_overrides, *student_overrides])
    file_hashes = parent.load_split().evaluation.file_hash
    np.testing.assert_allclose(
        student.load_reference_logits(file_hashes),
        parent.load_reference_logits(file_hashes),
        atol=1e-4,
    )
    assert student.load_epochs()[0].losses["parent_kl"] < 1e-3


def test_parent_receives_full_resolution_images_for_smaller_student(recipe, monkeypatch):
    parent = workflows.train(recipe)
    received_batches = []
    compute_features = TeacherModel.compute_features

    def record_images(teacher, images):
        received_batches.append(images)
        return compute_features(teacher, images)

    monkeypatch.setattr(TeacherModel, "compute_features", record_images)
    overrides = [
        f"parent.run={parent.directory}",
        "model.size=16",
        "augment.flip=false",
        "augment.crop=1",
        "augment.rotate=0",
        "augment.colour=0",
        "augment.grey=0",
        "augment.restyle=0",
        "augment.fourier_mix_probability=0",
    ]
    workflows.train(recipe, overrides=overrides)
    pixels = next(iter_image_batches(parent.load_split().train, parent.metadata.pixels, 1000))
    original_images = to_float_nchw(torch.as_tensor(pixels))
    received_image = received_batches[0][0].cpu()
    assert (original_images - received_image).abs().amax((1, 2, 3)).min() < 1e-5


def test_halve_strength_keeps_disabled_augmentations_disabled():
    config = AugmentConfig(False, 0.5, 20, 0.5, 0.2, 0.6, 0)
    assert config.halve_strength() == AugmentConfig(False, 0.75, 10, 0.25, 0.1, 0.3, 0)
    assert AugmentConfig(crop=1).halve_strength().crop == 1


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("model.backbone=test_vit", "model.backbone is 'test_vit', but parent.run"),
        ("data.held_out=night", "did not hold 'night' out"),
        ("model.widths={layer9=8}", "'layer9', which is not a prunable block"),
        ("model.widths={'layer1.0'=999}", "at most 32"),
    ],
)
def test_train_rejects_incompatible_parent_or_width(exported, recipe, override, expected_message):
    with pytest.raises(DgdeployError, match=expected_message):
        workflows.train(recipe, overrides=[f"parent.run={exported.directory}", override])
