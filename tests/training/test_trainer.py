import copy
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

from dgdeploy import DgdeployError, workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.artifacts.run_metadata import EpochMetrics
from dgdeploy.config.loader import load_recipe
from dgdeploy.config.schema import DataConfig, ModelConfig, Recipe, TrainConfig
from dgdeploy.data.builder import read_split
from dgdeploy.runtime.card import read_card
from dgdeploy.training.models.backbones import freeze_stages
from dgdeploy.training.models.bn_folding import (
    find_foldable_pairs,
    fold_batchnorms,
    list_batchnorms,
)
from dgdeploy.training.schedule import MIN_STEPS, Schedule
from dgdeploy.training.selection import select_best_epoch
from dgdeploy.training.time_estimate import measure_step_time
from dgdeploy.training.trainer import Trainer
from tests.helpers.training import create_trainer, run_step

METHODS = ["erm", "stylize", "decaug", "stylize+decaug"]
DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
    ),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("backbone", ["resnet10t", "mobilenetv3_small_050", "test_vit"])
def test_step_updates_every_parameter(recipe, backbone, method, device):
    overrides = [f"model.backbone={backbone}", f"method.name={method}", f"train.device={device}"]
    trainer = create_trainer(recipe, *overrides, "train.batch_size=12", "model.size=[32,48]")
    before = {
        name: parameter.clone() for name, parameter in trainer.train_step.model.named_parameters()
    }
    losses = [run_step(trainer, step_index) for step_index in range(2)][-1]

    expected = {"class"}
    expected |= {"consistency", "contrastive"} if "stylize" in method else set()
    expected |= {"category", "context", "orthogonality"} if "decaug" in method else set()
    assert losses.keys() == expected
    assert all(0 < loss < 100 for loss in losses.values())
    after = dict(trainer.train_step.model.named_parameters())
    assert [name for name in before if torch.equal(before[name], after[name])] == []


@pytest.mark.parametrize(("size", "precision"), [(16, "fp32"), ([64, 16], "fp32"), (20, "bf16")])
def test_build_trainer_uses_fp32_where_bf16_gradient_is_wrong(recipe, size, precision):
    trainer = create_trainer(
        recipe, f"model.size={size}", "train.precision=bf16", "train.device=cpu"
    )
    assert trainer.train_step.device_context.precision == precision


@pytest.mark.parametrize(
    ("precision", "size", "fused"), [("bf16", 48, False), ("fp32", 48, True), ("bf16", 336, True)]
)
def test_train_step_unfuses_attention_only_for_small_bf16_inputs(recipe, precision, size, fused):
    overrides = ["train.device=cpu", f"train.precision={precision}", f"model.size={size}"]
    train_step = create_trainer(recipe, "model.backbone=test_vit", *overrides).train_step
    assert {block.attn.fused_attn for block in train_step.model.backbone.blocks} == {fused}
    assert all(block.attn.fused_attn for block in train_step.swa_model.backbone.blocks)


def test_stylize_preserves_vit_prefix_tokens(recipe):
    trainer = create_trainer(recipe, "model.backbone=test_vit", "method.name=stylize")
    block_inputs = []
    next_block = trainer.train_step.model.backbone.blocks[1]
    next_block.register_forward_pre_hook(lambda _, inputs: block_inputs.append(inputs[0].detach()))
    run_step(trainer, 0)
    clean, stylized = block_inputs[0].chunk(2)
    assert torch.equal(clean[:, 0], stylized[:, 0])
    assert (clean[:, 1:] != stylized[:, 1:]).float().mean() > 0.5


