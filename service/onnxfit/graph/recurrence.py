"""The parts of a graph whose state outputs feed its state inputs in the next call."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.ir import Graph, Node, Program

# Their results are lists or optionals, which cannot be stacked.
_MAKING_NO_TENSOR = frozenset(
    {"SplitToSequence", "SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceMap", "Optional"}
)


def state_behind(graph: Graph, outputs: Iterable[str], state: Mapping[str, str]) -> dict[str, str]:
    """Keep the pairs of `state` that these outputs depend on, in the same call or in a later one."""
    outputs = list(outputs)
    needed: dict[str, str] = {}
    while True:
        inputs = graph.pruned([*outputs, *needed.values()]).inputs
        found = {name: output for name, output in state.items() if name in inputs}
        if found == needed:
            return needed
        needed = found


def with_branches_taken(program: Program, conditions: Mapping[str, bool]) -> Program:
    """Put its branch in the place of each If of the main graph whose condition is among `conditions`.

    The inputs all stay, since the file itself still needs them.
    """
    nodes = []
    for node in program.graph.nodes:
        if node.op_type != "If" or node.inputs[0] not in conditions:
            nodes.append(node)
            continue
        branch = node.subgraphs["then_branch" if conditions[node.inputs[0]] else "else_branch"]
        nodes += branch.nodes
        for inner, outer in zip(branch.outputs, node.outputs, strict=True):
            nodes.append(Node("Identity", [inner], [outer], opset=16))
    taken = Program(replace(program.graph, nodes=nodes), program.stored).pruned(program.graph.outputs)
    return Program(replace(taken.graph, inputs=program.graph.inputs), taken.stored)


@dataclass(frozen=True)
class Recurrence:
    """A graph in three parts, of which only the middle one has to go step by step.

    Each part takes the graph's inputs and the earlier parts' outputs. Arithmetic on shapes and constants is repeated in
    each part that needs it, so that it stays on the host.
    """

    before: Graph  # needs no state, as an encoder
    loop: Graph  # leads from the state to the new state, which is among its outputs
    after: Graph  # gives the other outputs

    @classmethod
    def of(cls, graph: Graph, state: Mapping[str, str], varying: Collection[str]) -> "Recurrence":
        """Split a graph. `varying` are the inputs besides the state that are not constants."""
        program = Program(graph, {})
        from_the_state = downstream(program, state)
        from_any_input = downstream(program, [*varying, *state])
        early = [name for name in _tensors(graph) if name in from_any_input and not _needs_any(program, name, state)]
        to_the_state = graph.pruned(state.values())
        looped = [name for name in _tensors(to_the_state) if name in from_the_state]

        results = [name for name in graph.outputs if name not in state.values()]
        after = graph.cut_at([*early, *looped]).pruned(results)
        handed_on = [name for name in after.inputs if name in looped]
        loop = graph.cut_at(early).pruned(dict.fromkeys([*state.values(), *handed_on]))
        before = graph.pruned(name for name in early if name in loop.inputs or name in after.inputs)
        return cls(before, loop, after)


def _tensors(graph: Graph) -> list[str]:
    return [name for node in graph.nodes if node.op_type not in _MAKING_NO_TENSOR for name in node.outputs if name]


def _needs_any(program: Program, name: str, inputs: Collection[str]) -> bool:
    return any(each in inputs for each in program.inputs_behind(name))
