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
    matrix: str
    scale: float
    keeps_zeros: bool

    def part(self, what: str) -> str:
        return f"{self.matrix}::lora_{what}"

    @property
    def factors(self) -> list[str]:
        return [self.part("up"), self.part("down")]

    def merged(self, tensors: Mapping[str, Array]) -> Array:
        """The trained matrix, from the module's tensors."""
        base, up, down = (tensors[self.part(what)] for what in ("base", "up", "down"))
        update = ((self.scale * up) @ down).reshape(base.shape).astype(base.dtype)
        return np.where(base == 0, base, base + update) if self.keeps_zeros else base + update


def pick_matrices(lora: Lora, weights: Mapping[str, Weight], freeze: list[str]) -> list[str]:
    picked: set[str] = set()
    for pattern in lora.match:
        found = matching(weights, pattern, "lora.match")
        matrices = [name for name in found if _is_matrix(weights[name])]
        if not matrices:
            raise InvalidSpec(f"The pattern {pattern!r} in `lora.match` matches {listed(found)}, but no matrix.")
        picked.update(matrices)
    picked.difference_update(name for pattern in freeze for name in matching(weights, pattern, "freeze"))
    return [name for name in weights if name in picked]


def adapt(
    program: Program, weights: Mapping[str, Weight], matrices: list[str], pruned: list[str], lora: Lora, seed: int
) -> tuple[Program, dict[str, Weight], list[Adapter]]:
    """The factors are weights that answer to their matrix's names. `up` starts at 0, so the model starts unchanged."""
    stored: dict[str, StoredValue] = dict(program.stored)
    found, random = dict(weights), generator(seed, Stream.LORA_WEIGHTS)
    adapters = {name: Adapter(name, lora.alpha / lora.rank, name in pruned) for name in matrices}
    for name, adapter in adapters.items():
        base = stored[adapter.part("base")] = stored.pop(name)
        dtype, (rows, columns) = np.promote_types(base.dtype, np.float32), _as_matrix(weights[name])
        values = {
            "up": np.zeros((rows, lora.rank), dtype),
            "down": (random.uniform(-1, 1, (lora.rank, columns)) / math.sqrt(columns)).astype(dtype),
            "scale": np.array(adapter.scale, dtype),
            "shape": np.array(base.shape),
        }
        if adapter.keeps_zeros:
            values["mask"] = (base.read() != 0).astype(dtype)
        stored |= {adapter.part(what): StoredLiteral(each) for what, each in values.items()}
        weight = found.pop(name)
        for part in (adapter.part("base"), *adapter.factors):
            found[part] = replace(weight, name=part, stored=stored[part], aliases=[name, *weight.aliases])
    # Each sum is made just before its first use, so that autograd can free its gradient soon after making it.
    nodes, waiting = [], dict(adapters)
    for node in program.graph.nodes:
        nodes += [added for name in node.reads if name in waiting for added in _sum(waiting.pop(name))]
        nodes.append(node)
    return Program(replace(program.graph, nodes=nodes), stored), found, list(adapters.values())


def _is_matrix(weight: Weight) -> bool:
    return weight.role is Role.MATRIX and len(weight.stored.shape) > 1 and not weight.fixed_because


def _as_matrix(weight: Weight) -> tuple[int, int]:
    """A convolution has a row for each filter. Others, such as a recurrent layer's directions, are stacked matrices."""
    shape = weight.stored.shape
    split = 1 if any("Conv" in use.node.op_type for use in weight.uses) else -1
    return math.prod(shape[:split]), math.prod(shape[split:])


def _sum(adapter: Adapter) -> list[Node]:
    part = adapter.part
    update = part("masked" if adapter.keeps_zeros else "update")
    masking = [Node("Mul", [part("update"), part("mask")], [update], 14)] if adapter.keeps_zeros else []
    return [
        Node("Mul", [part("up"), part("scale")], [part("scaled")], 14),
        Node("MatMul", [part("scaled"), part("down")], [part("product")], 14),
        Node("Reshape", [part("product"), part("shape")], [part("update")], 14),
        *masking,
        Node("Add", [part("base"), update], [adapter.matrix], 14),
    ]
