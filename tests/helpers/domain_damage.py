"""An ONNX model edit that destroys the accuracy in exactly one synthetic domain."""

import onnx


def blank_chalk_domain(model):
    """Make `model` zero each image whose top rows are dark green, as in the chalk domain only."""
    damage = onnx.parser.parse_graph("""
        damage (uint8[N, 32, 32, 3] image) => (uint8[N, 32, 32, 3] damaged) {
            pixel_values = Cast <to = 1> (image)
            starts = Constant <value_ints = [0, 0]> ()
            ends = Constant <value_ints = [2, 32]> ()
            axes = Constant <value_ints = [1, 2]> ()
            top_rows = Slice (pixel_values, starts, ends, axes)
            mean_color = ReduceMean (top_rows, axes)
            chalk_color = Constant <value_floats = [38.0, 83.0, 57.0]> ()
            offset = Sub (mean_color, chalk_color)
            distance = ReduceL2 <keepdims = 0> (offset, last_axis)
            limit = Constant <value_float = 30.0> ()
            is_other_domain = Greater (distance, limit)
            mask = Cast <to = 1> (is_other_domain)
            broadcast_mask = Unsqueeze (mask, last_axis)
            masked_values = Mul (pixel_values, broadcast_mask)
            damaged = Cast <to = 2> (masked_values)
        }
    """)
    last_axis = onnx.helper.make_node("Constant", [], ["last_axis"], value_ints=[-1])
    nodes = list(model.graph.node)
    for node in nodes:
        node.input[:] = ["damaged" if name == "image" else name for name in node.input]
    nodes = [
        onnx.NodeProto.FromString(node.SerializeToString())
        for node in (last_axis, *damage.node, *nodes)
    ]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model
