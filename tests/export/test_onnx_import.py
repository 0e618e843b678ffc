"""The conversion of other tools' ONNX graphs, on untrained models."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
from scipy.special import expit, softmax
from torch import nn

from dgdeploy import DgdeployError
from dgdeploy.data.normalization import IMAGENET, UNIT_RANGE
from dgdeploy.export.onnx_import import OnnxImporter
from dgdeploy.runtime.backends.onnxruntime_cpu import create_inference_function
from dgdeploy.runtime.pixels import PreprocessConfig
from tests.helpers.probe_images import IMAGES, PIXELS

WEIGHT = np.random.default_rng(1).normal(0, 3, (3, 2)).astype(np.float32)
POOLED = PIXELS.mean((1, 2)) / 255


def convert_graph(output_indices, preprocessing=UNIT_RANGE):
    importer = OnnxImporter(
        Path("net.onnx"), PreprocessConfig(height=32, width=32), len(output_indices)
    )
    model = importer.build_model(preprocessing, output_indices, PIXELS)
    onnx.checker.check_model(model)
    assert model.opset_import[0].version == 18
    return create_inference_function(model.SerializeToString())(PIXELS).logits


def save_graph(body, batch_size="batch", opset=18, weight=WEIGHT):
    """Save `body`, which computes `y` from `pooled` (N, 3, 1, 1) and `weight`."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : {opset}]>
        net (float[{batch_size}, 3, 32, 32] x) => (float y) {{
            pooled = GlobalAveragePool (x)
            {body}
        }}
    """)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    onnx.save(model, "net.onnx")


@pytest.mark.parametrize("activation", ["Identity", "Sigmoid", "Softmax", "LogSoftmax"])
@pytest.mark.parametrize(
    ("flatten", "batch_size"),
    [
        ("features = Flatten (pooled)", "batch"),
        ("features = Squeeze (pooled)", "batch"),
        ("features = Squeeze (pooled)", 1),
        ("a = Constant <value = int64[3] {0, 2, 3}> ()\n features = Squeeze (pooled, a)", 1),
        ("s = Constant <value = int64[1] {3}> ()\n features = Reshape (pooled, s)", 1),
        ("s = Constant <value = int64[2] {4, -1}> ()\n features = Reshape (pooled, s)", 4),
    ],
)
def test_onnx_importer_gives_logits_for_any_batch_size(flatten, batch_size, activation):
    save_graph(f"{flatten}\n z = MatMul (features, weight)\n y = {activation} (z)", batch_size)
    np.testing.assert_allclose(convert_graph([1, 0]), (POOLED @ WEIGHT)[:, ::-1], atol=1e-4)


@pytest.mark.parametrize("activation", ["Identity", "Sigmoid"])
@pytest.mark.parametrize("output_indices", [[0, 1], [1, 0]])
def test_onnx_importer_preserves_single_output_probability(activation, output_indices):
    body = f"f = Flatten (pooled)\n z = MatMul (f, weight)\n y = {activation} (z)"
    save_graph(body, weight=WEIGHT[:, :1])
    actual = softmax(convert_graph(output_indices), 1)[:, output_indices.index(1)]
    np.testing.assert_allclose(actual, expit(POOLED @ WEIGHT[:, 0]), atol=1e-5)


def test_onnx_importer_rejects_unknown_single_output_activation():
    body = "f = Flatten (pooled)\n z = MatMul (f, weight)\n y = HardSigmoid (z)"
    save_graph(body, weight=WEIGHT[:, :1])
    with pytest.raises(DgdeployError, match="HardSigmoid"):
        convert_graph([0, 1])


@pytest.mark.parametrize(
    ("operator", "opset", "function"),
    [
        ("Gelu", 20, nn.GELU()),
        ('Gelu <approximate = "tanh">', 22, nn.GELU("tanh")),
        ("Swish", 24, nn.SiLU()),
        ("Cast <to = 1, saturate = 1>", 21, nn.Identity()),
    ],
)
def test_onnx_importer_converts_newer_opset(operator, opset, function):
    save_graph(f"f = Flatten (pooled)\n g = {operator} (f)\n y = MatMul (g, weight)", opset=opset)
    expected = function(torch.from_numpy(POOLED)).numpy() @ WEIGHT
    np.testing.assert_allclose(convert_graph([0, 1]), expected, atol=1e-4)


def test_onnx_importer_applies_mean_and_std_in_model_channel_order():
    save_graph("f = Flatten (pooled)\n y = MatMul (f, weight)")
    expected = (POOLED[:, ::-1] - IMAGENET.mean) / IMAGENET.std @ WEIGHT
    actual = convert_graph([0, 1], IMAGENET._replace(channels="bgr"))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_importer_converts_vit_traced_with_one_image(dynamo):
    torch.manual_seed(0)
    network = timm.create_model("test_vit", num_classes=2, img_size=32, depth=1).eval()
    torch.onnx.export(network, (IMAGES[:1],), "net.onnx", dynamo=dynamo, verbose=False)
    np.testing.assert_allclose(convert_graph([0, 1]), network(IMAGES).detach(), atol=1e-4)
