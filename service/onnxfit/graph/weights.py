"""Tells weights from the other numbers in a file, by how the graph uses them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxfit.graph import signs
from onnxfit.graph.flow import downstream
from onnxfit.graph.ir import SHAPE_READERS, Node, Program
from onnxfit.graph.roles import CARRIERS, QUANTISED, Role, carries, role_of
from onnxfit.graph.stored import Array, Stored, is_float

SHARED = "the file stores it once for both a weight and a setting or statistic"
_WAVES = ("Sin", "Cos")
_LAYERS = (Role.MATRIX, Role.BIAS, Role.SCALE)


@dataclass(frozen=True)
class Use:
    node: Node
    position: int
    role: Role


@dataclass(frozen=True)
class Weight:
    """A stored tensor that a gradient could change."""

    name: str
    stored: Stored
    role: Role
    uses: list[Use]
    aliases: list[str]
    fixed_because: str | None  # a guess that it is a constant after all, which a spec may overrule


def find_weights(program: Program) -> dict[str, Weight]:
    return _Survey(program).weights()


def statistics_of(program: Program, node: Node) -> list[str]:
    """The stored mean and variance of a BatchNormalization node. Empty if they are computed, or shared with others."""
    names = [program.origin(name) for name in node.inputs[3:5]]
    survey = _Survey(program)
    own = all(name in program.stored and program.stored[name].writable for name in names) and all(
        use.role is Role.STATISTIC and use.position == position
        for position, name in enumerate(names, start=3)
        for use in survey.uses(name)[0]
    )
    # One layer may be called twice, but an exporter may also merge equal tensors of different layers.
    layers = {tuple(use.node.inputs[1:5]) for name in names for use in survey.uses(name)[0]} if own else ()
    return names if len(layers) == 1 else []


class _Survey:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.from_layers: set[str] = set()
        self.matrices = 0

    @cached_property
    def from_inputs(self) -> set[str]:
        return downstream(self.program, self.program.graph.inputs)

    def weights(self) -> dict[str, Weight]:
        found = {
            name: self.uses(name)
            for name, stored in self.program.stored.items()
            if stored.writable and is_float(stored.dtype) and all(stored.shape)
        }
        layers = {name for name, (uses, _) in found.items() if any(use.role in _LAYERS for use in uses)}
        self.matrices = sum(any(use.role is Role.MATRIX for use in uses) for uses, _ in found.values())
        quantised = [name for node in self.program.graph.walk() if node.op_type in QUANTISED for name in node.outputs]
        self.from_layers = downstream(self.program, [*layers, *quantised]) or self.from_inputs
        weights = {}
        for name, (uses, passed) in found.items():
            shared = any(use.role in (Role.SETTING, Role.STATISTIC) for use in uses)
            if not uses or (shared and name not in layers):
                continue
            stored, role = self.program.stored[name], self._role(uses)
            nodes = [*passed, *(use.node for use in uses)]
            aliases = list(dict.fromkeys(node.name.strip("/").replace("/", ".") for node in nodes if node.name))
            weights[name] = Weight(
                name, stored, role, uses, aliases, self._doubt(stored, role, uses) or (SHARED if shared else None)
            )
        if not layers and not quantised and all(weight.fixed_because for weight in weights.values()):
            # With no layer anywhere, a model such as `a * x + b` has nothing else that could be its weights.
            return {
                name: replace(each, fixed_because=None) if each.stored.shape else each for name, each in weights.items()
            }
        return weights

    def uses(self, name: str) -> tuple[list[Use], list[Node]]:
        """Where the tensor ends up, and the nodes that only hand it on."""
        uses, passed, pending, seen = [], [], [name], {name}
        while pending:
            value = pending.pop()
            for node, position in self.program.consumers.get(value, ()):
                onward = self._onward(node, position)
                if onward is None:
                    uses.append(Use(node, position, role_of(node, position)))
                elif onward:
                    passed.append(node)
                    pending += [each for each in onward if each not in seen]
                    seen.update(onward)
            uses += [Use(node, -1, Role.UNCLEAR) for node in self._returned_by.get(value, ())]
        return uses, passed

    @cached_property
    def _returned_by(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self.program.graph.walk():
            for name in (name for body in node.subgraphs.values() for name in body.outputs):
                found.setdefault(name, []).append(node)
        return found

    def _onward(self, node: Node, position: int) -> list[str] | None:
        """The values that are still this tensor after the node, or None if the node puts it to use."""
        if node.op_type in SHAPE_READERS or (node.op_type, position) == ("CastLike", 1):
            return []
        if carries(node, position):
            return [name for name in node.outputs if name]
        if node.op_type == "Concat" and all(self._is_stored(name) for name in node.inputs):
            return node.outputs
        if node.op_type == "Loop" and position >= 2 and (body := node.subgraphs.get("body")):
            # A loop state that the body returns untouched is a way of passing a weight in.
            result = self.program.origin(body.outputs[position - 1])
            return [result] if result == body.inputs[position] else None
        return None

    def _is_stored(self, name: str) -> bool:
        return self.program.origin(name, CARRIERS | {"DequantizeLinear"}) in self.program.stored

    def _role(self, uses: list[Use]) -> Role:
        for role in _LAYERS:
            if any(use.role is role for use in uses):
                return role
        adds = [use for use in uses if use.node.op_type == "Add"]
        if any(self._is_product(use.node.inputs[1 - use.position]) for use in adds):
            return Role.BIAS
        return Role.UNCLEAR

    def _is_product(self, name: str) -> bool:
        """Whether the value comes straight from a layer with a stored matrix."""
        maker = self.program.producers.get(self.program.origin(name, CARRIERS))
        if maker is None or maker.op_type.startswith("Gather"):
            return False
        return any(role_of(maker, at) is Role.MATRIX and self._is_stored(each) for at, each in enumerate(maker.inputs))

    def _doubt(self, stored: Stored, role: Role, uses: list[Use]) -> str | None:
        if not stored.shape:
            return "it is a single number"
        if role is Role.MATRIX:
            return self._doubt_about_matrix(stored, uses)
        values = stored.read().astype(np.float64)
        if signs.is_mask(values):
            return "it looks like a mask"
        if all(self._is_group_norm_filler(use) for use in uses) and np.isin(values, (0, 1)).all():
            return "it is the fixed part of a group normalisation"
        if role is Role.UNCLEAR:
            return self._doubt_about_operand(values, uses)
        return "it looks like a table of sines and cosines" if signs.is_sinusoid(values) else None

    def _doubt_about_matrix(self, stored: Stored, uses: list[Use]) -> str | None:
        if self.matrices == 1:  # with no other, this one is the model
            return None
        corner = stored.read()[:4096].astype(np.float64)
        if all(self._feeds(use.node, _WAVES) for use in uses) and signs.is_falling(corner):
            return "it looks like the frequencies of a position encoding"
        if all(use.node.op_type.startswith("Gather") for use in uses):
            fixed = signs.is_mask(corner) or signs.is_sinusoid(corner) or (corner == corner.round()).all()
            return "it looks like a fixed table" if fixed and not signs.is_uniform(corner) else None
        if any(use.node.op_type != "MatMul" for use in uses):
            return None
        if signs.is_filter_bank(corner):
            return "it looks like a filter bank or an adjacency matrix"
        source = self.program.producers.get(uses[0].node.inputs[0])
        centred = source and source.op_type == "Sub" and source.outputs[0] not in self.from_layers
        return "it looks like principal components" if centred and signs.is_projection(corner) else None

    def _doubt_about_operand(self, values: Array, uses: list[Use]) -> str | None:
        operators = {use.node.op_type for use in uses}
        others = {name for use in uses for at, name in enumerate(use.node.inputs) if at != use.position}
        if signs.is_sinusoid(values):
            return "it looks like a table of sines and cosines"
        biases_attention = all(self._feeds(use.node, ("Softmax",)) for use in uses) and values.squeeze().ndim > 1
        if signs.is_round(values) or (not values.any() if biases_attention else signs.is_grid(values)):
            return "it looks like a mask or a grid"
        if operators <= {"Mul", "Div"} and all(self._feeds(use.node, _WAVES) for use in uses):
            return "it looks like the frequencies of a position encoding"
        if operators <= {"Add", "Sub", "Mul", "Div"} and others & self.from_inputs and not others & self.from_layers:
            return "it scales the model's input"
        if all((use.node.op_type, use.position) in (("Sub", 1), ("Div", 1)) or self._is_variance(use) for use in uses):
            return "it looks like a mean or a deviation"
        if values.size == 1:
            return "it is a single number"
        if signs.is_uniform(values) and not operators & {"Add", "Mul", "Sum", "Concat"}:
            return "it is a constant fill"
        return None

    def _takers(self, node: Node) -> list[Node]:
        return [taker for name in node.outputs if name for taker, _ in self.program.consumers.get(name, ())]

    def _is_variance(self, use: Use) -> bool:
        roots = [use.node] if use.node.op_type != "Add" else self._takers(use.node)
        return bool(roots) and all(node.op_type == "Sqrt" for node in roots)

    def _feeds(self, node: Node, operators: tuple[str, ...], depth: int = 4) -> bool:
        """Whether its result reaches one of the operators with no layer in between."""
        for taker in self._takers(node):
            passes = carries(taker, 0) or taker.op_type in ("Concat", "Add")
            if taker.op_type in operators or (depth and passes and self._feeds(taker, operators, depth - 1)):
                return True
        return False

    def _is_group_norm_filler(self, use: Use) -> bool:
        maker = self.program.producers.get(use.node.inputs[0]) if use.node.inputs else None
        return use.node.op_type == "InstanceNormalization" and maker is not None and maker.op_type == "Reshape"
