"""Low-rank updates: each matrix picked becomes `matrix + scale * up @ down` in the working copy of the graph."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxfit.graph.ir import Graph, Node, Program
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.stored import Array, StoredLiteral, StoredValue
from onnxfit.graph.weights import Weight
from onnxfit.graph.weights.linear_layers import has_a_row_for_each_input
from onnxfit.planning.weights.quantised import just_before_use
from onnxfit.random_streams import Stream, generator
from onnxfit.spec import Lora

_LARGE_MATRIX = 2**16  # numbers


@dataclass(frozen=True)
class Adapter:
    """The low-rank update of one matrix."""

    matrix: str
    scale: float
    keeps_zeros: bool

    def part(self, what: str) -> str:
        """Name one of the adapter's tensors in the working copy of the graph."""
        return f"{self.matrix}::lora_{what}"

    @property
    def factors(self) -> list[str]:
        return [self.part("up"), self.part("down")]

    def merged(self, base: Array, tensors: Mapping[str, Array]) -> Array:
        """Add the update to `base`. `tensors` has the module's factors."""
        up, down = (tensors[name] for name in self.factors)
        update = ((self.scale * up) @ down).reshape(base.shape).astype(base.dtype)
        if self.keeps_zeros:
            return np.where(base == 0, base, base + update)
        return base + update


def adapt(
    program: Program, weights: Mapping[str, Weight], matrices: list[str], pruned: list[str], lora: Lora, seed: int
) -> tuple[Program, dict[str, Weight], list[Adapter]]:
    """Give each matrix an adapter. Returns the new program, its weights, and the adapters.

    The factors are weights with their matrix's names as aliases.
    """
    stored: dict[str, StoredValue] = dict(program.stored)
    new_weights = dict(weights)
    random = generator(seed, Stream.LORA_WEIGHTS)
    adapters = {name: Adapter(name, lora.alpha / lora.rank, name in pruned) for name in matrices}
    for name, adapter in adapters.items():
        base = stored[adapter.part("base")] = stored.pop(name)
        dtype = np.promote_types(base.dtype, np.float32)
        up, down = _first_factors(program, weights[name], lora.rank, random)
        values = {
            "up": up.astype(dtype),
            "down": down.astype(dtype),
            "scale": np.array(adapter.scale, dtype),
            "shape": np.array(base.shape),
        }
        if adapter.keeps_zeros:
            values["mask"] = (base.read() != 0).astype(dtype)
        stored |= {adapter.part(what): StoredLiteral(array) for what, array in values.items()}
        weight = new_weights.pop(name)
        for part in (adapter.part("base"), *adapter.factors):
            new_weights[part] = replace(weight, name=part, stored=stored[part], aliases=[name, *weight.aliases])
    beside = {name: each for name, each in adapters.items() if _runs_beside_its_layer(program, each)}
    sums = {name: _sum(adapter) for name, adapter in adapters.items() if name not in beside}
    graph = just_before_use(_with_branches(program.graph, beside), sums)
    return Program(graph, {name: stored[name] for name in graph.captured()}), new_weights, list(adapters.values())


def with_their_matrices_names(weights: Mapping[str, Weight], factors: Mapping[str, str]) -> dict[str, Weight]:
    """Let patterns find factors that were added as nodes by their matrix's names, as they do for any others."""
    named = dict(weights)
    for name, matrix in factors.items():
        named[name] = replace(weights[name], aliases=[matrix, *weights[matrix].aliases])
    return named


def _is_plain_product(node: Node, position: int) -> bool:
    """Whether a node multiplies rows of data by the matrix at this position."""
    is_plain = node.attributes.get("alpha", 1) == 1 and not node.attributes.get("transA")
    return node.kind in ("MatMul", "Gemm") and position == 1 and is_plain


def _runs_beside_its_layer(program: Program, adapter: Adapter) -> bool:
    """Whether the update is applied to the layer's input, and not added to its matrix.

    A step then holds no second copy of a large matrix and no gradient for it, and a quantised one not even as floats.
    """
    stored, uses = program.stored[adapter.matrix], program.consumers[adapter.matrix]
    if len(stored.shape) != 2 or adapter.keeps_zeros or not all(_is_plain_product(*use) for use in uses):
        return False
    return isinstance(stored, StoredQuantised) or math.prod(stored.shape) >= _LARGE_MATRIX


def _with_branches(graph: Graph, adapters: Mapping[str, Adapter]) -> Graph:
    """Turn each `x @ matrix` of these adapters into `x @ base + scale * (x @ up) @ down`."""
    nodes = []
    for node in graph.nodes:
        if bodies := {name: _with_branches(body, adapters) for name, body in node.subgraphs.items()}:
            nodes.append(replace(node, attributes=node.attributes | bodies))
        elif node.inputs[1:] and node.inputs[1] in adapters:
            nodes += _with_branch(node, adapters[node.inputs[1]])
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes)


def _with_branch(layer: Node, adapter: Adapter) -> list[Node]:
    x, _, *bias = layer.inputs
    frozen, narrow, scaled, update = (
        f"{layer.outputs[0]}::lora_{part}" for part in ("frozen", "narrow", "scaled", "update")
    )
    kind, attributes, factors = layer.op_type, {}, adapter.factors
    if layer.attributes.get("transB"):
        attributes, factors = {"transB": 1}, factors[::-1]
    return [
        replace(layer, inputs=[x, adapter.part("base"), *bias], outputs=[frozen]),
        Node(kind, [x, factors[0]], [narrow], 14, attributes=attributes),
        Node("Mul", [narrow, adapter.part("scale")], [scaled], 14),
        Node(kind, [scaled, factors[1]], [update], 14, attributes=attributes),
        Node("Add", [frozen, update], layer.outputs, 14),
    ]


def _first_factors(program: Program, weight: Weight, rank: int, random: np.random.Generator) -> tuple[Array, Array]:
    """Draw the factor that meets the layer's input. The other starts at 0, so the model starts unchanged.

    That is PEFT's start. The reverse takes far larger first steps, so a rate would depend on how a matrix is stored.
    """
    rows, columns = _as_matrix(weight)
    if has_a_row_for_each_input(program, weight):
        return random.uniform(-1, 1, (rows, rank)) / math.sqrt(rows), np.zeros((rank, columns))
    return np.zeros((rows, rank)), random.uniform(-1, 1, (rank, columns)) / math.sqrt(columns)


def _as_matrix(weight: Weight) -> tuple[int, int]:
    """Give a weight's rows and columns as a matrix.

    A convolution has a row for each filter. Others, such as a recurrent layer's directions, are stacked matrices.
    """
    shape = weight.stored.shape
    split = 1 if any("Conv" in use.node.op_type for use in weight.uses) else -1
    return math.prod(shape[:split]), math.prod(shape[split:])


def _sum(adapter: Adapter) -> list[Node]:
    """Make the nodes that compute the adapted matrix, under the original's name."""
    part = adapter.part
    nodes = [
        Node("Mul", [part("up"), part("scale")], [part("scaled")], 14),
        Node("MatMul", [part("scaled"), part("down")], [part("product")], 14),
        Node("Reshape", [part("product"), part("shape")], [part("update")], 14),
    ]
    update = part("update")
    if adapter.keeps_zeros:
        nodes.append(Node("Mul", [update, part("mask")], [part("masked")], 14))
        update = part("masked")
    return [*nodes, Node("Add", [part("base"), update], [adapter.matrix], 14)]
