"""Finds the groups of nodes in a graph that match the fusion rules' patterns."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from onnxfit.graph.ir import SHAPE_READERS, Graph, Node
from onnxfit.runtime.fusion.patterns import ConstantPattern, OneOf, Op, Pattern
from onnxfit.runtime.fusion.rules import FusedGroup, FusionRule, MatchedNames
from onnxfit.runtime.registry import find, is_random
from onnxfit.runtime.values import Unsupported

_COMMUTATIVE = ("Add", "Mul")


class Matcher:
    """Searches one graph for patterns, by backtracking. Each node joins at most one group."""

    def __init__(self, graph: Graph, constants: Collection[str]) -> None:
        self.graph, self.constants = graph, set(constants)
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self.readers: dict[str, set[Node]] = defaultdict(set)
        self.free: dict[str, Node] = {}  # the nodes that may yet join a group, by their first result
        for node in graph.nodes:
            for name in node.reads:
                self.readers[name].add(node)
            if self._stays_on_the_host(node):
                self.constants.update(node.outputs)
            elif node.outputs and not node.domain:
                self.free[node.outputs[0]] = node

    def find(self, rules: Sequence[FusionRule]) -> list[FusedGroup]:
        """Apply the rules in order.

        Each scans from the end of the graph, so that it meets a group's longest form first.
        """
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
        """Whether the node's results are `Known`: they follow from constants and shapes alone."""
        if node.op_type in SHAPE_READERS:
            return True
        # CastLike reads only the type of its second input.
        reads = node.reads[:1] if node.op_type == "CastLike" else node.reads
        return not (is_random(node) or node.subgraphs) and self.constants.issuperset(reads)

    def _matches(self, pattern: Pattern, name: str, names: MatchedNames) -> Iterator[MatchedNames]:
        """Yield each way to extend `names` so that `pattern` matches the value `name`."""
        if pattern in names:
            if names[pattern] == name:
                yield names
        elif isinstance(pattern, OneOf):
            for choice in pattern.choices:
                for extended in self._matches(choice, name, names):
                    yield extended | {pattern: name}
        elif isinstance(pattern, Op):
            yield from self._node_matches(pattern, name, names)
        elif name and (name in self.constants or not isinstance(pattern, ConstantPattern)):
            yield names | {pattern: name}

    def _node_matches(self, pattern: Op, name: str, names: MatchedNames) -> Iterator[MatchedNames]:
        node = self.free.get(name)
        count = len(pattern.inputs)
        if not node or node.op_type != pattern.op_type or len(node.inputs) < count:
            return
        if not self.constants.issuperset(filter(None, node.inputs[count:])):
            return
        inputs = node.inputs[:count]
        yield from self._all_match(pattern.inputs, inputs, names | {pattern: name})
        if node.op_type in _COMMUTATIVE:
            yield from self._all_match(pattern.inputs, inputs[::-1], names | {pattern: name})

    def _all_match(
        self, patterns: Sequence[Pattern], inputs: Sequence[str], names: MatchedNames
    ) -> Iterator[MatchedNames]:
        if not patterns:
            yield names
            return
        for extended in self._matches(patterns[0], inputs[0], names):
            yield from self._all_match(patterns[1:], inputs[1:], extended)

    def _group(self, rule: FusionRule, names: MatchedNames) -> FusedGroup | None:
        """Turn a match into a group.

        Returns None if a value that fusing would skip is needed, or a node is not the standard's.
        """
        members = {self.free[name] for pattern, name in names.items() if isinstance(pattern, Op)}
        nodes = sorted(members, key=self.positions.__getitem__)
        skipped = {name for node in nodes for name in node.outputs} - {"", nodes[-1].outputs[0]}
        operands = {name for pattern, name in names.items() if not isinstance(pattern, Op | OneOf)}
        needed = not skipped.isdisjoint([*operands, *self.graph.outputs])
        if needed or any(self.readers[name] - members for name in skipped) or not all(map(_is_standard, nodes)):
            return None
        return FusedGroup(rule, nodes, names)


def _is_standard(node: Node) -> bool:
    """Whether the runtime supports the node with all its attributes, and no plugin has changed its meaning."""
    try:
        operator = find(node)
        operator.fit(node)
    except Unsupported:
        return False
    return operator.source != "plugin"
