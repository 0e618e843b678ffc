"""The model's class 0 responds to red, class 1 to green and class 2 to blue."""

from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from dgdeploy.evaluation.activation_maps import compute_activation_maps
from dgdeploy.evaluation.reports.error_gallery import draw_overlay
from dgdeploy.runtime.backends import open_backend
from tests.helpers.graphs import HEIGHT, WIDTH, make_graph, write_model

CONVOLUTION = "features = Conv (x, kernel)"
QUANTIZED = """
    summed = Conv (x, kernel)
    quantized = QuantizeLinear (summed, scale)
    features = DequantizeLinear (quantized, scale)
"""


def make_color_graph(body=CONVOLUTION):
    return make_graph(body, kernel=np.eye(16, 3)[:, :, None, None], head=np.eye(3, 16))


def make_max_pooling_graph():
    graph = make_color_graph()
    (pooling_node,) = (node for node in graph.graph.node if node.op_type == "GlobalAveragePool")
    pooling_node.op_type = "GlobalMaxPool"
    return graph


def make_channels_last_graph():
    graph = make_color_graph(
        "summed = Conv (x, kernel)\n features = Transpose <perm = [0, 2, 3, 1]> (summed)"
    )
    (pooling_node,) = (node for node in graph.graph.node if node.op_type == "GlobalAveragePool")
    pooling_node.op_type = "ReduceMean"
    pooling_node.input.append("axes")
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1, 2]), "axes"))
    return graph


def make_batch_size_reading_graph():
    graph = make_color_graph()
    nodes = graph.graph.node
    nodes[-2].CopyFrom(onnx.helper.make_node("Reshape", ["pooled", "shape"], ["embedding"]))
    nodes.insert(1, onnx.helper.make_node("Shape", ["levels"], ["size"], end=1))
    nodes.insert(2, onnx.helper.make_node("Concat", ["size", "width"], ["shape"], axis=0))
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array([16]), "width"))
    return graph


def compute_maps(graph, images, class_indices):
    path = write_model(Path("model.onnx"), graph)
    with closing(open_backend(path, "cpu")) as backend:
        return compute_activation_maps(path, backend, images, class_indices)


@pytest.mark.parametrize(
    ("graph", "expected_method"),
    [
        (make_color_graph(), "cam"),
        (make_color_graph(QUANTIZED), "cam"),
        (make_channels_last_graph(), "cam"),
        (make_batch_size_reading_graph(), "cam"),
        (make_max_pooling_graph(), "occlusion"),
    ],
    ids=["convolution", "quantized", "channels last", "reads batch size", "no average pooling"],
)
def test_activation_map_peaks_at_the_region_that_decides_the_class(graph, expected_method):
    generator = np.random.default_rng(0)
    images = np.full((12, HEIGHT, WIDTH, 3), 128, np.uint8)
    class_indices = generator.integers(0, 3, len(images))
    positions = []
    for image, class_index in zip(images, class_indices, strict=True):
        target, distractor = generator.choice(HEIGHT * WIDTH, 2, replace=False)
        image.reshape(-1, 3)[target, class_index] = 220
        image.reshape(-1, 3)[distractor, (class_index + 1) % 3] = 255
        positions.append(divmod(target, WIDTH))
    maps, method = compute_maps(graph, images, class_indices)
    assert method == expected_method
    for activation_map, position in zip(maps, positions, strict=True):
        peak = np.unravel_index(activation_map.argmax(), activation_map.shape)
        cell_size = np.divide((HEIGHT, WIDTH), activation_map.shape)
        offset = (np.add(peak, 0.5) * cell_size - np.add(position, 0.5)) / cell_size
        assert np.abs(offset).max() <= 0.5


def test_activation_map_of_a_linear_head_is_the_weighted_feature_map():
    images = np.random.default_rng(1).integers(0, 256, (1, HEIGHT, WIDTH, 3), np.uint8)
    maps, _ = compute_maps(make_color_graph(), images, np.array([2]))
    expected = (images[..., 2] - images.mean(-1)) / 255
    np.testing.assert_allclose(maps, expected, atol=1e-5)


def test_draw_overlay_colors_only_the_positive_region():
    activation_map = np.full((4, 4), -1, np.float32)
    activation_map[0, 3] = 1
    overlay = np.asarray(draw_overlay(Image.new("RGB", (40, 40), "gray"), activation_map), int)
    redness = overlay[..., 0] - overlay[..., 2]
    assert redness[:10, 30:].max() > 100
    assert not redness[20:].any()
