"""Recognises a softmax, a log-softmax or a sigmoid that a graph spells out in plain arithmetic."""

from dataclasses import replace

from onnxfit.graph.ir import Node, Program

_BROADCASTING = ("Identity", "Cast", "Reshape", "Unsqueeze", "Expand", "Tile")
_LARGEST_EPSILON = 1e-4


def normalised(program: Program, name: str) -> str | None:
    """If the value is `x / sum(x)`, return `x`."""
    node = program.producers.get(name)
    if node and node.op_type == "Normalizer":
        return node.inputs[0] if node.attributes.get("norm") == "L1" else None
    for numerator, denominator in _quotients(program, name):
        parts = unguarded(program, numerator)
        total = _producer(program, unguarded(program, denominator), "ReduceSum")
        if total and _same(program, parts, program.origin(total.inputs[0], ("Identity", "Abs"))):
            return parts
    return None


def log_normalised(program: Program, name: str) -> str | None:
    """If the value is `x - log(sum(exp(x)))`, return `x`."""
    node = program.producers.get(name)
    if node is None or node.op_type != "Sub":
        return None
    scores, total = node.inputs
    if _same(program, _exponent_in_log_sum(program, total) or "", scores):
        return scores
    # The stable form: m + log(sum(exp(x - m))).
    for shift, rest in _operands(program, program.origin(total, _BROADCASTING), "Add"):
        shifted = _producer(program, _exponent_in_log_sum(program, rest) or "", "Sub")
        if shifted and _same(program, shifted.inputs[0], scores):
            added, taken = (program.origin(each, _BROADCASTING) for each in (shift, shifted.inputs[1]))
            if _same(program, added, taken):
                return scores
    return None


def sigmoid_exponent(program: Program, name: str) -> tuple[str, bool] | None:
    """If the value is `exp(x) / (1 + exp(x))` or `1 / (1 + exp(x))`, return `x` and whether it is the latter."""
    inverted = _inverted(program, name)
    quotients = [("", inverted)] if inverted else _quotients(program, name)  # "" stands for a numerator of 1
    for numerator, denominator in quotients:
        for one, power in _operands(program, denominator, "Add"):
            exponential = program.producers.get(program.origin(power))
            if exponential is None or exponential.op_type != "Exp" or program.number(one) != 1:
                continue
            if not numerator or _same(program, numerator, power):
                return exponential.inputs[0], not numerator
    return None


def with_whole_sigmoids(program: Program) -> Program:
    """Return the program with a Sigmoid node for each decomposed sigmoid.

    Once the Exp of a decomposed one overflows, its value is still right, but its gradient is NaN.
    """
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
    """Return the value before the Clip, Add or Max that keeps it from being zero, or the value itself."""
    node = program.producers.get(program.origin(name, _BROADCASTING))
    if node and node.op_type == "Clip":
        low, high = clip_bounds(program, node)
        is_guard = 0 <= low <= _LARGEST_EPSILON and high >= 1 - _LARGEST_EPSILON
        return node.inputs[0] if is_guard else name
    for value, guard in _operands(program, node.outputs[0] if node else "", "Add", "Max"):
        epsilon = program.number(guard)
        is_tiny = epsilon is not None and 0 <= epsilon <= _LARGEST_EPSILON
        # scikit-learn adds a flag that is set only where the sum is zero.
        flag = program.producers.get(program.origin(guard, ("Cast", "Mul")))
        if is_tiny or (flag and flag.op_type == "Not"):
            return value
    return name


def clip_bounds(program: Program, node: Node) -> tuple[float, float]:
    """Return the lower and upper bounds of a Clip node. One that is missing or computed counts as infinite."""
    given = [program.number(name) for name in (*node.inputs[1:], "", "")]
    low = node.attributes.get("min", given[0])
    high = node.attributes.get("max", given[1])
    if low is None:
        low = -float("inf")
    if high is None:
        high = float("inf")
    return low, high


def _exponent_in_log_sum(program: Program, name: str) -> str | None:
    """If the value is `log(sum(exp(x)))`, return `x`."""
    if whole := _producer(program, name, "ReduceLogSumExp"):
        return whole.inputs[0]
    total = _producer(program, name, "ReduceLogSum")
    if logarithm := _producer(program, name, "Log"):
        total = _producer(program, unguarded(program, logarithm.inputs[0]), "ReduceSum")
    if total is None:
        return None
    exponential = _producer(program, total.inputs[0], "Exp")
    return exponential.inputs[0] if exponential else None


def _quotients(program: Program, name: str) -> list[tuple[str, str]]:
    """Return the ways to read a value as a numerator and a denominator."""
    node = program.producers.get(name)
    if node and node.op_type == "Div":
        return [(node.inputs[0], node.inputs[1])]
    products = _operands(program, name, "Mul")
    return [(first, inverted) for first, second in products if (inverted := _inverted(program, second))]


def _inverted(program: Program, name: str) -> str | None:
    """If the value is `1 / x`, return `x`."""
    node = program.producers.get(name)
    if node and node.op_type == "Div" and program.number(node.inputs[0]) == 1:
        return node.inputs[1]
    if node and (node.op_type == "Reciprocal" or (node.op_type == "Pow" and program.number(node.inputs[1]) == -1)):
        return node.inputs[0]
    return None


def _operands(program: Program, name: str, *op_types: str) -> list[tuple[str, str]]:
    """If one of these commutative operators computes the value, return its two inputs in both orders."""
    node = program.producers.get(name)
    if node is None or node.op_type not in op_types or len(node.inputs) != 2:
        return []
    first, second = node.inputs
    return [(first, second), (second, first)]


def _producer(program: Program, name: str, op_type: str) -> Node | None:
    node = program.producers.get(program.origin(name, _BROADCASTING))
    return node if node and node.op_type == op_type else None


def _same(program: Program, first: str, second: str, depth: int = 4) -> bool:
    """Whether two values are the same expression. An exporter writes one again each time that the source repeats it."""
    first, second = program.origin(first), program.origin(second)
    if first == second or (program.number(first) is not None and program.number(first) == program.number(second)):
        return True
    one, other = program.producers.get(first), program.producers.get(second)
    if not depth or one is None or other is None or len(one.outputs) != 1 or len(one.inputs) != len(other.inputs):
        return False
    alike = one.op_type == other.op_type and one.attribute_protos == other.attribute_protos
    return alike and all(_same(program, a, b, depth - 1) for a, b in zip(one.inputs, other.inputs, strict=True))
