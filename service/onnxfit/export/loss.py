"""`loss.onnx` and `gradient.onnx`: the model in inference mode with its losses, for any number of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from onnx import numpy_helper
from torch import Tensor

from onnxfit.export.assembly import Case, checked, declared, refuse_clashes, refuse_oversize
from onnxfit.export.columns import fed, input_feeds
from onnxfit.export.exporter import to_onnx
from onnxfit.export.refusal import NotExportable
from onnxfit.export.text import TextNodes
from onnxfit.export.tracer import trace
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import arranged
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
    """`module` holds the job's starting weights."""
    refuse_oversize(sum(each.nbytes for each in module.weights.values()))
    loss = _Loss(plan, module, with_gradients)
    example = loss.inputs(2 * (plan.train.binding.fixed_rows or 1) + 3)
    weights = {name: each.detach() for name, each in module.weights.items()}
    columns = _tensors(loss.text.as_numbers(example))
    names, arguments, with_rows = [*columns, *weights], [*columns.values(), *weights.values()], range(len(columns))
    outputs = ["loss", *(f"{name}_grad" for name in loss.varied)]
    refuse_clashes([*example, *weights, *loss.text.names, *outputs])

    def function(*flat: Tensor) -> list[Tensor]:
        return loss.outputs(dict(zip(names, flat, strict=True)))

    modules = [loss.rest, *(each.graph for each in loss.objective.losses if each.graph)]
    traced = trace(function, arguments, with_rows, modules)
    model = to_onnx(traced, arguments, with_rows, names, outputs, [*example, *loss.text.names])
    loss.text.put_before(model)

    cases = [loss.case(rows, outputs) for rows in _CHECKED_ROWS]
    graph, results = model.graph, cases[0][1]
    graph.initializer.extend(numpy_helper.from_array(to_numpy(each), name) for name, each in weights.items())
    graph.input.extend(declared(name, each, with_rows=True) for name, each in example.items())
    graph.input.extend(declared(name, to_numpy(weights[name])) for name in plan.trained)
    graph.output.extend(declared(name, each, name.removesuffix("_grad") in example) for name, each in results.items())
    return checked(model, "gradient" if with_gradients else "loss", _LOSS + _GRADIENT * with_gradients, cases)


class _Loss:
    """What `Objective` computes, but from the dataset's own columns, and never reading the number of rows."""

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
        floats = [name for name in self.binding.rows if example[name].dtype.kind == "f"]
        self.varied = [*plan.trained, *floats] if with_gradients else []

    def inputs(self, rows: int) -> dict[str, Array]:
        picked = np.resize(self.examples.rows, rows)
        return {name: feed.take(self.examples.dataset, picked) for name, feed in self.feeds.items()}

    def outputs(self, values: Mapping[str, Tensor]) -> list[Tensor]:
        """The loss and its gradients, from the inputs and the weights."""
        leaves = {name: values[name].detach().requires_grad_() for name in self.varied}
        loss = self._value({**values, **leaves})
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True) if leaves else ()
        return [loss.detach(), *gradients]

    def case(self, rows: int, names: Sequence[str]) -> Case:
        """The loss and the weights' gradients are those of the trainer itself."""
        inputs = self.inputs(rows)
        weights = {name: each.detach() for name, each in self.module.weights.items()}
        found = dict(zip(names, self.outputs(_tensors(self.text.as_numbers(inputs)) | weights), strict=True))
        batch = on_device(self.examples.take(np.resize(self.examples.rows, rows)), self.objective.device)
        loss = found["loss"] = self.objective.weighted(self.objective.values(batch, None, self.objective.counts(batch)))
        if trained := {name: self.module.weights[name] for name in self.varied if name in weights}:
            gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
            found |= {f"{name}_grad": each for name, each in zip(trained, gradients, strict=True)}
        return inputs, {name: to_numpy(each) for name, each in found.items()}

    def _value(self, values: Mapping[str, Tensor]) -> Tensor:
        rows = next(iter(values.values())).shape[0]
        outputs = self._forward(values, rows)
        row_weights = fed(self.examples.weights, values) if self.examples.weights else None
        losses = []
        for loss, feed in zip(self.objective.losses, self.targets, strict=True):
            target = fed(feed, values) if feed else None
            total = loss.total(loss.as_rows(outputs[loss.term.reading.name], rows), target, row_weights)
            losses.append(loss.reduced(total, loss.count(target, row_weights, rows)))
        return self.objective.weighted(losses)

    def _forward(self, values: Mapping[str, Tensor], rows: int) -> dict[str, Tensor]:
        weights = {name: values[name] for name in self.module.weights}
        inputs = {name: values[name] for name in self.rest.input_names if name in values}
        size = self.binding.fixed_rows
        constants = self._constants(size or rows)

        def run(group: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return self.rest(arranged(group, self.binding) | constants, weights)

        if size is None:
            return run(inputs)
        groups = (rows + size - 1) // size
        if size > 1:  # the last group is filled up with earlier rows, as in training
            filled = torch.arange(groups * size) % torch.full((), rows, dtype=torch.int64)
            inputs = {name: each.index_select(0, filled) for name, each in inputs.items()}
        return torch.func.vmap(run)(
            {name: each.reshape(groups, size, *each.shape[1:]) for name, each in inputs.items()}
        )

    def _constants(self, rows: int) -> dict[str, Any]:
        found: dict[str, Any] = dict(self.objective.network.constants(self.binding.fixed_rows or 1))
        for name, feed in self.binding.constants.items():
            if None in feed.shape and not self.binding.fixed_rows:
                one_row = found[name].on(self.objective.device)
                found[name] = one_row.expand([rows if size is None else size for size in feed.shape])
        return found


def _tensors(arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    found = {}
    for name, array in arrays.items():
        try:
            found[name] = from_numpy(array)
        except Unsupported as refusal:
            raise NotExportable(f"the input {name!r} has {refusal}, which torch lacks") from None
    return found
