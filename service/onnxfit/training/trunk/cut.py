"""Splits a graph into a trunk, which gives a row the same values in every step, and the rest."""

import math
from dataclasses import dataclass

from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.ir import SHAPE_READERS, Graph, Node, Program
from onnxfit.graph.roles import Role, role_of
from onnxfit.graph.weights import Weight
from onnxfit.graph.weights.places import LOOKUPS
from onnxfit.planning.plan import Plan
from onnxfit.planning.sizes import BatchLayout, ShapeFeed, ValueSizes
from onnxfit.runtime.registry import find, is_random
from onnxfit.runtime.values import Unsupported

_PASSES_IN_A_STEP = 3  # forward, and backward for both the inputs and the weights
_LARGE_PRODUCTS, _SMALL_MATRIX = 2**23, 2**8  # weights
_SHAPED_BY_VALUES = frozenset({"NonZero", "Compress", "Unique", "NonMaxSuppression"})


@dataclass(frozen=True)
class TrunkCut:
    """A graph split in two, with the values that cross from the trunk to the rest."""

    trunk: Graph  # its outputs are the `values` and the `shapes`
    rest: Program  # it takes each of the `values` under its `input_name`, with the rows first
    values: dict[str, BatchLayout]
    shapes: dict[str, ShapeFeed]
    trunk_work: float  # for a row
    rest_work: float  # for a row, in a step
    widest: float  # the elements for a row, in the trunk's largest value

    @property
    def row_bytes(self) -> int:
        return sum(layout.row_bytes for layout in self.values.values())


def input_name(name: str, layout: BatchLayout) -> str:
    """Return the name under which the rest takes a cached value. It differs if the value must be transposed."""
    return f"{name}::rows_first" if layout.axis else name


def has_frozen_layers(plan: Plan) -> bool:
    """Whether some layer with weights comes before everything that changes. This looks only at the graph.

    Beside large products, lookups and tiny matrices cost too little to count, such as a decoder's embeddings and the
    frequencies of its positions.
    """
    from_rows = downstream(plan.program, plan.train.binding.rows)
    multiplied = [each for each in _matrices(plan) if not all(_is_lookup(use.node) for use in each.uses)]
    if sum(math.prod(each.stored.shape) for each in multiplied) < _LARGE_PRODUCTS:
        after_a_layer = _after_a_layer(plan, from_rows, _matrices(plan))
    else:
        wide = [each for each in multiplied if math.prod(each.stored.shape) > _SMALL_MATRIX]
        after_a_layer = _after_a_layer(plan, from_rows, wide, counts_lookups=False)
    # A product beside which LoRA's update runs is only half of a layer that trains.
    adapted = [node for each in plan.adapters for node, _ in plan.program.consumers.get(each.part("base"), ())]
    return bool(after_a_layer.difference(_varying_values(plan, set()), *(node.outputs for node in adapted)))


