"""The `import` workflow."""

import argparse
import copy
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from scipy.special import softmax
from torch import nn

from dgdeploy import Classifier, workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.data.loader import iter_image_batches
from dgdeploy.training.checkpoint import load_model
from tests.conftest import RECIPE
from tests.helpers.graphs import write_model
from tests.helpers.images import write_images

CLASSES = ["circle", "square", "star", "triangle"]
PERMUTATION = [2, 0, 3, 1]


@pytest.fixture
def network(exported):
    """A plain timm model trained on the shapes dataset."""
    prefixes = {"backbone.": "", "linear.classifier.": "fc."}
    weights = {
        new + key.removeprefix(old): value
        for key, value in load_file(exported.checkpoint).items()
        for old, new in prefixes.items()
        if key.startswith(old)
    }
    network = timm.create_model("test_resnet", num_classes=4).eval()
    network.load_state_dict(weights)
    return network


def permute_outputs(network):
    network.fc.load_state_dict(
        {key: value[PERMUTATION] for key, value in network.fc.state_dict().items()}
    )
    return network


def compute_expected_logits(network, run):
    """Return the evaluation index and its logits. test_resnet's mean and std are 0.5."""
    index = run.load_split().evaluation
    pixels = next(iter_image_batches(index, run.metadata.pixels, len(index)))
    with torch.no_grad():
        return index, network(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1).numpy()


def assert_predictions_match(network, run, precision="fp32"):
    index, logits = compute_expected_logits(network, run)
    np.testing.assert_allclose(run.load_reference_logits(index.file_hash), logits, atol=1e-4)
    is_quantized = precision == "int8"
    export_result = workflows.export(run, int8=is_quantized, fp16=is_quantized, plan=False)
    assert export_result.files[0].verdicts[0].verdict == "pass"
    assert all(file.accepted for file in export_result.files)
    with Classifier(run.model()) as model:
        probabilities = [model.predict(index.get_path(i)).probabilities for i in range(5)]
        assert model.embed(index.get_path(0)).shape == (96,)
        assert model.card.provenance.method == "imported"
    np.testing.assert_allclose(
        probabilities, softmax(logits[:5] / model.card.temperature, 1), atol=1e-4
    )
    return export_result


def save_onnx(network, name="net.onnx", shape=(1, 3, 32, 32), dynamic_batch=False, **options):
    options = {"dynamo": False} | options
    if dynamic_batch:
        options |= {"dynamic_axes": {"x": {0: "n"}}, "input_names": ["x"]}
    torch.onnx.export(network.eval(), (torch.zeros(shape),), name, verbose=False, **options)
    return name


