"""Build a sequence of ONNX nodes, and fold those whose inputs are all constant."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

Value = str | NDArray[Any]
"""The name of a tensor that the graph computes, or a constant."""
Operand = Value | int | float | list[int]
"""A `Value`, or a literal: an int is int64, and a float is float32."""

_EVALUATOR_OPSET = 18


class GraphBuilder:
    """Collects nodes and initializers, so that one function serves static and dynamic shapes.

    Args:
        prefix: The start of every tensor name that the builder generates.
    """

    def __init__(self, prefix: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._prefix = prefix

    def apply_operator(
        self, operator: str, *operands: Operand, output: str = "", **attributes: Any
    ) -> Value:
        """Apply an operator that has one output.

        Args:
            operator: The name of an ONNX operator.
            operands: Its inputs.
            output: The name of its output. By default, a generated one.
            attributes: Its attributes.

        Returns:
            The result if all `operands` are constant, or else the output name of a new node.
        """
        values = [_convert_literal(operand) for operand in operands]
        if not any(isinstance(value, str) for value in values):
            inputs = {str(index): value for index, value in enumerate(values)}
            node = helper.make_node(operator, list(inputs), ["result"], **attributes)
            evaluator = ReferenceEvaluator(node, opsets={"": _EVALUATOR_OPSET})
            return np.asarray(evaluator.run(None, inputs)[0])  # type: ignore[index]
        name = f"{self._prefix}/{operator}_{len(self.nodes)}"
        input_names = [self._define_tensor(value) for value in values]
        node = helper.make_node(operator, input_names, [output or name], name, **attributes)
        self.nodes.append(node)
        return output or name

    def _define_tensor(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        name = f"{self._prefix}/constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(value, name))
        return name


def _convert_literal(operand: Operand) -> Value:
    if isinstance(operand, float):
        return np.array(operand, np.float32)
    if isinstance(operand, int | list):
        return np.array(operand, np.int64)
    return operand
