"""Says why a quantised part of a model cannot train: once for each reason, however many nodes share it."""

from collections.abc import Iterable

from onnxfit.graph.ir import Node
from onnxfit.graph.quantised.float_form import FloatForm
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.roles import Role, is_quantised, role_of
from onnxfit.schemas.descriptions import Notice

# Without a reason of their own, these only serve another node, or are the model's integer input or output.
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
_SHARED = "a matrix whose levels another node reads with another scale, or as they are"
_UNSCALED = "integer products whose result is not simply multiplied by their operands' two scales"


def obstacles_in(form: FloatForm, nodes: Iterable[Node]) -> list[Notice]:
    """Describe those of these nodes that have no float form, or whose matrix cannot be written."""
    by_reason: dict[str, list[Node]] = {}
    for node in nodes:
        if reason := _reason(form, node):
            by_reason.setdefault(reason, []).append(node)
    return [Notice(code="quantised", detail=_detail(reason, alike)) for reason, alike in by_reason.items()]


def _reason(form: FloatForm, node: Node) -> str | None:
    if not is_quantised(node):
        stored = (
            form.program.stored.get(name) for at, name in enumerate(node.inputs) if role_of(node, at) is Role.MATRIX
        )
        return _SHARED if any(isinstance(each, StoredQuantised) and not each.writable for each in stored) else None
    if node.outputs[0] in form.refusals:
        return form.refusals[node.outputs[0]]
    if node.op_type in ("MatMulInteger", "ConvInteger"):
        return _UNSCALED
    return None if node.op_type in _CONVERSIONS else f"the operator {node.op_type}"


def _detail(reason: str, nodes: list[Node]) -> str:
    where = nodes[0].label
    if len(nodes) > 1:
        where += f", and {len(nodes) - 1} more like it"
    return f"onnxfit cannot train {reason}. That stops {where}. Quantise the model in another form, if you can."
