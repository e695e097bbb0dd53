"""Low-rank updates: each matrix picked becomes `matrix + scale * up @ down` in the working copy of the graph."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.roles import Role
from onnxfit.graph.stored import Array, StoredLiteral, StoredValue
from onnxfit.graph.weights import Weight
from onnxfit.planning.weight_patterns import matching
from onnxfit.random_streams import Stream, generator
from onnxfit.spec import Lora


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

    def merged(self, tensors: Mapping[str, Array]) -> Array:
        """The trained matrix, from the module's tensors."""
        base, up, down = (tensors[self.part(what)] for what in ("base", "up", "down"))
        update = ((self.scale * up) @ down).reshape(base.shape).astype(base.dtype)
        if self.keeps_zeros:
            return np.where(base == 0, base, base + update)
        return base + update


def pick_matrices(lora: Lora, weights: Mapping[str, Weight], freeze: list[str]) -> list[str]:
    """List the matrices that `lora.match` picks and `freeze` leaves, in the model's order."""
    picked: set[str] = set()
    for pattern in lora.match:
        matches = matching(weights, pattern, "lora.match")
        matrices = [name for name in matches if _is_matrix(weights[name])]
        if not matrices:
            raise InvalidSpec(f"The pattern {pattern!r} in `lora.match` matches {listed(matches)}, but no matrix.")
        picked.update(matrices)
    picked.difference_update(name for pattern in freeze for name in matching(weights, pattern, "freeze"))
    return [name for name in weights if name in picked]


def adapt(
    program: Program, weights: Mapping[str, Weight], matrices: list[str], pruned: list[str], lora: Lora, seed: int
) -> tuple[Program, dict[str, Weight], list[Adapter]]:
    """Give each matrix an adapter. Returns the new program, its weights, and the adapters.

    The factors are weights with their matrix's names as aliases. `up` starts at 0, so the model starts unchanged.
    """
    stored: dict[str, StoredValue] = dict(program.stored)
    new_weights = dict(weights)
    random = generator(seed, Stream.LORA_WEIGHTS)
    adapters = {name: Adapter(name, lora.alpha / lora.rank, name in pruned) for name in matrices}
    for name, adapter in adapters.items():
        base = stored[adapter.part("base")] = stored.pop(name)
        dtype = np.promote_types(base.dtype, np.float32)
        rows, columns = _as_matrix(weights[name])
        values = {
            "up": np.zeros((rows, lora.rank), dtype),
            "down": (random.uniform(-1, 1, (lora.rank, columns)) / math.sqrt(columns)).astype(dtype),
            "scale": np.array(adapter.scale, dtype),
            "shape": np.array(base.shape),
        }
        if adapter.keeps_zeros:
            values["mask"] = (base.read() != 0).astype(dtype)
        stored |= {adapter.part(what): StoredLiteral(array) for what, array in values.items()}
        weight = new_weights.pop(name)
        for part in (adapter.part("base"), *adapter.factors):
            new_weights[part] = replace(weight, name=part, stored=stored[part], aliases=[name, *weight.aliases])
    # Each sum is made just before its first use, so that autograd can free its gradient soon after making it.
    nodes, waiting = [], dict(adapters)
    for node in program.graph.nodes:
        for name in node.reads:
            if name in waiting:
                nodes += _sum(waiting.pop(name))
        nodes.append(node)
    return Program(replace(program.graph, nodes=nodes), stored), new_weights, list(adapters.values())


def _is_matrix(weight: Weight) -> bool:
    return weight.role is Role.MATRIX and len(weight.stored.shape) > 1 and not weight.fixed_because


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