class ChannelsLast(nn.Module):
    """A Keras-style export: NHWC values from 0 to 255, and a reshape to a constant batch size."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return (
            self.network(images.permute(0, 3, 1, 2) / 127.5 - 1).log_softmax(1).reshape(1, 4, 1, 1)
        )


def test_import_converts_timm_training_checkpoint(dgdeploy, network, recipe):
    untrained = timm.create_model("test_resnet", num_classes=4).state_dict()
    averaged = {f"module.{key}": value for key, value in network.state_dict().items()}
    checkpoint = {
        "args": argparse.Namespace(lr=1),
        "state_dict": untrained,
        "state_dict_ema": averaged,
    }
    torch.save(checkpoint, "model_best.pth.tar")
    code, out, _ = dgdeploy("import", "model_best.pth.tar", recipe)
    assert code == 0
    assert "chalk (held out)" in out
    run = Run.open_directory()
    assert_predictions_match(network, run)
    assert "model_best.pth.tar" in workflows.report(run, seconds=0.01).read_text()


@pytest.mark.parametrize(
    "options",
    [{"opset_version": 11}, {"opset_version": 20, "dynamic_batch": True}, {"dynamo": True}],
    ids=["old opset", "dynamic batch", "torch's defaults, with weights in a second file"],
)
def test_import_removes_final_softmax(network, recipe, options):
    run = workflows.import_model(
        save_onnx(nn.Sequential(network, nn.Softmax(1)), **options), recipe
    )
    for file in Path().glob("net.onnx*"):
        file.unlink()
    export_result = assert_predictions_match(network, run, "int8")
    graph = onnx.load(export_result.files[2].path)
    assert (graph.ir_version, graph.opset_import[0].version) == (8, 18)
    report = export_result.files[2].quantization
    assert report.layer_count == 15
    assert len(report.float_layers) < report.layer_count
    assert b"site-packages" not in run.model().read_bytes()


def test_import_accepts_channels_last_with_internal_normalization(network, recipe):
    file = save_onnx(ChannelsLast(network), shape=(1, 32, 32, 3))
    overrides = ["model.mean=[0,0,0]", f"model.std={[1 / 255] * 3}"]
    assert_predictions_match(network, workflows.import_model(file, recipe, overrides=overrides))


def test_import_accepts_dgdeploy_model_file(network, exported, recipe):
    assert_predictions_match(network, workflows.import_model(exported.model(), recipe))


@pytest.mark.parametrize("name", ["net.safetensors", "net.onnx"])
def test_import_detects_wrong_class_order_and_accepts_classes_option(
    dgdeploy, network, recipe, name
):
    index, logits = compute_expected_logits(network, workflows.train(recipe))
    permute_outputs(network)
    if name == "net.onnx":
        save_onnx(network)
    else:
        save_file(network.state_dict(), name)
    code, _, err = dgdeploy("import", name, recipe, "--out", "imported")
    assert code == 2
    assert "output 0 is star" in err
    assert not Path("imported").exists()

    order = ", ".join(CLASSES[class_index] for class_index in PERMUTATION)
    assert dgdeploy("import", name, recipe, "--classes", order).code == 0
    np.testing.assert_allclose(
        Run.open_directory().load_reference_logits(index.file_hash), logits, atol=1e-4
    )


@pytest.mark.parametrize("classes", [("1", "2", "10", "11"), ("ant", "Bee", "cat", "dog")])
def test_import_requires_classes_if_sort_order_is_ambiguous(dgdeploy, network, classes):
    write_images(*(f"data/{domain}/{name}" for domain in ("day", "chalk") for name in classes))
    Path("recipe.toml").write_text(RECIPE.format(root="data"))
    code, _, err = dgdeploy("import", save_onnx(network), "recipe.toml")
    assert code == 2
    assert "--classes" in err


def test_import_rejects_wrong_normalization_unless_check_is_disabled(dgdeploy, network, recipe):
    arguments = ("import", save_onnx(network), recipe, "--set", "model.std=[200,200,200]")
    code, _, err = dgdeploy(*arguments)
    assert code == 2
    assert "model.std=[" in err
    assert dgdeploy(*arguments, "--no-settings-check").code == 0


@pytest.mark.parametrize("source", ["onnx metadata", "checkpoint"])
def test_import_applies_class_names_and_bgr_order(dgdeploy, network, recipe, source):
    bgr_network = permute_outputs(copy.deepcopy(network))
    first_layer = next(layer for layer in bgr_network.modules() if isinstance(layer, nn.Conv2d))
    first_layer.weight.data = first_layer.weight.data.flip(1)
    names = {index: CLASSES[class_index].title() for index, class_index in enumerate(PERMUTATION)}
    if source == "checkpoint":
        file = save_checkpoint({"net": bgr_network.state_dict(), "names": names})
        assert dgdeploy("import", file, recipe, "--channels", "bgr").code == 0
        run = Run.open_directory()
        index, expected = compute_expected_logits(network, run)
        pixels = next(iter_image_batches(index, run.metadata.pixels, len(index)))
        actual = load_model(run)(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).detach()
    else:
        model = onnx.load(save_onnx(bgr_network))
        metadata = {"names": str(names), "Image.BitmapPixelFormat": "Bgr8"}
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, "net.onnx")
        run = workflows.import_model("net.onnx", recipe)
        index, expected = compute_expected_logits(network, run)
        actual = run.load_reference_logits(index.file_hash)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


class CodeExecutingPickle:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def save_checkpoint(value):
    torch.save(value, "net.pt")
    return "net.pt"


def write_file(name, content):
    Path(name).write_bytes(content)
    return name


class BatchDependent(nn.Module):
    def forward(self, images):
        return images + images.mean(0)


@pytest.mark.parametrize(
    ("create_file", "expected_message"),
    [
        (lambda network: "absent.pt", "no model file"),
        (
            lambda network: save_checkpoint({"state_dict": CodeExecutingPickle()}),
            "more than weights",
        ),
        (lambda network: save_checkpoint(network), "state_dict()"),
        (lambda network: write_file("net.safetensors", b"<html>"), "damaged"),
        (lambda network: write_file("net.onnx", b"<html>"), "Cannot read"),
        (lambda network: write_file("net.onnx", b""), "no ONNX graph"),
        (
            lambda network: save_checkpoint(timm.create_model("test_vit").state_dict()),
            "model.backbone",
        ),
        (
            lambda network: save_checkpoint(timm.create_model("test_resnet").state_dict()),
            "[1000, 96], not [4, 96]",
        ),
        (lambda network: save_onnx(timm.create_model("test_resnet")), "1000 scores"),
        (lambda network: save_onnx(network, shape=(1, 3, 64, 48)), "model.size = [64, 48]"),
        (lambda network: save_onnx(nn.Linear(3, 4), shape=(1, 3)), "RGB images"),
        (
            lambda network: save_onnx(nn.Sequential(network, BatchDependent()), dynamic_batch=True),
            "in a batch",
        ),
        (lambda network: write_model(Path("net.onnx")), "8x12"),
    ],
)
def test_import_rejects_invalid_file_with_one_error_and_no_run(
    dgdeploy, network, recipe, create_file, expected_message
):
    code, out, err = dgdeploy("import", create_file(network), recipe)
    assert (code, out, err.count("Error: ")) == (2, "", 1)
    assert expected_message in err
    assert not Path("runs").exists()
    assert not Path("executed").exists()


def test_import_rejects_quantized_file_and_shrink_rejects_onnx_import(dgdeploy, exported, recipe):
    assert "fp32 file" in dgdeploy("import", exported.model("int8"), recipe).err
    assert dgdeploy("import", exported.model(), recipe).code == 0
    assert "timm checkpoint" in dgdeploy("shrink").err
