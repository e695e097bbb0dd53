"""Turns a traced function into an ONNX model, by torch's exporter."""

import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from itertools import count

import onnx
import torch
from onnx import ModelProto
from onnxscript import ir, optimizer
from torch import Tensor, fx

from onnxfit.errors import first_line
from onnxfit.export.refusal import NotExportable
from onnxfit.export.tracer import ORIGIN

OPSET, IR_VERSION = 20, 10


def to_onnx(
    graph: fx.GraphModule,
    arguments: Sequence[Tensor],
    with_rows: Collection[int],
    inputs: Sequence[str],
    outputs: Sequence[str],
    reserved: Iterable[str] = (),
) -> ModelProto:
    """No value inside gets one of the `reserved` names. The inputs and outputs are left for the caller to declare."""
    shapes = tuple({0: torch.export.Dim.AUTO} if at in with_rows else None for at in range(len(arguments)))
    try:
        with warnings.catch_warnings(action="ignore"):
            exported = torch.export.export(graph, tuple(arguments), dynamic_shapes=shapes, strict=False)
            # The exporter's optimiser takes `x + 1e-8` for `x`, and so would drop an epsilon.
            program = torch.onnx.export(exported, opset_version=OPSET, optimize=False, verbose=False)
    except MemoryError:
        raise
    except Exception as error:
        raise NotExportable(_reason(error, graph)) from error
    assert program is not None
    model = program.model
    optimizer.inline(model)
    optimizer.fold_constants(model)
    optimizer.remove_unused_nodes(model)
    _name_values(model, inputs, {*inputs, *outputs, *reserved})
    proto = ir.to_proto(model)
    for made, name in zip(proto.graph.output, outputs, strict=True):
        proto.graph.node.append(onnx.helper.make_node("Identity", [made.name], [name]))
    for field in ("input", "output", "value_info", "metadata_props"):
        proto.graph.ClearField(field)
    del proto.opset_import[:]
    proto.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    proto.ir_version = IR_VERSION
    return proto


def _name_values(model: ir.Model, inputs: Sequence[str], taken: set[str]) -> None:
    """torch's names might clash with the model's. Its notes on each node hold paths of this machine."""
    in_use = {*taken, *model.graph.initializers}
    fresh = (name for number in count() if (name := f"value_{number}") not in in_use)
    for value in list(model.graph.initializers.values()):
        value.name = next(fresh)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            value.name = next(fresh)
    for value, name in zip(model.graph.inputs, inputs, strict=True):
        value.name = name


def _reason(error: BaseException, graph: fx.GraphModule) -> str:
    """The exporter names the operator only in the text of its errors, the innermost of which says most."""
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    for each in reversed(chain):
        if found := re.search(r"\b(?:aten|prims)\.\w+", str(each)):
            name = found.group()
            origins = (node.meta.get(ORIGIN) for node in graph.graph.nodes if str(node.target).startswith(f"{name}."))
            origin = next(filter(None, origins), None)
            return f"torch's exporter cannot write the operator {name}" + (f", which {origin} needs" if origin else "")
    return f"torch's exporter failed: {first_line(chain[-1])}"
