"""Follows an output of labels back to the scores that decide them."""

from dataclasses import dataclass, replace
from typing import Any

from onnxfit.graph.interface import Label
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.outputs.activation import activation_of
from onnxfit.graph.outputs.decomposed_activations import log_normalised, normalised, sigmoid_exponent, unguarded
from onnxfit.graph.outputs.noise import noise_means
from onnxfit.graph.outputs.ranges import range_of

_RESHAPING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_KEEPING_LABELS = (*_RESHAPING, "Slice", "Gather", "OneHot")
_KEEPING_ORDER = (*_RESHAPING, "Transpose", "ZipMap", "Softmax", "LogSoftmax", "Sigmoid", "Exp")
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_DEEPEST = 32


@dataclass(frozen=True)
class Decision:
    """A node that turns scores into a label: the best along an axis, or whether each passes a threshold."""

    node: Node
    scores: str
    axis: int | None  # of the classes; None for a threshold
    is_reversed: bool = False  # the lower score wins
    threshold: str | None = None  # the value that the scores are compared with, unless it is the natural one
    is_sampled: bool = False
    renamings: tuple[Node, ...] = ()  # the nodes that turn the position into the label

    def labels(self, program: Program, count: int | None = None) -> list[Label] | None:
        """What the output gives for each class, if that is more than its position. `count` is for lack of a table."""
        lists = (each for name, each in self.node.attributes.items() if name.startswith("classlabels_") and each)
        own = next(lists, None)
        if not self.renamings:
            return own and list(own)
        table = _table(program, self.renamings[0])
        labels = own or range(2 if self.axis is None else count or len(table or ()))
        for node in self.renamings:
            labels = [_renamed(program, node, label) for label in labels]
        return list(labels) if labels and None not in labels else None


def decisions_behind(program: Program, name: str, depth: int = 0) -> list[Decision]:
    """One for a label, several for a label of each branch of a policy, and none for any other value."""
    node = program.producers.get(name)
    if node is None or not node.inputs or depth == _DEEPEST:
        return []
    if decision := _decision_at(program, node, name):
        return [decision]
    if node.op_type == "Concat":
        parts = [decisions_behind(program, each, depth + 1) for each in node.inputs]
        found = [decision for part in parts for decision in part]
        return found if all(parts) and len({each.axis is None for each in found}) == 1 else []
    if node.op_type == "Where" and _is_a_coin(program, node.inputs[0]):  # an epsilon-greedy policy
        options = [found for each in node.inputs[1:] if (found := decisions_behind(program, each, depth + 1))]
        if len(options) == 1:
            return [replace(each, is_sampled=True) for each in options[0]]
    if source := _renaming_source(program, node):
        found = decisions_behind(program, source, depth + 1)
        return [replace(each, renamings=(*each.renamings, node)) for each in found]
    swaps_rows = node.op_type == "Transpose" and len(node.attributes.get("perm", ())) == 2
    return decisions_behind(program, node.inputs[0], depth + 1) if swaps_rows or node.op_type in _KEEPING_LABELS else []


def decision_behind(program: Program, name: str) -> Decision | None:
    """The one decision that makes a label."""
    found = decisions_behind(program, name)
    return found[0] if len(found) == 1 else None


def labels_of(program: Program, scores: str) -> dict[str, Decision]:
    """The outputs that are labels of these scores, or of the same ones before or after an activation."""
    source, found = ranking_source(program, scores), {}
    for output in program.graph.outputs:
        decision = decision_behind(program, output)
        if decision is None or decision.is_reversed or decision.threshold:
            continue
        if decision.node.op_type.endswith("Classifier"):  # exporters pick from its scores, or negate them
            is_same = decision.node in program.graph.pruned([scores]).nodes and not decisions_behind(program, scores)
        else:
            is_same = ranking_source(program, decision.scores) == source
        if is_same:
            found[output] = decision
    return found


def ranking_source(program: Program, name: str) -> str:
    """The earliest value that puts the classes in the same order as this one, or as the scores of this label."""
    if decision := decision_behind(program, name):
        name = decision.scores
    while (node := program.producers.get(name)) and (earlier := _same_order(program, node)):
        name = earlier
    return name


def _same_order(program: Program, node: Node) -> str | None:
    name = node.outputs[0]
    if node.op_type in _KEEPING_ORDER:
        return node.inputs[0]
    if node.op_type == "Log":
        return unguarded(program, node.inputs[0])
    if node.op_type in ("Mul", "Div") and (program.number(node.inputs[1]) or 0) > 0:
        return node.inputs[0]
    if node.op_type == "Sub" and (shift := program.producers.get(program.origin(node.inputs[1], _RESHAPING))):
        is_maximum = shift.op_type == "ReduceMax" and shift.inputs[0] == node.inputs[0]
        return node.inputs[0] if is_maximum else log_normalised(program, name)
    if (parts := normalised(program, name)) and range_of(program, parts).low >= 0:
        return parts
    exponent, is_negated = sigmoid_exponent(program, name) or (None, False)
    return None if is_negated else exponent


