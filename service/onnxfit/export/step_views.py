"""The whole training step: as traced, as the compiler left it, and as a picture."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np
from torch import Tensor, fx

from onnxfit.drawing.dot import to_dot
from onnxfit.drawing.picture import Box, Edge, Picture, Tone
from onnxfit.export.refusal import NotExportable
from onnxfit.planning.plan import Plan
from onnxfit.training.compiler import Compilation
from onnxfit.training.network import on_device
from onnxfit.training.step import Step
from onnxfit.training.tracing import NotCompilable, Trace, trace

_BUILD_NOTES = re.compile(r"^//.*/inductor/.*\n?", re.MULTILINE)  # they hold paths of this machine


class TracedStep:
    def __init__(self, plan: Plan, step: Step) -> None:
        step.objective.network.train()
        batch = on_device(plan.train.take(plan.train.rows[: plan.length.rows_per_step]), step.device)
        try:
            self.trace: Trace = trace(step, batch, step.factors(np.ones((1, len(step.groups))))[0])
        except NotCompilable as reason:
            raise NotExportable(str(reason)) from reason
        meanings = [*["a constant"] * len(self.trace.constants), *_meanings(plan, step)]
        self.arguments = dict(zip(self.trace.graph.graph.find_nodes(op="placeholder"), meanings, strict=True))

    def listing(self) -> str:
        lines = [
            "# One training step: forward, backward, and the update of weights and state in place.",
            "# It returns the losses and penalties, then what each is a mean over.",
            *(f"#   {node.name}: {meaning}" for node, meaning in self.arguments.items()),
            self.trace.graph.graph.python_code("self", verbose=True).src.strip(),
        ]
        return "\n".join(lines) + "\n"

    def compiled_source(self, cache_dir: Path, scratch: Path) -> str:
        compilation = Compilation(self.trace, cache_dir, scratch)
        try:
            if not compilation.load():
                compilation.start()
                while not compilation.wait(1):
                    pass
        except NotCompilable as reason:
            raise NotExportable(str(reason)) from reason
        finally:
            compilation.stop()
        with zipfile.ZipFile(compilation.package) as package:
            sources = sorted(name for name in package.namelist() if name.endswith(".cpp"))
            titles = ("".join(PurePosixPath(name).suffixes).lstrip(".") for name in sources)
            parts = zip(titles, map(package.read, sources), strict=True)
            source = "\n".join(f"// ==== {title} ====\n{code.decode(errors='replace')}" for title, code in parts)
        return _BUILD_NOTES.sub("", source)

    def dot(self) -> str:
        boxes = {node: self._box(node) for node in self.trace.graph.graph.nodes}
        edges = [Edge(boxes[each], box, _type_of(each)) for node, box in boxes.items() for each in node.all_input_nodes]
        return to_dot(Picture("step", list(boxes.values()), edges))

    def _box(self, node: fx.Node) -> Box:
        if node.op == "placeholder":
            return Box(self.arguments[node], tone=Tone.GREEN, terminal=True, tooltip=node.name)
        if node.op == "output":
            return Box("losses and penalties", tone=Tone.AMBER, terminal=True)
        name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
        settings = [str(each) for each in node.args if not _holds_values(each)]
        writes = name.endswith("_")
        return Box(
            name, [", ".join(settings)] if settings else (), Tone.BLUE if writes else Tone.GREY, tooltip=node.name
        )


def _meanings(plan: Plan, step: Step) -> Iterator[str]:
    """Of `Step.whole`'s arguments, in order. `repr` keeps a name on its line."""
    yield from (f"weight {name!r}" for name in step.module.weights)
    if step.loss_scale is not None:
        yield "the loss scale"
    for group in step.groups:
        yield from (f"{slot} of {name!r}" for name, slots in group.slots.items() for slot in slots)
    yield from (f"input {name!r}" for name in plan.train.binding.rows)
    yield from (f"target of {term.name!r}" for term in plan.train.terms if term.target)
    if plan.train.weights:
        yield "sample weights"
    yield "factors from the rates and the step number"


def _holds_values(argument: object) -> bool:
    return any(map(_holds_values, argument)) if isinstance(argument, list | tuple) else isinstance(argument, fx.Node)


def _type_of(node: fx.Node) -> str:
    value = node.meta.get("val")
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}" if isinstance(value, Tensor) else ""
