"""Adds LoRA's factors to the graph, as nodes beside each layer. The job then trains them as any other weights."""

import math
from collections.abc import Mapping

import numpy as np
from onnx import NodeProto, helper

from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.ir import Node
from onnxfit.graph.quantised.rounding import WITHOUT_BIAS
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.weights import Weight
from onnxfit.planning.head.editing import GraphEditor
from onnxfit.random_streams import Stream, generator
from onnxfit.spec import Lora


def add_adapters(
    whole: OnnxFile, model: OnnxFile, matrices: Mapping[str, Weight], lora: Lora, seed: int
) -> dict[str, str]:
    """Edit `whole`, a copy of `model`, so that each layer adds `scale * (x @ down) @ up`.

    Returns, for each factor, its matrix.
    """
    editor, random = GraphEditor(whole.proto), generator(seed, Stream.LORA_WEIGHTS)
    makers = {name: node for node in whole.proto.graph.node for name in node.output}
    factors: dict[str, str] = {}
    for name, weight in matrices.items():
        stored = weight.stored
        dtype = stored.scale.values.dtype if isinstance(stored, StoredQuantised) else stored.dtype
        for layer in (use.node for use in weight.uses):
            _require_a_dense_layer(name, weight, layer, makers)
            inputs, outputs = stored.shape[::-1] if layer.attributes.get("transB") else stored.shape
            down = random.uniform(-1, 1, (inputs, lora.rank)) / math.sqrt(inputs)
            own = [
                editor.store(f"{name}.lora_down", down.astype(dtype)),
                editor.store(f"{name}.lora_up", np.zeros((lora.rank, outputs), dtype)),
            ]
            factors |= dict.fromkeys(own, name)
            scale = editor.store(f"{name}.lora_scale", np.array(lora.alpha / lora.rank, dtype))
            maker = makers[_result_of(layer)]
            _add_branch(editor, maker, _float_input(editor, model, layer, maker), own, scale)
    editor.sort()
    return factors


def _result_of(layer: Node) -> str:
    """Name the file's value that the update is added to. Some operators add their bias to the product themselves."""
    return layer.outputs[0].removesuffix(WITHOUT_BIAS)


def _require_a_dense_layer(name: str, weight: Weight, layer: Node, makers: Mapping[str, NodeProto]) -> None:
    is_dense = layer.kind in ("MatMul", "Gemm") and layer.inputs[1] == name and len(weight.stored.shape) == 2
    if not is_dense or layer.attributes.get("transA"):
        reason = "that is no plain product with the matrix"
    elif _result_of(layer) not in makers:
        reason = "its result is in integers, or inside a subgraph or a function"
    else:
        return
    raise InvalidSpec(
        f"LoRA cannot be added as nodes beside {layer.label}, since {reason}. Leave {name!r} out of `lora.match`, or "
        "leave `lora.merge` true."
    )


def _float_input(editor: GraphEditor, model: OnnxFile, layer: Node, maker: NodeProto) -> str:
    """Name the layer's input as floats in the file, where an integer product takes it as levels."""
    name = layer.inputs[0]
    if name not in model.float_form.definitions:
        return name
    *earlier, dequantising = model.float_form.definitions[name]
    if earlier:  # the operator quantises its input itself
        return maker.input[0]
    node = dequantising.to_proto()
    node.output[0] = editor.unused(f"{node.input[0]}_dequantised")
    editor.graph.node.append(node)
    return node.output[0]


def _add_branch(editor: GraphEditor, maker: NodeProto, x: str, factors: list[str], scale: str) -> None:
    result, prefix = maker.output[0], factors[0].replace(".lora_down", ".lora")
    frozen, narrow, scaled, update = (f"{prefix}_{part}" for part in ("frozen", "narrow", "scaled", "update"))
    maker.output[0] = frozen
    editor.graph.node.extend(
        [
            helper.make_node("MatMul", [x, factors[0]], [narrow]),
            helper.make_node("Mul", [narrow, scale], [scaled]),
            helper.make_node("MatMul", [scaled, factors[1]], [update]),
            helper.make_node("Add", [frozen, update], [result]),
        ]
    )
