"""Says why a quantised part of a model cannot train: once for each reason, however many nodes share it."""

from collections.abc import Iterable

from onnxfit.graph.ir import Node
from onnxfit.graph.quantised.float_form import FloatForm
from onnxfit.graph.roles import is_quantised
from onnxfit.schemas.descriptions import Notice

# Without a reason of their own, these only serve another node, or are the model's integer input or output.
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
_UNSCALED = "integer products whose result is not simply multiplied by their operands' two scales"


def obstacles(form: FloatForm, nodes: Iterable[Node]) -> list[Notice]:
    """Describe those of these nodes that have no float form."""
    by_reason: dict[str, list[Node]] = {}
    for node in filter(is_quantised, nodes):
        reason = form.refusals.get(node.outputs[0])
        if reason is None and node.op_type in ("MatMulInteger", "ConvInteger"):
            reason = _UNSCALED
        elif reason is None and node.op_type not in _CONVERSIONS:
            reason = f"the operator {node.kind}"
        if reason:
            by_reason.setdefault(reason, []).append(node)
    return [Notice(code="quantised", detail=_detail(reason, alike)) for reason, alike in by_reason.items()]


def _detail(reason: str, nodes: list[Node]) -> str:
    where = nodes[0].label
    if len(nodes) > 1:
        where += f", and {len(nodes) - 1} more like it"
    return f"onnxfit cannot train {reason}. That stops {where}. Quantise the model in another form, if you can."
