"""A frame file's graph: an exported model, with resizing before it and a softmax after it."""

import onnx
from onnx import TensorProto, helper

from dgdeploy.export.graph_builder import GraphBuilder
from dgdeploy.export.graph_edits import copy_model
from dgdeploy.export.resize_graph import add_resize_nodes
from dgdeploy.runtime.card import (
    FRAME_INPUT_NAME,
    INPUT_NAME,
    LOGITS_NAME,
    PROBABILITIES_NAME,
    ModelCard,
)


def build_frame_model(model: onnx.ModelProto, card: ModelCard) -> onnx.ModelProto:
    """Return a copy of `model` that takes `frame` and also outputs `probabilities`.

    The new nodes are added after any conversion, so they stay in fp32 in an fp16 or int8 file.

    Args:
        model: An exported graph of any precision.
        card: The frame file's card, from `ModelCard.with_frame`.
    """
    assert card.frame
    before = GraphBuilder("frame_input")
    frame = before.apply_operator("Cast", FRAME_INPUT_NAME, to=TensorProto.FLOAT)
    pixels = add_resize_nodes(before, frame, card.frame, card.pixels)
    consumers = {node.op_type for node in model.graph.node if INPUT_NAME in node.input}
    # TensorRT allows no uint8 tensor inside a graph, so only a model that needs one gets it.
    if not consumers <= {"Cast", "Shape"}:
        pixels = before.apply_operator("Cast", pixels, to=TensorProto.UINT8)
    before.apply_operator("Transpose", pixels, perm=[0, 2, 3, 1], output=INPUT_NAME)

    after = GraphBuilder("frame_output")
    scaled_logits = after.apply_operator("Div", LOGITS_NAME, float(card.temperature))
    after.apply_operator("Softmax", scaled_logits, axis=1, output=PROBABILITIES_NAME)

    frame_model = copy_model(model)
    graph = frame_model.graph
    del graph.node[:]
    graph.node.extend([*before.nodes, *model.graph.node, *after.nodes])
    graph.initializer.extend([*before.initializers, *after.initializers])
    batch = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param or "batch"
    frame_shape = [batch, *(card.input_shape or ("height", "width", 3))]
    graph.input[0].CopyFrom(
        helper.make_tensor_value_info(FRAME_INPUT_NAME, TensorProto.UINT8, frame_shape)
    )
    probabilities = helper.make_tensor_value_info(
        PROBABILITIES_NAME, TensorProto.FLOAT, [batch, len(card.classes)]
    )
    graph.output.insert(0, probabilities)
    del graph.value_info[:]
    graph.value_info.extend(value for value in model.graph.value_info if value.name != INPUT_NAME)
    return frame_model
