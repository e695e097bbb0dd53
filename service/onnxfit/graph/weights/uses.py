"""Follows a stored tensor to the nodes that compute with it."""

from dataclasses import dataclass

from onnxfit.graph.ir import SHAPE_READERS, Node, Program
from onnxfit.graph.roles import CARRIERS, Role, carries, role_of


@dataclass(frozen=True)
class Use:
    """A place where a node computes with a stored tensor."""

    node: Node
    position: int  # among the node's inputs; -1 if one of its subgraphs returns the tensor
    role: Role

    @property
    def other_inputs(self) -> list[str]:
        return [name for position, name in enumerate(self.node.inputs) if name and position != self.position]


def stored_behind(program: Program, value: str) -> str | None:
    """Return the stored tensor of which this value is only a rearranged or retyped form, if there is one."""
    name = program.origin(value, CARRIERS | {"DequantizeLinear"})
    return name if name in program.stored else None


class UseFinder:
    """Follows stored tensors through reshapes, casts and loop states to their uses."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def follow(self, name: str) -> tuple[list[Use], list[Node]]:
        """Return the tensor's uses, and the nodes on the way that only pass it on."""
        uses = []
        passed = []
        pending = [name]
        seen = {name}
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
            uses += [Use(node, -1, Role.UNCLEAR) for node in self.program.returned_by.get(value, ())]
        return uses, passed

    def _onward(self, node: Node, position: int) -> list[str] | None:
        """Return the values that are still this tensor after the node, or None if the node computes with it."""
        if node.op_type in SHAPE_READERS or (node.op_type, position) == ("CastLike", 1):
            return []
        if carries(node, position):
            return [name for name in node.outputs if name]
        if node.op_type == "Concat" and all(stored_behind(self.program, name) for name in node.inputs):
            return node.outputs
        if node.op_type == "Loop" and position >= 2 and (body := node.subgraphs.get("body")):
            # A loop state that the body returns untouched is a way of passing a weight in.
            result = self.program.origin(body.outputs[position - 1])
            return [result] if result == body.inputs[position] else None
        return None
