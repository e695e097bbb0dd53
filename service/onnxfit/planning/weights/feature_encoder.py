"""Finds the convolutions that turn a speech model's samples into frames. Fine-tuning usually leaves them alone."""

from collections.abc import Mapping

from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.ir import Program
from onnxfit.graph.weights import Weight

_FEWEST_LAYERS = 3


def feature_encoder(program: Program, weights: Mapping[str, Weight]) -> list[str]:
    """List the weights up to the last convolution before any matrix product, if they begin on a single waveform."""
    products = [node for node in program.graph.nodes if node.op_type == "Gemm" or "MatMul" in node.op_type]
    later = downstream(program, [name for node in products for name in node.outputs])
    layers = [node for node in program.graph.nodes if node.op_type == "Conv" and node.outputs[0] not in later]
    first = program.stored.get(program.origin(layers[0].inputs[1])) if layers else None
    if len(layers) < _FEWEST_LAYERS or first is None or first.shape[1:-1] != (1,):
        return []
    stored = program.pruned(layers[-1].outputs).stored
    return [name for name, weight in weights.items() if name in stored and not weight.fixed_because]