def _decision_at(program: Program, node: Node, name: str) -> Decision | None:
    scores, given = node.inputs[0], node.attributes
    match node.op_type:
        case "ArgMax" | "ArgMin":
            return Decision(node, scores, given.get("axis", 0), is_reversed=node.op_type == "ArgMin")
        case "TopK" if name != node.outputs[0]:
            return Decision(node, scores, given.get("axis", -1), is_reversed=not given.get("largest", 1))
        case "Hardmax":
            return Decision(node, scores, given.get("axis", -1 if node.opset >= 13 else 1))
        case "Multinomial":
            return Decision(node, scores, 1, is_sampled=True)
        case "LinearClassifier" | "SVMClassifier" | "TreeEnsembleClassifier" if name == node.outputs[0]:
            return Decision(node, node.outputs[-1], 1) if node.outputs[-1] not in ("", name) else None
        case "Bernoulli":
            return Decision(node, scores, None, is_sampled=True)
        case "Sign":
            return Decision(node, scores, None, renamings=(node,))
        case "Round" if _is_probability(program, scores):
            return Decision(node, scores, None)
        case "Binarizer" if not given.get("threshold") or _is_probability(program, scores):
            return Decision(node, scores, None)
    return _comparison(program, node) if node.op_type in _COMPARISONS else None


def _comparison(program: Program, node: Node) -> Decision:
    (scores, other), is_reversed, noise = node.inputs, node.op_type.startswith("Less"), noise_means(program)
    if scores in noise or program.is_constant(scores):
        scores, other, is_reversed = other, scores, not is_reversed
    # Where to cut a probability is the caller's choice, and the probability should stay true whatever that is.
    cuts_a_probability = _is_probability(program, scores) and program.is_constant(other)
    is_natural = other in noise or program.number(other) == 0 or cuts_a_probability
    return Decision(node, scores, None, is_reversed, None if is_natural else other, is_sampled=other in noise)


def _is_a_coin(program: Program, name: str) -> bool:
    """Whether it compares noise with a number that is stored or fed."""
    node = program.producers.get(program.origin(name, _RESHAPING))
    if node is None or node.op_type not in _COMPARISONS:
        return False
    others = set(node.inputs) - noise_means(program).keys()
    return len(others) == 1 and program.origin(others.pop(), _RESHAPING) not in program.producers


def _is_probability(program: Program, name: str) -> bool:
    return activation_of(program, name) not in (None, "log_softmax")


def _renaming_source(program: Program, node: Node) -> str | None:
    """The input whose labels the node replaces with others."""
    if node.op_type in ("Gather", "ArrayFeatureExtractor"):
        return node.inputs[1] if _table(program, node) else None
    if node.op_type in ("LabelEncoder", "CategoryMapper"):
        return node.inputs[0] if _table(program, node) else None
    others = [name for name in node.inputs if _label(program.number(name)) is None]
    if node.op_type in ("Add", "Mul") or (node.op_type in ("Not", "Where", "Sub") and others == node.inputs[:1]):
        return others[0] if len(others) == 1 else None
    return None


def _renamed(program: Program, node: Node, label: Any) -> Any:
    if table := _table(program, node):
        return table.get(label)
    constants = [each for name in node.inputs if (each := _label(program.number(name))) is not None]
    if node.op_type == "Where":
        return constants[0 if label else 1]
    if not isinstance(label, int):
        return None
    if node.op_type in ("Not", "Sign"):
        return 1 - label if node.op_type == "Not" else 2 * label - 1
    number = int(constants[0])
    return {"Add": label + number, "Sub": label - number, "Mul": label * number}[node.op_type]


def _table(program: Program, node: Node) -> dict[Any, Label] | None:
    """What a lookup gives for each key, if all are labels."""
    given = node.attributes
    if node.op_type in ("LabelEncoder", "CategoryMapper"):
        names = ("values_strings", "values_int64s", "values_floats", "cats_strings", "classes_strings")
        values: list[Any] = next((given[name] for name in names if given.get(name)), [])
        keys = given.get("keys_int64s") or given.get("cats_int64s") or range(len(values))
    elif node.op_type in ("Gather", "ArrayFeatureExtractor") and (stored := program.stored.get(node.inputs[0])):
        is_a_list = sum(size > 1 for size in stored.shape) == 1
        values = stored.read().reshape(-1).tolist() if is_a_list else []
        keys = range(len(values))
    else:
        return None
    table = {key: label for key, value in zip(keys, values, strict=False) if (label := _label(value)) is not None}
    return table if len(table) == len(values) else None


def _label(value: Any) -> Label | None:
    """Text or a whole number as it is. None for anything else."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return int(value) if isinstance(value, int) else value if isinstance(value, str) else None
