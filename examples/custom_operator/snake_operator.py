"""Teaches onnxfit `example.audio.Snake`, the periodic activation x + sin²(frequency * x) / frequency.

onnxfit imports this module through the entry point in pyproject.toml.
"""

import torch
from onnx2torch.node_converters.registry import add_converter
from onnx2torch.onnx_graph import OnnxGraph
from onnx2torch.onnx_node import OnnxNode
from onnx2torch.utils.common import OperationConverterResult, onnx_mapping_from_node


class Snake(torch.nn.Module):
    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon

    def forward(self, x: torch.Tensor, frequency: torch.Tensor) -> torch.Tensor:
        """`frequency` is an argument rather than a parameter, so onnxfit can train it and write it back."""
        return x + torch.sin(frequency * x).square() / (frequency + self.epsilon)


@add_converter("Snake", 1, domain="example.audio")
def convert_snake(node: OnnxNode, graph: OnnxGraph) -> OperationConverterResult:
    return OperationConverterResult(Snake(node.attributes.get("epsilon", 1e-9)), onnx_mapping_from_node(node))
