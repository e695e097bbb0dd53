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
    """Convert a traced graph to ONNX. The caller must declare the model's inputs and outputs.

    `with_rows` are the positions of the arguments whose first axis is the batch. No value inside the model gets one of
    the `reserved` names.
    """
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
    """Rename all values, as torch's names might clash with the model's. Drop its notes, which hold local paths."""
    in_use = {*taken, *model.graph.initializers}
    candidates = (f"value_{number}" for number in count())
    fresh = (name for name in candidates if name not in in_use)
    for value in list(model.graph.initializers.values()):
        value.name = next(fresh)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            value.name = next(fresh)
    for value, name in zip(model.graph.inputs, inputs, strict=True):
        value.name = name


def _reason(error: BaseException, graph: fx.GraphModule) -> str:
    """Explain a failure of the exporter, which names the operator only in the text of its chain of errors."""
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    for link in reversed(chain):  # the innermost says most
        if match := re.search(r"\b(?:aten|prims)\.\w+", str(link)):
            name = match.group()
            origins = (node.meta.get(ORIGIN) for node in graph.graph.nodes if str(node.target).startswith(f"{name}."))
            reason = f"torch's exporter cannot write the operator {name}"
            if origin := next(filter(None, origins), None):
                reason += f", which {origin} needs"
            return reason
    return f"torch's exporter failed: {first_line(chain[-1])}"