class SharedConvolution(torch.nn.Module):
    """As in a pre-activation net, a shortcut reads the convolution before its BatchNorm."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)

    def forward(self, x):
        x = self.convolution(x)
        return x + self.norm(x)


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050", None])
def test_fold_batchnorms_preserves_outputs_and_gradients(name):
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=0) if name else SharedConvolution()
    for norm in list_batchnorms(network):
        for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 1.5)
    pairs = find_foldable_pairs(network, (32, 32))
    assert len(pairs) == (len(list_batchnorms(network)) if name else 0)

    def compute_output_and_gradients():
        y = network.double()(torch.linspace(-1, 1, 2 * 3 * 32 * 32).view(2, 3, 32, 32).double())
        return y, torch.autograd.grad(y.square().mean(), list(network.parameters()))

    with fold_batchnorms(pairs):
        folded_results = compute_output_and_gradients()
    torch.testing.assert_close(folded_results, compute_output_and_gradients())


def test_freeze_stages_counts_from_stem():
    network = timm.create_model("resnet18", num_classes=0)
    freeze_stages(network, 2)
    frozen = {
        name.split(".")[0]
        for name, parameter in network.named_parameters()
        if not parameter.requires_grad
    }
    assert frozen == {"conv1", "bn1", "layer1"}


def test_step_trains_head_first_and_keeps_frozen_statistics(recipe, pretrained_override):
    trainer = create_trainer(recipe, pretrained_override, "train.head_only_fraction=0.5")
    model = trainer.train_step.model
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def list_changed_names():
        return {
            name
            for name, tensor in model.state_dict().items()
            if not torch.equal(tensor, before[name])
        }

    run_step(trainer, 0)
    assert list_changed_names() == {"linear.classifier.weight", "linear.classifier.bias"}
    run_step(trainer, trainer.schedule.steps - 1)
    assert any("layer4" in name for name in list_changed_names())
    assert not any("running" in name or "backbone.conv1" in name for name in list_changed_names())


def test_rsc_increases_only_class_loss(recipe, pretrained_override):
    def compute_losses(probability):
        overrides = ["method.name=stylize", "stylize.scale=0", "model.size=96"]
        return run_step(
            create_trainer(
                recipe, pretrained_override, *overrides, f"train.rsc_probability={probability}"
            ),
            0,
        )

    unmasked_losses, masked_losses = compute_losses(0), compute_losses(1)
    assert masked_losses.pop("class") > unmasked_losses.pop("class")
    torch.testing.assert_close(masked_losses, unmasked_losses)


def test_swa_model_is_mean_of_later_weights(recipe):
    trainer = create_trainer(recipe, "train.swa_start_fraction=0.5")
    weights = []
    for step_index in range(trainer.schedule.steps):
        run_step(trainer, step_index)
        weights.append(trainer.train_step.model.head.classifier.weight.detach().clone())
    expected = torch.stack(weights[len(weights) // 2 :]).mean(0)
    torch.testing.assert_close(trainer.train_step.swa_model.head.classifier.weight, expected)


def test_build_trainer_uses_initial_weights_sampling_weights_and_soft_labels(recipe):
    index = read_split(load_recipe(recipe).data).train
    weights = np.where(index.label == 0, 3.0, 0.0)
    soft_labels = np.tile(np.float32([0.25, 0.25, 0.5, 0]), (len(index), 1))

    trainer = create_trainer(
        recipe,
        "model.pretrained=true",  # nothing is downloaded, because `initialize` is given
        "train.rsc_probability=0",
        initialize=lambda model: torch.nn.init.zeros_(model.head.classifier.weight),
        sampling_weights=weights,
        soft_labels=soft_labels,
    )
    torch.nn.init.zeros_(trainer.train_step.model.head.classifier.bias)

    assert set(index.label[trainer.sample_epoch_indices(0).ravel()]) == {0}
    # With zero logits, the prediction is the prior, and the absent class gets an offset of 0.
    offsets = torch.tensor([0.5, 0.5, 1, 1]).log()
    expected_loss = -(torch.tensor(soft_labels[0]) * offsets.log_softmax(0)).sum()
    assert run_step(trainer, 0)["class"].item() == pytest.approx(expected_loss.item(), rel=1e-5)


def test_measure_step_time_restores_trainer_and_global_generator(recipe):
    generator_state = torch.get_rng_state()
    trainer = create_trainer(recipe, "train.batch_size=4")
    expected = copy.deepcopy(trainer.train_step.state_dict())

    assert measure_step_time(trainer) > 0

    torch.testing.assert_close(trainer.train_step.state_dict(), expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_train_restores_global_generator_and_thread_count(recipe, monkeypatch):
    monkeypatch.setattr("dgdeploy.training.device.count_usable_cores", lambda: 1)
    original_thread_count = torch.get_num_threads()
    generator_state = torch.get_rng_state()
    torch.set_num_threads(2)
    try:
        run = workflows.train(recipe, overrides=["train.epochs=1", "train.device=cpu"])
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(original_thread_count)
    assert "1 threads" in run.result.hardware
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_schedule_grows_images_and_adds_epochs_for_small_data():
    train_config = TrainConfig(initial_size_fraction=0.6)
    resnet = Recipe(DataConfig("unused"), ModelConfig("resnet18"), train=train_config)
    schedule = Schedule(resnet, image_count=200)
    assert schedule.steps >= MIN_STEPS
    assert schedule.validated_epochs[-1] == schedule.epochs
    shapes = [schedule.get_image_shape(step_index) for step_index in range(schedule.steps)]
    assert shapes == sorted(shapes)
    assert (shapes[0], shapes[-1]) == ((128, 128), (224, 224))
    vit = Recipe(DataConfig("unused"), ModelConfig("vit_small_patch16_224"), train=train_config)
    assert Schedule(vit, 200).get_image_shape(0) == (224, 224)


def test_select_best_epoch_ignores_held_out_accuracy():
    scores = [(0.9, 0.99), (0.95, 0.2), (0.95, 0.1), (0.94, 0.9)]
    epochs = [
        EpochMetrics(i, {}, source, 0, held_out) for i, (source, held_out) in enumerate(scores, 1)
    ]
    assert select_best_epoch(epochs).epoch == 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", ["from scratch", "pretrained", "fp16"])
def test_train_resumes_to_identical_weights(
    recipe, monkeypatch, pretrained_override, variant, device
):
    overrides = ["method.name=stylize+decaug", "train.epochs=3", f"train.device={device}"]
    overrides += {
        "pretrained": [pretrained_override, "train.rsc_probability=0.35"],
        "fp16": ["train.precision=fp16"],
    }.get(variant, [])
    uninterrupted_run = workflows.train(recipe, overrides=overrides)

    def interrupt_step(trainer, step_index, *batch, step=Trainer.step):
        if step_index == trainer.schedule.steps_per_epoch + 1:
            raise KeyboardInterrupt
        return step(trainer, step_index, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupt_step)
        with pytest.raises(KeyboardInterrupt):
            workflows.train(recipe, overrides=overrides)
    assert Run.open_directory().training_state_path.exists()
    resumed_run = workflows.train(recipe, overrides=overrides, resume=True)
    assert resumed_run.directory != uninterrupted_run.directory
    assert [epoch.losses for epoch in resumed_run.load_epochs()] == [
        epoch.losses for epoch in uninterrupted_run.load_epochs()
    ]
    assert resumed_run.checkpoint.read_bytes() == uninterrupted_run.checkpoint.read_bytes()


def test_train_resumes_with_former_defaults_unless_overridden(recipe, pretrained_override):
    recipe.write_text(recipe.read_text().replace("learning_rate = 0.008", ""))
    run = workflows.train(recipe, overrides=[pretrained_override])
    assert run.recipe.train.learning_rate == 1e-4
    stored = run.directory / "recipe.toml"
    stored.write_text(re.sub(r"(learning_rate|rsc_probability) = .*", "", stored.read_text()))

    conflicting = [pretrained_override, "train.rsc_probability=0.35", "train.learning_rate=1e-4"]
    with pytest.raises(
        DgdeployError, match=r"learning_rate = 0\.0002, train\.rsc_probability = 0\.0"
    ):
        workflows.train(recipe, overrides=conflicting, resume=True)
    assert (
        workflows.train(recipe, overrides=[pretrained_override], resume=True).directory
        == run.directory
    )


def test_train_weights_depend_on_seed_but_not_on_cache(recipe):
    first, uncached, reseeded = (
        workflows.train(recipe, overrides=changes).result.checkpoint_sha256
        for changes in ([], ["train.cache_gb=0.0001"], ["train.seed=1"])
    )
    assert first == uncached != reseeded


def test_train_and_export_are_independent_of_held_out_images(recipe, shapes, tmp_path):
    noisy = shutil.copytree(shapes, tmp_path / "noisy")
    rng = np.random.default_rng(0)
    for image_index, path in enumerate(sorted((noisy / "chalk").rglob("*.png"))):
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(path)
        if image_index % 3 == 0:
            path.unlink()

    def train_and_quantize(data):
        overrides = ["method.name=stylize+decaug", "train.oracle=true"]
        run = workflows.train(recipe, data=data, overrides=overrides)
        path = workflows.export(run, int8=True).files[1].path
        scales = [tensor.SerializeToString() for tensor in onnx.load(path).graph.initializer]
        card = read_card(path)
        return run.result.checkpoint_sha256, scales, card.temperature, card.ood_detector

    assert train_and_quantize(shapes) == train_and_quantize(noisy)


def test_train_with_two_processes_matches_one(recipe, tmp_path):
    # A ViT, because BatchNorm that is not frozen takes its statistics from each process's shard.
    overrides = ["model.backbone=test_vit", "method.name=stylize+decaug", "train.precision=fp32"]
    overrides += ["train.learning_rate=1e-3", "train.device=cpu"]
    single_run = workflows.train(recipe, overrides=overrides)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [
        "-m",
        "dgdeploy",
        "train",
        recipe,
        "--json",
        *(f"--set={override}" for override in overrides),
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    distributed_run = Run.open_directory(json.loads(result.stdout)["run"])
    for single_epoch, distributed_epoch in zip(
        single_run.load_epochs(), distributed_run.load_epochs(), strict=True
    ):
        assert distributed_epoch.losses == pytest.approx(single_epoch.losses, rel=1e-3)
    first, second = load_file(single_run.checkpoint), load_file(distributed_run.checkpoint)
    # Adam turns the rounding noise of a zero gradient into whole steps, in a few weights.
    is_close = torch.cat([(first[name] - second[name]).abs().flatten() < 1e-5 for name in first])
    assert is_close.float().mean() > 0.99


def test_teacher_loss_decreases_and_export_removes_projector(recipe, teacher_overrides):
    run = workflows.train(recipe, overrides=[*teacher_overrides, "train.epochs=8"])
    first, *_, last = (epoch.losses["teacher"] for epoch in run.load_epochs())
    assert last < 0.9 * first
    result = workflows.export(run)
    assert result.stripped == ["removed the projector to the teacher, test_vit"]
    assert result.shipped_parameters < result.trained_parameters
    assert result.files[0].verdicts[0].verdict == "pass"


def test_train_command_prints_row_per_domain(dgdeploy, recipe):
    code, out, err = dgdeploy("train", recipe, "--set", "train.oracle=true")
    assert code == 0
    row_names = [line.split()[0] for line in out.splitlines() if "%" in line]
    assert row_names == ["fabric", "night", "print", "chalk", "Oracle"]
    assert "chalk (held out)" in out
    assert "Epoch 2/2" in err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.backbone=resnet81"], "Did you mean 'resnet18'"),
        (["model.backbone=resnet18.tv_in2k"], "Did you mean 'resnet18.tv_in1k'"),
        (["model.backbone=test_vit", "model.size=40"], "multiple of 16"),
        (["model.backbone=pixel_mlp", "method.name=stylize"], "no feature map"),
        (["model.backbone=pixel_mlp", "model.pretrained=true"], "no pretrained weights"),
        (["data.held_out=chalks"], "Did you mean 'chalk'"),
        (["data.held_out=chalk,night,print", "method.name=decaug"], "two contexts"),
        (["data.held_out=[]", "train.oracle=true"], "data.held_out"),
    ],
)
def test_train_command_rejects_invalid_recipe_before_creating_run(
    dgdeploy, recipe, tmp_path, overrides, message
):
    code, out, err = dgdeploy("train", recipe, *(f"--set={override}" for override in overrides))
    assert (code, out) == (2, "")
    assert message in err
    assert not (tmp_path / "runs").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")
def test_train_command_rejects_cuda_without_gpu(dgdeploy, recipe):
    code, _, err = dgdeploy("train", recipe, "--set", "train.device=cuda")
    assert code == 2
    assert "finds no GPU" in err