def find_cut(plan: Plan, sizes: ValueSizes) -> TrunkCut | None:
    """Find the latest cut at which every value can be stored by row, or None if there is none."""
    graph, binding = plan.program.graph, plan.train.binding
    from_rows = downstream(plan.program, binding.rows)
    varying = _varying_values(plan, {name for name in from_rows if not sizes.grows_with_rows(name)})
    # What comes straight from the inputs, such as an attention mask, is quick to make again, and often large.
    storable = _after_a_layer(plan, from_rows, _matrices(plan)) - varying

    # Walk back from the outputs, keeping nodes for the rest until all that they need can be stored.
    needed = set(graph.outputs)
    kept: list[Node] = []
    values: dict[str, BatchLayout] = {}
    shapes: dict[str, ShapeFeed] = {}
    for node in reversed(graph.nodes):
        wanted = [name for name in node.outputs if name in needed]
        if not wanted:
            continue
        layouts = {name: layout for name in wanted if name in storable and (layout := sizes.layout(name))}
        reads_a_shape = node.op_type in SHAPE_READERS and node.inputs[0] in from_rows and wanted[0] not in varying
        if len(layouts) == len(wanted):
            values |= layouts
        elif reads_a_shape and (feed := sizes.shape_feed(wanted[0])):
            shapes[wanted[0]] = feed
        else:
            kept.append(node)
            needed.update(node.reads)
    if not values:
        return None
    for name in binding.rows:  # inputs that the rest still reads are cached too
        if name not in needed:
            continue
        if (layout := sizes.layout(name)) is None:
            return None
        values[name] = layout

    constants = [name for name in binding.constants if name in needed]
    inputs = [*(input_name(*each) for each in values.items()), *shapes, *constants]
    transposes = [_rows_to_their_axis(name, layout) for name, layout in values.items() if layout.axis]
    rest = Program(Graph(inputs, graph.outputs, [*transposes, *reversed(kept)]), plan.program.stored).pruned(
        graph.outputs
    )
    trunk = graph.pruned([*values, *shapes])
    trunk_work, rest_work = (
        sum(sizes.work(node) for node in nodes if from_rows.intersection(node.outputs)) for nodes in (trunk.nodes, kept)
    )
    widest = max(sizes.numbers(name) for node in trunk.nodes for name in node.outputs if name in from_rows)
    return TrunkCut(trunk, rest, values, shapes, trunk_work, _PASSES_IN_A_STEP * rest_work, widest)


def _varying_values(plan: Plan, mixing: set[str]) -> set[str]:
    """Return the values that may differ between two steps on the same row. Those in `mixing` combine rows."""
    varying = set(plan.changing)
    for node in plan.program.graph.nodes:
        parts = node.walk()
        if varying.intersection(node.reads) or any(
            mixing.intersection(part.outputs) or _differs(part, plan) for part in parts
        ):
            varying.update(filter(None, node.outputs))
    return varying


def _differs(node: Node, plan: Plan) -> bool:
    """Whether a node may give other results for the same inputs, or results for a row that depend on its batch."""
    try:
        if find(node).source == "plugin":  # nothing says what it does while training
            return True
    except Unsupported:
        return True
    if node.op_type == "BatchNormalization":
        return node in plan.statistics or bool(node.attributes.get("training_mode")) or len(node.outputs) > 1
    if node.op_type == "Dropout":
        ratio = plan.program.stored.get(node.inputs[1]) if len(node.inputs) > 1 else None
        if ratio is None:
            return bool(node.attributes.get("ratio", 0.5))
        return bool(ratio.read().any())
    return is_random(node) or node.op_type in _SHAPED_BY_VALUES or node.op_type == "DynamicQuantizeLinear"


def _matrices(plan: Plan) -> list[Weight]:
    return [weight for weight in plan.weights.values() if weight.role is Role.MATRIX]


def _is_lookup(node: Node) -> bool:
    return node.op_type in LOOKUPS or node.op_type == "EmbedLayerNormalization"


def _after_a_layer(plan: Plan, from_rows: set[str], matrices: list[Weight], counts_lookups: bool = True) -> set[str]:
    """Return the values that a row reaches through a product, a convolution or a lookup with one of `matrices`."""
    from_weights = downstream(plan.program, (each.name for each in matrices))
    reached: set[str] = set()
    for node in plan.program.graph.nodes:
        is_layer = any(
            name in from_weights and role_of(part, at) is Role.MATRIX
            for part in node.walk()
            if counts_lookups or not _is_lookup(part)
            for at, name in enumerate(part.inputs)
        )
        if is_layer or reached.intersection(node.reads):
            reached.update(from_rows.intersection(node.outputs))
    return reached


def _rows_to_their_axis(name: str, layout: BatchLayout) -> Node:
    """Make the node that moves a cached value's rows from the first axis to where the graph has them."""
    order = list(range(1, len(layout.row_shape) + 1))
    order.insert(layout.axis or 0, 0)
    return Node("Transpose", [input_name(name, layout)], [name], 13, attributes={"perm": order})
