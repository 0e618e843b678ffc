"""Small ONNX models that need no torch, so that their tests also run on a device."""

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from dgdeploy.export.frame_graph import build_frame_model
from dgdeploy.export.onnx_utils import save_model
from dgdeploy.runtime.card import ModelCard, Provenance, read_card
from dgdeploy.runtime.frame import FrameConfig
from dgdeploy.runtime.pixels import PreprocessConfig

HEIGHT = 8
WIDTH = 12
CLASSES = ("ant", "bee", "cat")


def make_graph(body, **weights):
    """Return a model whose `body` maps `x` (NCHW floats from 0 to 1) to `features`."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 18]>
        tiny (uint8[batch, {HEIGHT}, {WIDTH}, 3] image)
            => (float[batch, 3] logits, float[batch, 16] embedding) {{
            levels = Cast <to = 1> (image)
            planes = Transpose <perm = [0, 3, 1, 2]> (levels)
            x = Mul (planes, scale)
            {body}
            pooled = GlobalAveragePool (features)
            embedding = Flatten (pooled)
            logits = Gemm <transB = 1> (embedding, head)
        }}
    """)
    random = np.random.default_rng(0).normal
    default_weights = {
        "scale": 1 / 255,
        "head": random(size=(3, 16)),
        "kernel": random(size=(16, 3, 3, 3)),
    }
    for name, values in (default_weights | weights).items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(values), name))
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    return model


def make_tiny_graph():
    return make_graph("summed = Conv (x, kernel)\n features = Relu (summed)")


def make_pixel_graph(height=HEIGHT, width=WIDTH):
    """Return a model whose embedding is its input, to show a frame file's resizing."""
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 18]>
        pixels (uint8[batch, {height}, {width}, 3] image)
            => (float[batch, 3] logits, float[batch, {height * width * 3}] embedding)
            <int64[2] axes = {{1, 2}}> {{
            levels = Cast <to = 1> (image)
            embedding = Flatten (levels)
            logits = ReduceMean <keepdims = 0> (levels, axes)
        }}
    """)


def write_model(path, graph=None, precision="fp32", backends=(), classes=CLASSES, region=None):
    provenance = Provenance("0" * 16, "0" * 64, "tiny", "erm", ("day",), (), "0.1.0")
    preprocess_config = PreprocessConfig(height=HEIGHT, width=WIDTH, region=region)
    card = ModelCard(classes, preprocess_config, precision, provenance, backends)
    save_model(graph or make_tiny_graph(), card, path)
    return path


def write_frame_model(path, size, channels="rgb", graph=None, **card_fields):
    """Write the frame file of `graph`. `size` is (width, height), or None for any."""
    graph = graph or make_tiny_graph()
    card = replace(read_card(write_model(path, graph)), **card_fields)
    card = card.with_frame(FrameConfig(size, channels))
    save_model(build_frame_model(graph, card), card, path)
    return path


def make_frames(count, seed=0):
    """Return `count` noise images that differ in brightness, and therefore in their logits."""
    random = np.random.default_rng(seed)
    pixel_values = random.random((count, HEIGHT, WIDTH, 3)) * random.uniform(
        20, 255, (count, 1, 1, 3)
    )
    return pixel_values.astype(np.uint8)


def evaluate_graph(graph, batch):
    """Return logits and embeddings from ONNX's reference evaluator, in the graph's own dtypes."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(graph).run(None, {"image": batch})
