"""Recognises a softmax, a log-softmax or a sigmoid that a graph spells out in plain arithmetic."""

from dataclasses import replace

from onnxfit.graph.ir import Node, Program

_BROADCASTING = ("Identity", "Cast", "Reshape", "Unsqueeze", "Expand", "Tile")
_LARGEST_EPSILON = 1e-4


def normalised(program: Program, name: str) -> str | None:
    """The `x` of a value that is `x / sum(x)`."""
    node = program.producers.get(name)
    if node and node.op_type == "Normalizer":
        return node.inputs[0] if node.attributes.get("norm") == "L1" else None
    for numerator, denominator in _quotients(program, name):
        parts, total = unguarded(program, numerator), _maker(program, unguarded(program, denominator), "ReduceSum")
        if total and _same(program, parts, program.origin(total.inputs[0], ("Identity", "Abs"))):
            return parts
    return None


def log_normalised(program: Program, name: str) -> str | None:
    """The `x` of a value that is `x - log(sum(exp(x)))`."""
    node = program.producers.get(name)
    if node is None or node.op_type != "Sub":
        return None
    scores, total = node.inputs
    if _same(program, _exponent_in_log_sum(program, total) or "", scores):
        return scores
    # The stable form: m + log(sum(exp(x - m))).
    for shift, rest in _operands(program, program.origin(total, _BROADCASTING), "Add"):
        shifted = _maker(program, _exponent_in_log_sum(program, rest) or "", "Sub")
        if shifted and _same(program, shifted.inputs[0], scores):
            added, taken = (program.origin(each, _BROADCASTING) for each in (shift, shifted.inputs[1]))
            if _same(program, added, taken):
                return scores
    return None


def sigmoid_exponent(program: Program, name: str) -> tuple[str, bool] | None:
    """The `x` of a value that is `exp(x) / (1 + exp(x))` or `1 / (1 + exp(x))`, and whether it is the latter."""
    quotients = [("", inverted)] if (inverted := _inverted(program, name)) else _quotients(program, name)
    for numerator, denominator in quotients:
        for one, power in _operands(program, denominator, "Add"):
            exponential = program.producers.get(program.origin(power))
            if exponential is None or exponential.op_type != "Exp" or program.number(one) != 1:
                continue
            if not numerator or _same(program, numerator, power):
                return exponential.inputs[0], not numerator
    return None


def with_whole_sigmoids(program: Program) -> Program:
    """Each spelt-out sigmoid as the operator. Once its Exp overflows, the value is right, but the gradient NaN."""
    nodes = []
    for node in program.graph.nodes:
        if not node.outputs or (spelt := sigmoid_exponent(program, node.outputs[0])) is None:
            nodes.append(node)
            continue
        exponent, is_negated = spelt
        logits = f"{node.outputs[0]}::exponent"
        nodes.append(Node("Neg" if is_negated else "Identity", [exponent], [logits], 13))
        nodes.append(Node("Sigmoid", [logits], node.outputs, 13, name=node.name))
    return Program(replace(program.graph, nodes=nodes), program.stored)


def unguarded(program: Program, name: str) -> str:
    """The value before the step that keeps it from being zero, if there is one."""
    node = program.producers.get(program.origin(name, _BROADCASTING))
    if node and node.op_type == "Clip":
        low, high = clip_bounds(program, node)
        return node.inputs[0] if 0 <= low <= _LARGEST_EPSILON and high >= 1 - _LARGEST_EPSILON else name
    for value, guard in _operands(program, node.outputs[0] if node else "", "Add", "Max"):
        epsilon = program.number(guard)
        is_tiny = epsilon is not None and 0 <= epsilon <= _LARGEST_EPSILON
        # scikit-learn adds a flag that is set only where the sum is zero.
        flag = program.producers.get(program.origin(guard, ("Cast", "Mul")))
        if is_tiny or (flag and flag.op_type == "Not"):
            return value
    return name


def clip_bounds(program: Program, node: Node) -> tuple[float, float]:
    """Infinite where a Clip node has no bound, or computes it."""
    given = [program.number(name) for name in (*node.inputs[1:], "", "")]
    low, high = node.attributes.get("min", given[0]), node.attributes.get("max", given[1])
    return -float("inf") if low is None else low, float("inf") if high is None else high


def _exponent_in_log_sum(program: Program, name: str) -> str | None:
    """The `x` of a value that is `log(sum(exp(x)))`."""
    if whole := _maker(program, name, "ReduceLogSumExp"):
        return whole.inputs[0]
    total = _maker(program, name, "ReduceLogSum")
    if logarithm := _maker(program, name, "Log"):
        total = _maker(program, unguarded(program, logarithm.inputs[0]), "ReduceSum")
    exponential = _maker(program, total.inputs[0], "Exp") if total else None
    return exponential.inputs[0] if exponential else None


def _quotients(program: Program, name: str) -> list[tuple[str, str]]:
    """The ways to read a value as a numerator and a denominator."""
    node = program.producers.get(name)
    if node and node.op_type == "Div":
        return [(node.inputs[0], node.inputs[1])]
    products = _operands(program, name, "Mul")
    return [(first, inverted) for first, second in products if (inverted := _inverted(program, second))]


def _inverted(program: Program, name: str) -> str | None:
    """The `x` of a value that is `1 / x`."""
    node = program.producers.get(name)
    if node and node.op_type == "Div" and program.number(node.inputs[0]) == 1:
        return node.inputs[1]
    if node and (node.op_type == "Reciprocal" or (node.op_type == "Pow" and program.number(node.inputs[1]) == -1)):
        return node.inputs[0]
    return None


def _operands(program: Program, name: str, *op_types: str) -> list[tuple[str, str]]:
    """The two inputs of a commutative node, in both orders."""
    node = program.producers.get(name)
    if node is None or node.op_type not in op_types or len(node.inputs) != 2:
        return []
    first, second = node.inputs
    return [(first, second), (second, first)]


def _maker(program: Program, name: str, op_type: str) -> Node | None:
    node = program.producers.get(program.origin(name, _BROADCASTING))
    return node if node and node.op_type == op_type else None


def _same(program: Program, first: str, second: str, depth: int = 4) -> bool:
    """Whether two values are one. An exporter writes an expression again each time that the source repeats it."""
    first, second = program.origin(first), program.origin(second)
    if first == second or (program.number(first) is not None and program.number(first) == program.number(second)):
        return True
    one, other = program.producers.get(first), program.producers.get(second)
    if not depth or one is None or other is None or len(one.outputs) != 1 or len(one.inputs) != len(other.inputs):
        return False
    alike = one.op_type == other.op_type and one.attribute_protos == other.attribute_protos
    return alike and all(_same(program, a, b, depth - 1) for a, b in zip(one.inputs, other.inputs, strict=True))
