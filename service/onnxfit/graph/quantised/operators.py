"""The float form of each quantised operator. A function here raises `UnknownForm` for a node that has none."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from onnxfit.graph.ir import MICROSOFT, SHAPE_READERS, Node
from onnxfit.graph.quantised.grids import UnknownForm
from onnxfit.graph.quantised.operands import Operands
from onnxfit.graph.quantised.quantisers import Quantiser, Slot
from onnxfit.graph.quantised.rounding import WITHOUT_BIAS
from onnxfit.graph.quantised.tensors import Packing
from onnxfit.graph.stored import FLOAT_TYPES

Translation = Callable[[Operands, Node], None]


def translate(operands: Operands, node: Node) -> None:
    """Add a node's float form, which for an ordinary node is the node itself."""
    translation = _TRANSLATIONS.get(node.op_type) if node.domain in ("", MICROSOFT) else None
    if translation:
        translation(operands, node)
    else:
        operands.nodes.append(node)


def _triple(operands: Operands, node: Node, first: int, *axes: int) -> str:
    """Return the real value of an input that is followed by its scale and its zero point."""
    return operands.real(Slot(node, first), Quantiser.of(node, first + 1, first + 2, *axes))


def _attributes(node: Node, *dropped: str) -> dict[str, Any]:
    """Return the attributes that the float operator has too."""
    if node.attributes.get("channels_last"):
        raise UnknownForm("integer operators that onnxruntime has laid out for one machine, with their channels last")
    return {name: value for name, value in node.attributes.items() if name not in ("channels_last", *dropped)}


def _quantize(operands: Operands, node: Node) -> None:
    dtype = helper.tensor_dtype_to_np_dtype(node.attributes.get("output_dtype") or TensorProto.UINT8)
    operands.quantise(node, Quantiser.of(node, 1, 2, node.attributes.get("axis", 1)), dtype)
    operands.nodes.append(node)


def _dequantize(operands: Operands, node: Node) -> None:
    real = _triple(operands, node, 0, node.attributes.get("axis", 1))
    operands.add(replace(node, name=""), "Identity", [real], node.outputs)


def _quantize_dynamically(operands: Operands, node: Node) -> None:
    operands.quantise_dynamically(node)
    operands.nodes.append(node)


def _on_real_numbers(operands: Operands, node: Node) -> None:
    """Translate a node whose result is the same for levels as for the numbers behind them."""
    real = operands.real_as_made(node.inputs[0])
    operands.nodes.append(replace(node, inputs=[real]) if real else node)


def _qlinear(kind: str, count: int, operands: Operands, node: Node) -> None:
    """Translate an operator that takes `count` quantised values, and then its result's scale and zero point."""
    inputs = [_triple(operands, node, 3 * place, -1 if place else -2) for place in range(count)]
    result = Quantiser.of(node, 3 * count, 3 * count + 1)
    added = operands.add_quantised(node, kind, inputs, result, **_attributes(node, "opset"))
    added.opset = node.attributes.get("opset", added.opset)  # a Softmax's meaning depends on it


def _qlinear_conv(operands: Operands, node: Node) -> None:
    attributes = _attributes(node)
    inputs = [_triple(operands, node, 0), _triple(operands, node, 3, 0)]
    bias = operands.catalogue.integer_bias(Slot(node, 8), Quantiser.of(node, 1, 2), Quantiser.of(node, 4, 5))
    operands.add_quantised(node, "Conv", [*inputs, *filter(None, [bias])], Quantiser.of(node, 6, 7), **attributes)


def _qgemm(operands: Operands, node: Node) -> None:
    inputs = [_triple(operands, node, 0), _triple(operands, node, 3, 0 if node.attributes.get("transB") else 1)]
    bias = operands.catalogue.integer_bias(Slot(node, 6), Quantiser.of(node, 1, 2), Quantiser.of(node, 4, 5))
    inputs += filter(None, [bias])
    attributes = node.attributes | {"beta": node.attributes.get("alpha", 1.0)}  # its bias is added before that factor
    if Slot(node, 7).value:
        operands.add_quantised(node, "Gemm", inputs, Quantiser.of(node, 7, 8), **attributes)
    else:
        operands.add(node, "Gemm", inputs, node.outputs, **attributes)


