"""Where a gradient can travel in a graph."""

from collections.abc import Collection, Iterable, Iterator

from onnxfit.graph.ir import SHAPE_READERS, TREES, Node, Program
from onnxfit.graph.roles import is_quantised
from onnxfit.graph.stored import FLOAT_TYPES

# Their results are not numbers that vary smoothly with any input.
NO_GRADIENT = frozenset(
    {
        *(*SHAPE_READERS, "ConstantOfShape", "EyeLike", "Range", "SequenceLength", "OptionalHasElement"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "Not", "And", "Or", "Xor"),
        *("ArgMax", "ArgMin", "Hardmax", "NonZero", "NonMaxSuppression", "Floor", "Ceil", "Round", "Sign"),
        *("RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial"),
        *("BitCast", "Binarizer", "OneHotEncoder", "LabelEncoder", "CategoryMapper"),
    }
)


def differentiated(program: Program, outputs: Iterable[str], opaque: Collection[Node] = ()) -> set[str]:
    """Return every value that a gradient of `outputs` may reach. No gradient passes through the `opaque` nodes."""
    reached: set[str] = set()
    pending = list(outputs)
    while pending:
        name = pending.pop()
        if name and name not in reached:
            reached.add(name)
            pending += _one_step_back(program, name, opaque)
    return reached


def having_a_gradient_for(program: Program, sources: Iterable[str], opaque: Collection[Node] = ()) -> set[str]:
    """Return the values, on the way to the program's outputs, whose gradient may reach one of `sources`."""
    on_the_way = differentiated(program, program.graph.outputs, opaque)
    following: dict[str, list[str]] = {}
    for name in on_the_way:
        for source in _one_step_back(program, name, opaque):
            following.setdefault(source, []).append(name)
    found: set[str] = set()
    pending = list(on_the_way.intersection(sources))
    while pending:
        name = pending.pop()
        if name not in found:
            found.add(name)
            pending += following.get(name, ())
    return found


def downstream(program: Program, sources: Iterable[str]) -> set[str]:
    """Return `sources`, and every value whose numbers (not only its shape) may depend on them."""
    reached = set(sources)

    def visit(nodes: list[Node]) -> None:
        for node in nodes:
            is_reached = node.op_type not in SHAPE_READERS and not reached.isdisjoint(node.reads)
            for body in node.subgraphs.values():
                if is_reached:
                    reached.update(body.inputs)
                visit(body.nodes)
            if is_reached:
                reached.update(filter(None, node.outputs))

    visit(program.graph.nodes)
    return reached


def _one_step_back(program: Program, name: str, opaque: Collection[Node]) -> Iterable[str]:
    """Return the values that get the gradient of this one."""
    if owner := program.owners.get(name):  # a loop's state comes from the node's inputs, then from the body
        return [*owner.inputs, *(result for body in owner.subgraphs.values() for result in body.outputs)]
    if (node := program.producers.get(name)) and node not in opaque:
        return _sources(node, name)
    return ()


def _sources(node: Node, output: str) -> Iterator[str]:
    """Yield the values to which the node passes the gradient of this output."""
    position = node.outputs.index(output)
    if node.op_type in NO_GRADIENT or is_quantised(node):
        return
    if node.op_type == "Cast" and node.attributes.get("to") not in FLOAT_TYPES:
        return
    is_label = node.op_type.endswith("Classifier") and position == 0
    is_index_or_mask = node.op_type in ("TopK", "MaxPool", "Dropout") and position > 0
    if is_label or is_index_or_mask or node.attributes.get("one_class"):
        return
    if node.op_type in TREES:
        yield from node.inputs[1:]  # the leaf values, but not the features
    elif node.op_type == "If":
        for body in node.subgraphs.values():
            yield from body.outputs[position : position + 1]
    elif node.subgraphs:
        yield from node.inputs
        for body in node.subgraphs.values():
            yield from body.outputs
    elif node.op_type == "CastLike":
        yield from node.inputs[:1]
    else:
        yield from node.inputs
