"""The whole training step: as traced, as its tape, and as a picture."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor, fx

from onnxfit.drawing.dot import to_dot
from onnxfit.drawing.picture import Box, Edge, Picture, Tone
from onnxfit.export.refusal import NotExportable
from onnxfit.planning.plan import Plan
from onnxfit.runtime.tape.listing import listing
from onnxfit.training.compiling.tracing import Trace, trace
from onnxfit.training.execution.tapes import StepArguments
from onnxfit.training.step.step import NotCompilable, Step


class TracedStep:
    """A job's traced step, in the forms that a user can download."""

    def __init__(self, plan: Plan, step: Step) -> None:
        try:
            self.trace: Trace = trace(plan, step)
        except NotCompilable as reason:
            raise NotExportable(str(reason)) from reason
        meanings = [*["a constant"] * len(self.trace.constants), *_meanings(plan, step)]
        self.arguments = dict(zip(self.trace.graph.graph.find_nodes(op="placeholder"), meanings, strict=True))

    def listing(self) -> str:
        """The trace as Python code, after a list of what its arguments mean."""
        lines = [
            "# One training step: forward, backward, and the update of weights and state in place.",
            "# It returns the losses and penalties, then what each is a mean over.",
            *(f"#   {node.name}: {meaning}" for node, meaning in self.arguments.items()),
            self.trace.graph.graph.python_code("self", verbose=True).src.strip(),
        ]
        return "\n".join(lines) + "\n"

    def dot(self) -> str:
        """The trace as a picture, in Graphviz's language."""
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
        lines = [", ".join(settings)] if settings else ()
        is_in_place = name.endswith("_")
        return Box(name, lines, Tone.BLUE if is_in_place else Tone.GREY, tooltip=node.name)


def tape_listing(plan: Plan, step: Step) -> str:
    """The instructions of a full batch's step on the CPU, after a list of what their arguments mean."""
    try:
        arguments = StepArguments(step, step.batch(np.resize(plan.train.rows, plan.length.rows_per_step)))
        stages = arguments.record()
    except NotCompilable as reason:
        raise NotExportable(str(reason)) from reason
    starting_weights = [f"the starting value of {name!r}" for name in step.anchor.weights]
    meanings = [*_meanings(plan, step), "the losses and penalties, then what each is a mean over", *starting_weights]
    lines = [
        "# One training step as the CPU takes it. Each line calls a kernel in C++, or one of torch's operators.",
        "# `t` is a temporary, `c` a constant and `a` an argument, each with its offset and its shape.",
        *(f"#   a{position}: {meaning}" for position, meaning in enumerate(meanings)),
    ]
    return "\n".join([*lines, listing(stages)])


def _meanings(plan: Plan, step: Step) -> Iterator[str]:
    """Describe each of `Step.whole`'s arguments, in order. `repr` keeps a name with a line break on its line."""
    yield from (f"weight {name!r}" for name in step.module.weights)
    if step.loss_scale is not None:
        yield "the loss scale"
    for group in step.groups:
        yield from (f"{slot} of {name!r}" for name, slots in group.slots.items() for slot in slots)
    yield from (f"input {name!r}" for name in plan.train.binding.rows)
    yield from (f"target of {term.name!r}" for term in plan.train.terms if term.target)
    if plan.train.weights:
        yield "sample weights"
    for term in plan.train.terms:
        yield from (f"input {name!r} of view {at}" for at, view in enumerate(term.views, 1) for name in view)
    yield "factors from the rates and the step number"


def _holds_values(argument: object) -> bool:
    """Whether a node's argument is, or contains, the result of another node."""
    if isinstance(argument, list | tuple):
        return any(map(_holds_values, argument))
    return isinstance(argument, fx.Node)


def _type_of(node: fx.Node) -> str:
    value = node.meta.get("val")
    if not isinstance(value, Tensor):
        return ""
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