def _qlinear_concat(operands: Operands, node: Node) -> None:
    inputs = [_triple(operands, node, first) for first in range(2, len(node.inputs), 3)]
    operands.add_quantised(node, "Concat", inputs, Quantiser.of(node, 0, 1), **node.attributes)


def _qlinear_where(operands: Operands, node: Node) -> None:
    inputs = [node.inputs[0], _triple(operands, node, 1), _triple(operands, node, 4)]
    operands.add_quantised(node, "Where", inputs, Quantiser.of(node, 7, 8))


def _scaled_integer_product(operands: Operands, node: Node) -> None:
    """Translate the Mul that ends `Cast(MatMulInteger(a, b)) * (scale of a * scale of b)`, or the same for a Conv."""
    producers = operands.program.producers
    makers = [producers.get(name) for name in node.inputs]
    cast = next((each for each in makers if each and each.op_type == "Cast"), None)
    product = cast and producers.get(cast.inputs[0])
    if not (cast and product and product.op_type in ("MatMulInteger", "ConvInteger")):
        operands.nodes.append(node)
        return
    scales = makers[1 - makers.index(cast)]
    if scales is None or scales.op_type != "Mul" or cast.attributes["to"] not in FLOAT_TYPES:
        operands.nodes.append(node)
        return
    is_conv = product.op_type == "ConvInteger"
    first = int(_is_the_scale_of(operands, scales.inputs[1], product.inputs[0]))
    of_a = Quantiser(Slot(scales, first), Slot(product, 2), (-2,))
    of_b = Quantiser(Slot(scales, 1 - first), Slot(product, 3), (0 if is_conv else -1,))
    inputs = [operands.real(Slot(product, 0), of_a), operands.real(Slot(product, 1), of_b)]
    operands.add(product, "Conv" if is_conv else "MatMul", inputs, node.outputs, **product.attributes)


def _is_the_scale_of(operands: Operands, scale: str, integers: str) -> bool:
    maker = operands.program.producers.get(integers)
    return maker is not None and scale in (*maker.outputs[1:2], *maker.inputs[1:2])


def _dense(operands: Operands, node: Node, x: str, matrix: str, bias: str) -> None:
    if not bias:
        operands.add(node, "MatMul", [x, matrix], node.outputs)
        return
    product = operands.catalogue.unused(node.outputs[0] + WITHOUT_BIAS)
    operands.add(node, "MatMul", [x, matrix], [product])
    operands.add(node, "Add", [product, bias], node.outputs)
    without_bias = [name if name != bias else "" for name in node.inputs]
    operands.definitions[product] = [replace(node, name="", inputs=without_bias, outputs=[product])]


def _dynamic_quantize_matmul(operands: Operands, node: Node) -> None:
    matrix = _triple(operands, node, 1, -1)
    _dense(operands, node, operands.rounded_dynamically(node), matrix, Slot(node, 4).value)


def _matmul_integer_to_float(operands: Operands, node: Node) -> None:
    x = operands.real(Slot(node, 0), Quantiser.of(node, 2, 4, -2))
    _dense(operands, node, x, operands.real(Slot(node, 1), Quantiser.of(node, 3, 5, -1)), Slot(node, 6).value)


def _matmul_n_bits(operands: Operands, node: Node) -> None:
    settings = node.attributes
    if Slot(node, 4).value:
        raise UnknownForm("MatMulNBits with `g_idx`, whose blocks are not runs of rows")
    if settings.get("weight_prepacked") or settings.get("bits", 4) not in (2, 4, 8):
        raise UnknownForm("MatMulNBits that is packed for one machine, or has other than 2, 4 or 8 bits")
    packing, shape = Packing(settings.get("bits", 4), transposed=True), (settings["K"], settings["N"])
    matrix = operands.catalogue.packed(Slot(node, 1), Quantiser.of(node, 2, 3, 0), shape, packing)
    _dense(operands, node, node.inputs[0], matrix, Slot(node, 5).value)


