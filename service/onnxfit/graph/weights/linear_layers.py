"""Finds the matrices of a model's linear layers, which LoRA adapts unless it is told which."""

from collections.abc import Mapping

from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.ir import MICROSOFT, Program
from onnxfit.graph.tokens import table_rows
from onnxfit.graph.weights import Weight
from onnxfit.transformer_names import POSITION_IDS

_PRODUCTS = (
    *("MatMul", "Gemm", "Einsum"),
    *(f"{MICROSOFT}.{name}" for name in ("FusedMatMul", "TransposeMatMul", "FusedGemm", "Attention")),
)


def linear_layers(program: Program, matrices: Mapping[str, Weight]) -> list[str]:
    """List those of `matrices` that only products read, without a last layer that scores a vocabulary.

    That layer is as large as many others together, and is often a copy of the table of tokens.
    """
    layers = [weight for weight in matrices.values() if all(use.node.kind in _PRODUCTS for use in weight.uses)]
    tables = [table_rows(program, name) for name in program.graph.inputs if name != POSITION_IDS]
    vocabulary = max(filter(None, tables), default=None)

    def scores_the_vocabulary(layer: Weight) -> bool:
        if layer.stored.shape[-1 if has_a_row_for_each_input(program, layer) else 0] != vocabulary:
            return False
        later = downstream(program, [layer.name])
        return not any(use.node.inputs[0] in later for other in layers if other is not layer for use in other.uses)

    return [layer.name for layer in layers if not scores_the_vocabulary(layer)]


def has_a_row_for_each_input(program: Program, matrix: Weight) -> bool:
    """Whether a matrix is stored as in `x @ matrix`. torch's own layers, and convolutions, have it the other way."""
    use = matrix.uses[0]
    if use.node.kind not in _PRODUCTS or use.position != 1:
        return False
    maker = program.producers.get(program.origin(use.node.inputs[1], ("Identity", "Cast")))
    is_transposed_before = maker is not None and maker.op_type == "Transpose"
    return is_transposed_before == bool(use.node.attributes.get("transB"))
