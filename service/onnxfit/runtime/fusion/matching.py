"""Finds the places in a graph where the rules' patterns stand."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from onnxfit.graph.ir import SHAPE_READERS, Graph, Node
from onnxfit.runtime.fusion.patterns import ConstantPattern, OneOf, Op, Pattern
from onnxfit.runtime.fusion.rules import Fused, FusionRule, Names
from onnxfit.runtime.registry import find, is_random
from onnxfit.runtime.values import Unsupported

_COMMUTATIVE = ("Add", "Mul")


class Matcher:
    def __init__(self, graph: Graph, constants: Collection[str]) -> None:
        self.graph, self.constants = graph, set(constants)
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self.readers: dict[str, set[Node]] = defaultdict(set)
        self.free: dict[str, Node] = {}  # the nodes that may yet join a group, by their first result
        for node in graph.nodes:
            for name in node.reads:
                self.readers[name].add(node)
            if self._stays_on_the_host(node):
                self.constants.update(node.outputs)
            elif node.outputs and not node.domain:
                self.free[node.outputs[0]] = node

    def find(self, rules: Sequence[FusionRule]) -> list[Fused]:
        """Each rule goes from the end of the graph, so that it meets the longest form of a group first."""
        groups = []
        for rule in rules:
            for name in reversed(list(self.free)):
                candidates = (self._group(rule, names) for names in self._matches(rule.pattern, name, {}))
                if group := next(filter(None, candidates), None):
                    groups.append(group)
                    for node in group.nodes:
                        del self.free[node.outputs[0]]
        return groups

    def _stays_on_the_host(self, node: Node) -> bool:
        if node.op_type in SHAPE_READERS:
            return True
        reads = node.reads[:1] if node.op_type == "CastLike" else node.reads
        return not (is_random(node) or node.subgraphs) and self.constants.issuperset(reads)

    def _matches(self, pattern: Pattern, name: str, names: Names) -> Iterator[Names]:
        if pattern in names:
            if names[pattern] == name:
                yield names
        elif isinstance(pattern, OneOf):
            for choice in pattern.choices:
                for each in self._matches(choice, name, names):
                    yield each | {pattern: name}
        elif isinstance(pattern, Op):
            node, count = self.free.get(name), len(pattern.inputs)
            if node and node.op_type == pattern.op_type and len(node.inputs) >= count:
                inputs, rest = node.inputs[:count], filter(None, node.inputs[count:])
                if self.constants.issuperset(rest):
                    for order in (inputs, inputs[::-1]) if node.op_type in _COMMUTATIVE else (inputs,):
                        yield from self._all_match(pattern.inputs, order, names | {pattern: name})
        elif name and (name in self.constants or not isinstance(pattern, ConstantPattern)):
            yield names | {pattern: name}

    def _all_match(self, patterns: Sequence[Pattern], inputs: Sequence[str], names: Names) -> Iterator[Names]:
        if not patterns:
            yield names
            return
        for each in self._matches(patterns[0], inputs[0], names):
            yield from self._all_match(patterns[1:], inputs[1:], each)

    def _group(self, rule: FusionRule, names: Names) -> Fused | None:
        """None if a value that fusing would skip is needed, or if a node is not the standard's."""
        members = {self.free[name] for pattern, name in names.items() if isinstance(pattern, Op)}
        nodes = sorted(members, key=self.places.__getitem__)
        skipped = {name for node in nodes for name in node.outputs} - {"", nodes[-1].outputs[0]}
        taken = {name for pattern, name in names.items() if not isinstance(pattern, Op | OneOf)}
        needed = not skipped.isdisjoint([*taken, *self.graph.outputs])
        if needed or any(self.readers[name] - members for name in skipped) or not all(map(_is_standard, nodes)):
            return None
        return Fused(rule, nodes, names)


def _is_standard(node: Node) -> bool:
    """Whether the runtime takes it, with all its attributes, and no plugin has changed its meaning."""
    try:
        operator = find(node)
        operator.fit(node)
    except Unsupported:
        return False
    return operator.source != "plugin"
