"""Follows an output of labels back to the scores that decide them."""

from dataclasses import dataclass, replace
from typing import Any

from onnxfit.graph.interface import Label
from onnxfit.graph.ir import Node, Program, once_per_program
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
    threshold: str | None = (
        None  # the value that the scores are compared with, unless it is 0, noise or a probability's cut-off
    )
    is_sampled: bool = False
    renamings: tuple[Node, ...] = ()  # the nodes that turn the position into the label

    def labels(self, program: Program, count: int | None = None) -> list[Label] | None:
        """Return the label that the output gives for each class, or None if that is only the class's position.

        `count` is the number of classes, which is needed where no table shows it.
        """
        lists = (each for name, each in self.node.attributes.items() if name.startswith("classlabels_") and each)
        own = next(lists, None)
        if not self.renamings:
            return own and list(own)
        table = _table(program, self.renamings[0])
        positions = range(2 if self.axis is None else count or len(table or ()))
        labels = own or positions
        for node in self.renamings:
            labels = [_renamed(program, node, label) for label in labels]
        return list(labels) if labels and None not in labels else None


def decisions_behind(program: Program, name: str, depth: int = 0) -> list[Decision]:
    """Return the decisions that make a value: one for a label, one for each branch of a policy, and otherwise none."""
    node = program.producers.get(name)
    if node is None or not node.inputs or depth == _DEEPEST:
        return []
    if decision := _decision_at(program, node, name):
        return [decision]
    if node.op_type == "Concat":
        parts = [decisions_behind(program, each, depth + 1) for each in node.inputs]
        joined = [decision for part in parts for decision in part]
        are_of_one_kind = len({decision.axis is None for decision in joined}) == 1
        return joined if all(parts) and are_of_one_kind else []
    if node.op_type == "Where" and _is_a_coin(program, node.inputs[0]):  # an epsilon-greedy policy
        options = [decisions for each in node.inputs[1:] if (decisions := decisions_behind(program, each, depth + 1))]
        if len(options) == 1:
            return [replace(each, is_sampled=True) for each in options[0]]
    if source := _renaming_source(program, node):
        decisions = decisions_behind(program, source, depth + 1)
        return [replace(each, renamings=(*each.renamings, node)) for each in decisions]
    swaps_rows = node.op_type == "Transpose" and len(node.attributes.get("perm", ())) == 2
    if swaps_rows or node.op_type in _KEEPING_LABELS:
        return decisions_behind(program, node.inputs[0], depth + 1)
    return []


def decision_behind(program: Program, name: str) -> Decision | None:
    """Return the decision that makes a label, or None unless there is exactly one."""
    decisions = decisions_behind(program, name)
    return decisions[0] if len(decisions) == 1 else None


def labels_of(program: Program, scores: str) -> dict[str, Decision]:
    """Return the outputs that are labels of these scores, or of the same ones before or after an activation."""
    source = ranking_source(program, scores)
    labels = {}
    for output, decision in _decided_outputs(program).items():
        if decision.is_reversed or decision.threshold:
            continue
        if decision.node.op_type.endswith("Classifier"):  # exporters pick from its scores, or negate them
            is_same = decision.node in program.graph.pruned([scores]).nodes and not decisions_behind(program, scores)
        else:
            is_same = ranking_source(program, decision.scores) == source
        if is_same:
            labels[output] = decision
    return labels


@once_per_program
def _decided_outputs(program: Program) -> dict[str, Decision]:
    return {name: decision for name in program.graph.outputs if (decision := decision_behind(program, name))}


def ranking_source(program: Program, name: str) -> str:
    """Return the earliest value that ranks the classes as this one does, or as the scores of this label do."""
    if decision := decision_behind(program, name):
        name = decision.scores
    while (node := program.producers.get(name)) and (earlier := _same_order(program, node)):
        name = earlier
    return name


def _same_order(program: Program, node: Node) -> str | None:
    """Return the node's input, if the node keeps the classes in the same rank order."""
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
            if node.outputs[-1] in ("", name):  # it gives no scores
                return None
            return Decision(node, node.outputs[-1], 1)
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
    scores, other = node.inputs
    is_reversed = node.op_type.startswith("Less")
    noise = noise_means(program)
    if scores in noise or program.is_constant(scores):
        scores, other = other, scores
        is_reversed = not is_reversed
    # Where to cut a probability is the caller's choice, and the probability should stay true whatever that is.
    cuts_a_probability = _is_probability(program, scores) and program.is_constant(other)
    is_natural = other in noise or program.number(other) == 0 or cuts_a_probability
    threshold = None if is_natural else other
    return Decision(node, scores, None, is_reversed, threshold, is_sampled=other in noise)


def _is_a_coin(program: Program, name: str) -> bool:
    """Whether the value is a coin flip: a comparison of noise with a number that is stored or fed."""
    node = program.producers.get(program.origin(name, _RESHAPING))
    if node is None or node.op_type not in _COMPARISONS:
        return False
    others = set(node.inputs) - noise_means(program).keys()
    return len(others) == 1 and program.origin(others.pop(), _RESHAPING) not in program.producers


def _is_probability(program: Program, name: str) -> bool:
    return activation_of(program, name) not in (None, "log_softmax")


def _renaming_source(program: Program, node: Node) -> str | None:
    """If the node maps labels to other labels, return the input that has them."""
    if node.op_type in ("Gather", "ArrayFeatureExtractor"):
        return node.inputs[1] if _table(program, node) else None
    if node.op_type in ("LabelEncoder", "CategoryMapper"):
        return node.inputs[0] if _table(program, node) else None
    others = [name for name in node.inputs if _label(program.number(name)) is None]
    if node.op_type in ("Add", "Mul") or (node.op_type in ("Not", "Where", "Sub") and others == node.inputs[:1]):
        return others[0] if len(others) == 1 else None
    return None


def _renamed(program: Program, node: Node, label: Any) -> Any:
    """Return what the node maps this label to, or None if that is unknown."""
    if table := _table(program, node):
        return table.get(label)
    constants = [each for name in node.inputs if (each := _label(program.number(name))) is not None]
    if node.op_type == "Where":
        return constants[0 if label else 1]
    if not isinstance(label, int):
        return None
    if node.op_type == "Not":
        return 1 - label
    if node.op_type == "Sign":
        return 2 * label - 1
    number = int(constants[0])
    return {"Add": label + number, "Sub": label - number, "Mul": label * number}[node.op_type]


def _table(program: Program, node: Node) -> dict[Any, Label] | None:
    """Return a lookup node's table, if all its values are labels."""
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
    """Return text or a whole number as a label, and None for anything else."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    if isinstance(value, int):
        return int(value)
    return value if isinstance(value, str) else None