def _gather_block_quantized(operands: Operands, node: Node) -> None:
    settings, catalogue = node.attributes, operands.catalogue
    axis, block = settings.get("quantize_axis", 1), settings.get("block_size", 128)
    quantiser = Quantiser(Slot(node, 2), Slot(node, 3), (axis,), block)
    stored = operands.program.stored.get(operands.program.origin(node.inputs[0]))
    if stored and stored.dtype == np.uint8:
        packing = Packing(settings.get("bits", 4), transposed=False)
        shape = (*stored.shape[:-1], stored.shape[-1] * 8 // packing.bits)
        table = catalogue.packed(Slot(node, 0), quantiser, shape, packing)
    else:
        table = catalogue.plain(Slot(node, 0), quantiser)
    operands.add(node, "Gather", [table, node.inputs[1]], node.outputs, axis=settings.get("gather_axis", 0))


def _qattention(operands: Operands, node: Node) -> None:
    x = operands.real(Slot(node, 0), Quantiser.of(node, 3, 6))
    matrix = operands.real(Slot(node, 1), Quantiser.of(node, 4, 7, -1))
    inputs = [x, matrix, *(Slot(node, position).value for position in (2, 5, 8))]
    operands.add(node, f"{MICROSOFT}.Attention", inputs, node.outputs, **node.attributes)


def _qembed_layer_normalization(operands: Operands, node: Node) -> None:
    slots = [Slot(node, position) for position in range(2, 7)]
    reals = [
        slot.value and operands.real(slot, Quantiser.of(node, slot.position + 6, slot.position + 11)) for slot in slots
    ]
    inputs = [*node.inputs[:2], *reals, Slot(node, 7).value]
    operands.add(node, f"{MICROSOFT}.EmbedLayerNormalization", inputs, node.outputs, **node.attributes)


def _dynamic_quantize_lstm(operands: Operands, node: Node) -> None:
    """Translate it to an LSTM on rounded input. onnxruntime also rounds the state at each step, which is left out."""
    matrices = []
    for position, scale in ((1, 8), (2, 10)):
        stored = operands.program.stored.get(operands.program.origin(node.inputs[scale]))
        axes = (0, 2) if stored and len(stored.shape) == 2 else (0,)
        matrix = operands.real(Slot(node, position), Quantiser.of(node, scale, scale + 1, *axes))
        matrices.append(operands.catalogue.unused(f"{matrix}::transposed"))
        operands.add(node, "Transpose", [matrix], matrices[-1:], perm=[0, 2, 1])
    inputs = [operands.rounded_dynamically(node), *matrices, *node.inputs[3:8]]
    operands.add(node, "LSTM", inputs, node.outputs, **node.attributes)


_TRANSLATIONS: dict[str, Translation] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    **dict.fromkeys((*SHAPE_READERS, "ArgMax", "ArgMin"), _on_real_numbers),
    **{f"QLinear{kind}": partial(_qlinear, kind, 2) for kind in ("MatMul", "Add", "Mul")},
    **{f"QLinear{kind}": partial(_qlinear, kind, 1) for kind in ("Sigmoid", "LeakyRelu", "Softmax", "ReduceMean")},
    **{f"QLinear{kind}": partial(_qlinear, kind, 1) for kind in ("AveragePool", "GlobalAveragePool")},
    "QLinearConv": _qlinear_conv,
    "QLinearConcat": _qlinear_concat,
    "QLinearWhere": _qlinear_where,
    "QGemm": _qgemm,
    "Mul": _scaled_integer_product,
    "DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "MatMulIntegerToFloat": _matmul_integer_to_float,
    "MatMulNBits": _matmul_n_bits,
    "GatherBlockQuantized": _gather_block_quantized,
    "QAttention": _qattention,
    "QEmbedLayerNormalization": _qembed_layer_normalization,
    "DynamicQuantizeLSTM": _dynamic_quantize_lstm,
}
