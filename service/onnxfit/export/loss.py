"""`loss.onnx` and `gradient.onnx`: the model in inference mode with its losses, for any number of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from onnx import numpy_helper
from torch import Tensor

from onnxfit.data.streams import Segments
from onnxfit.export.assembly import Case, checked, declared, refuse_clashes, refuse_oversize
from onnxfit.export.columns import input_feeds, take_in_torch
from onnxfit.export.exporter import to_onnx
from onnxfit.export.refusal import NotExportable
from onnxfit.export.text import TextNodes
from onnxfit.export.tracer import trace
from onnxfit.graph.stored import Array
from onnxfit.losses import loss_class
from onnxfit.planning.examples import Batch
from onnxfit.planning.plan import Plan
from onnxfit.runtime import clips
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import Unsupported, from_numpy, on_device, to_numpy
from onnxfit.training.objective.objective import Objective

_CHECKED_ROWS = (1, 2, 7)
_LOSS = (
    "The job's weighted loss on a batch of any size, in inference mode and without penalties. The trained weights "
    "are optional inputs, which default to those that the job starts from."
)
_GRADIENT = " `<name>_grad` is its gradient for a trained weight or a float input."


def loss_graph(plan: Plan, module: OnnxModule, with_gradients: bool) -> bytes:
    """Export the job's loss, with or without its gradients. `module` holds the job's starting weights."""
    if any(term.views for term in plan.train.terms):
        raise NotExportable("its loss runs the model several times")
    if plan.train.binding.clips:
        raise NotExportable(clips.WHY_NOT_RECORDABLE)
    if isinstance(plan.train.binding.stream, Segments):
        if with_gradients:
            raise NotExportable("its gradients stop within a row. Give an `unroll` as long as the rows")
        plan = replace(plan, train=replace(plan.train, binding=replace(plan.train.binding, stream=None)))
    for term in plan.train.terms:
        if reason := loss_class(term).why_not_traceable:
            raise NotExportable(reason)
    refuse_oversize(sum(each.nbytes for each in module.weights.values()))
    loss = _ExportedLoss(plan, module, with_gradients)
    example = loss.inputs(2 * (plan.train.binding.fixed_rows or 1) + 3)
    weights = {name: each.detach() for name, each in module.weights.items()}
    columns = _tensors(loss.text.as_numbers(example))
    names = [*columns, *weights]
    arguments = [*columns.values(), *weights.values()]
    with_rows = range(len(columns))
    outputs = ["loss", *(f"{name}_grad" for name in loss.differentiated)]
    refuse_clashes([*example, *weights, *loss.text.names, *outputs])

    def function(*flat: Tensor) -> list[Tensor]:
        return loss.outputs(dict(zip(names, flat, strict=True)))

    modules = [loss.rest, *(each.graph for each in loss.after_text.losses if each.graph)]
    traced = trace(function, arguments, with_rows, modules)
    model = to_onnx(traced, arguments, with_rows, names, outputs, [*example, *loss.text.names])
    loss.text.put_before(model)

    cases = [loss.case(rows, outputs) for rows in _CHECKED_ROWS]
    graph = model.graph
    _, results = cases[0]
    graph.initializer.extend(numpy_helper.from_array(to_numpy(each), name) for name, each in weights.items())
    graph.input.extend(declared(name, each, with_rows=True) for name, each in example.items())
    graph.input.extend(declared(name, to_numpy(weights[name])) for name in plan.trained)
    graph.output.extend(declared(name, each, name.removesuffix("_grad") in example) for name, each in results.items())
    if with_gradients:
        return checked(model, "gradient", _LOSS + _GRADIENT, cases)
    return checked(model, "loss", _LOSS, cases)


class _ExportedLoss:
    """The job's objective, as a function of the dataset's own columns and the weights."""

    def __init__(self, plan: Plan, module: OnnxModule, with_gradients: bool) -> None:
        self.examples, self.module, self.binding = plan.train, module, plan.train.binding
        self.objective = Objective(plan, module)
        self.objective.low_precision = None
        self.feeds = input_feeds(plan.train)
        example = self.inputs(2)
        self.text = TextNodes(plan.program, example)
        self.targets = [self.text.numbered(term.target) for term in plan.train.terms]
        self.rest = OnnxModule(replace(self.text.rest, stored={}), options=module.options)
        self.rest.constants = module.constants
        self.after_text = Objective(plan, self.rest)
        self.after_text.low_precision = None
        floats = [name for name in self.binding.rows if example[name].dtype.kind == "f"]
        self.differentiated = [*plan.trained, *floats] if with_gradients else []

    def inputs(self, rows: int) -> dict[str, Array]:
        """Example inputs, from the first training rows."""
        picked = np.resize(self.examples.rows, rows)
        return {name: feed.take(self.examples.dataset, picked) for name, feed in self.feeds.items()}

    def outputs(self, values: Mapping[str, Tensor]) -> list[Tensor]:
        """Compute the loss and its gradients from the inputs and the weights. This is what gets traced."""
        leaves = {name: values[name].detach().requires_grad_() for name in self.differentiated}
        loss = self._value({**values, **leaves})
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True) if leaves else ()
        return [loss.detach(), *gradients]

    def case(self, rows: int, names: Sequence[str]) -> Case:
        """Make inputs, and the outputs that the exported graph must give for them.

        The loss and the weights' gradients come from the trainer's own objective, and not from the traced function.
        """
        inputs = self.inputs(rows)
        weights = {name: each.detach() for name, each in self.module.weights.items()}
        expected = dict(zip(names, self.outputs(_tensors(self.text.as_numbers(inputs)) | weights), strict=True))
        batch = on_device(self.examples.take(np.resize(self.examples.rows, rows)), self.objective.device)
        loss = expected["loss"] = self.objective.weighted(self.objective.values(batch))
        trained = {name: self.module.weights[name] for name in self.differentiated if name in weights}
        if trained:
            gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
            expected |= {f"{name}_grad": each for name, each in zip(trained, gradients, strict=True)}
        return inputs, {name: to_numpy(each) for name, each in expected.items()}

    def _value(self, values: Mapping[str, Tensor]) -> Tensor:
        rows = next(iter(values.values())).shape[0]
        inputs = {name: values[name] for name in self.rest.input_names if name in values}
        targets = [take_in_torch(feed, values) if feed else None for feed in self.targets]
        row_weights = take_in_torch(self.examples.weights, values) if self.examples.weights else None
        batch = Batch(rows, inputs, targets, row_weights, views=[[] for _ in targets])
        weights = {name: values[name] for name in self.module.weights}
        return self.after_text.weighted(self.after_text.values_of(batch, weights))


def _tensors(arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    tensors = {}
    for name, array in arrays.items():
        try:
            tensors[name] = from_numpy(array)
        except Unsupported as refusal:
            raise NotExportable(f"the input {name!r} has {refusal}, which torch lacks") from None
    return tensors
