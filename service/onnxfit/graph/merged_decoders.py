"""Reads a merged decoder, which is two graphs under one If: one for a prompt, and one that goes on from a cache.

Training needs only the first. The two read the same stored weights, so writing those retrains both.
"""

from onnx import GraphProto, ModelProto, NodeProto, helper

from onnxfit.graph.protos import plain_domain, reads
from onnxfit.transformer_names import USE_CACHE_BRANCH


def keep_prompt_branch(model: ModelProto) -> bool:
    """Put the branch for a prompt in the place of a merged decoder's If. Returns whether the model was one."""
    graph = model.graph
    switch = _switch_of(graph)
    if switch is None:
        return False
    branch = _branch(switch, "else_branch")
    results = dict(zip(switch.output, (value.name for value in branch.output), strict=True))
    passed_on = {name for name, inner in results.items() if name == inner}
    if not _defined_in(branch).isdisjoint(_defined_in(graph) - passed_on):
        return False
    renaming = [helper.make_node("Identity", [results[name]], [name]) for name in results if name not in passed_on]
    nodes = [each for node in graph.node for each in ([*branch.node, *renaming] if node == switch else [node])]
    graph.initializer.extend(branch.initializer)
    graph.value_info.extend(branch.value_info)
    del graph.node[:]
    graph.node.extend(nodes)
    return True


def shared_with_the_cache_branch(model: ModelProto) -> set[str]:
    """Name the tensors that a merged decoder stores outside its branches, and that it reads when it has a cache."""
    switch = _switch_of(model.graph)
    assert switch is not None
    nodes = [*_branch(switch, "then_branch").node, *(node for node in model.graph.node if node != switch)]
    return _defined_in(model.graph).difference(switch.output) & set().union(*map(reads, nodes))


def _switch_of(graph: GraphProto) -> NodeProto | None:
    """Find the only node that reads the input `use_cache_branch`, if that is a well-formed If."""
    if all(value.name != USE_CACHE_BRANCH for value in graph.input):
        return None
    readers = [node for node in graph.node if USE_CACHE_BRANCH in node.input]
    if len(readers) != 1 or (plain_domain(readers[0].domain), readers[0].op_type) != ("", "If"):
        return None
    results = {attribute.name: len(attribute.g.output) for attribute in readers[0].attribute}
    return readers[0] if results == dict.fromkeys(("then_branch", "else_branch"), len(readers[0].output)) else None


def _branch(switch: NodeProto, name: str) -> GraphProto:
    return next(attribute.g for attribute in switch.attribute if attribute.name == name)


def _defined_in(graph: GraphProto) -> set[str]:
    names = {value.name for value in (*graph.input, *graph.initializer)}
    return names.union(*(node.output for node in graph.node)) - {""}
