"""A frame file's graph, against `to_pixels` and on each library that must accept it."""

from contextlib import closing

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from dgdeploy import workflows
from dgdeploy.quantization.calibration import collect_activation_statistics
from dgdeploy.quantization.fp16 import to_fp16
from dgdeploy.quantization.qdq import TENSORRT_SCHEME, find_layers, quantize_model
from dgdeploy.runtime.backends import list_installed_backends, open_backend
from dgdeploy.runtime.backends.onnxruntime_cpu import CPU_PROVIDER, open_session
from dgdeploy.runtime.card import read_card, read_engine
from dgdeploy.runtime.pixels import PreprocessConfig, to_pixels
from tests.helpers.fake_gpu import no_gpu
from tests.helpers.graphs import (
    HEIGHT,
    WIDTH,
    evaluate_graph,
    make_frames,
    make_pixel_graph,
    make_tiny_graph,
    write_frame_model,
)

BACKENDS = [name for name in list_installed_backends(".onnx") if name != "cuda"]
# In fp32, 0.35 * 10 rounds to another pixel than in Python.
REGIONS = [None, (0.35, 0.15, 0.85, 0.55), (0.0, 0.7, 1.0, 1.0), (0.5, 0.5, 0.51, 0.51)]


def make_noise(random, height, width):
    """Return black and white noise, which has the largest overshoot and aliasing."""
    return 255 * random.integers(0, 2, (height, width, 3), np.uint8)


def assert_matches_to_pixels(backend, frame):
    card = backend.card
    expected = to_pixels(frame, card.pixels, card.frame.channels)
    actual = backend.infer(frame[None]).embedding.reshape(expected.shape)
    # A weight that is computed in fp32 may differ from kornia-rs's by one in 16,384.
    assert abs(actual - expected).max() <= 1, frame.shape
    assert abs(actual - expected).mean() <= 0.02, frame.shape


@pytest.mark.parametrize("backend_name", BACKENDS)
@pytest.mark.parametrize("region", REGIONS)
def test_frame_graph_of_any_size_matches_to_pixels(tmp_path, backend_name, region):
    pixels = PreprocessConfig(HEIGHT, WIDTH, region=region)
    path = write_frame_model(tmp_path / "a.onnx", None, graph=make_pixel_graph(), pixels=pixels)
    random = np.random.default_rng(0)
    shapes = [(1, 1), (HEIGHT, WIDTH), (10, 10), (2 * HEIGHT, 2 * WIDTH), (9, 4096), (515, 770)]
    shapes += random.integers(1, 200, (20, 2)).tolist()
    with closing(open_backend(path, backend_name, threads=1)) as backend:
        for shape in shapes:
            assert_matches_to_pixels(backend, make_noise(random, *shape))


@pytest.mark.parametrize("backend_name", BACKENDS)
@pytest.mark.parametrize(
    ("size", "channels", "region"),
    [((WIDTH, HEIGHT), "rgb", None), ((5, 3), "bgr", None), ((192, 108), "bgr", None)]
    + [((203, 131), "rgb", region) for region in REGIONS],
)
def test_frame_graph_of_fixed_size_matches_to_pixels(
    tmp_path, backend_name, size, channels, region
):
    pixels = PreprocessConfig(HEIGHT, WIDTH, region=region)
    path = write_frame_model(tmp_path / "a.onnx", size, channels, make_pixel_graph(), pixels=pixels)
    with closing(open_backend(path, backend_name, threads=1)) as backend:
        assert_matches_to_pixels(backend, make_noise(np.random.default_rng(0), size[1], size[0]))


@pytest.mark.parametrize("size", [(60, 40), None])
def test_frame_graph_outputs_calibrated_probabilities_and_labels(tmp_path, size):
    classes = ("ant", "two\nlines", "é")
    path = write_frame_model(tmp_path / "a.onnx", size, temperature=2.5, classes=classes)
    onnx.checker.check_model(path, full_check=True)
    frames = make_frames(3).repeat(5, axis=1).repeat(5, axis=2)
    pixels = np.stack([to_pixels(frame, read_card(path).pixels) for frame in frames])
    scores = np.exp(evaluate_graph(make_tiny_graph(), pixels)[0] / 2.5)

    session = open_session(path, 1, [CPU_PROVIDER])
    names = [output.name for output in session.get_outputs()]
    assert names == ["probabilities", "logits", "embedding"]
    probabilities = session.run(None, {"frame": frames})[0]
    np.testing.assert_allclose(probabilities, scores / scores.sum(1, keepdims=True), atol=1e-4)
    assert session.get_modelmeta().custom_metadata_map["labels"] == "ant\ntwo lines\né\n"


def test_frame_graph_casts_for_model_that_computes_on_uint8(tmp_path):
    graph = make_pixel_graph()
    graph.graph.node[0].input[0] = "masked"
    graph.graph.node.insert(0, onnx.helper.make_node("BitwiseAnd", ["image", "mask"], ["masked"]))
    graph.graph.initializer.append(numpy_helper.from_array(np.array(255, np.uint8), "mask"))
    path = write_frame_model(tmp_path / "a.onnx", (30, 20), graph=graph)
    with closing(open_backend(path, "cpu")) as backend:
        assert_matches_to_pixels(backend, make_noise(np.random.default_rng(0), 20, 30))


@pytest.mark.parametrize(
    ("precision", "size"), [("fp32", (1920, 1080)), ("fp16", None), ("int8-trt", (641, 481))]
)
def test_real_builder_accepts_frame_graph_with_fp32_resizing(tmp_path, precision, size):
    pytest.importorskip("tensorrt_rtx")
    graph = make_tiny_graph()
    batches = make_frames(2)[:, None]
    if precision == "fp16":
        graph = to_fp16(graph, batches)
    elif precision == "int8-trt":
        ranges = collect_activation_statistics(graph, batches).compute_ranges()
        graph = quantize_model(graph, TENSORRT_SCHEME, ranges, find_layers(graph))
    pixels = PreprocessConfig(HEIGHT, WIDTH, region=REGIONS[1])
    path = write_frame_model(
        tmp_path / "a.onnx", size, "bgr", graph, precision=precision, pixels=pixels
    )
    values = onnx.shape_inference.infer_shapes(onnx.load(path)).graph.value_info
    resize_types = {
        value.type.tensor_type.elem_type for value in values if value.name.startswith("frame_input")
    }
    assert resize_types - {TensorProto.INT64, TensorProto.BOOL} == {TensorProto.FLOAT}

    with no_gpu():
        engine_path = workflows.build(path, rtx=True).path
    _, metadata = read_engine(engine_path)
    assert engine_path.name == "model.frame.plan"
    assert (metadata.format, metadata.max_batch, metadata.card.frame.size) == (3, 1, size)
