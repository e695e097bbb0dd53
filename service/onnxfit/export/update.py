"""`penalty.onnx` and `update.onnx`: what a step does besides the loss. Neither depends on the model's graph."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from onnxfit.export.assembly import checked, declared, refuse_clashes
from onnxfit.export.exporter import to_onnx
from onnxfit.export.tracer import trace
from onnxfit.graph.stored import Array
from onnxfit.runtime.values import to_numpy
from onnxfit.training.optim.gradients import Gradients, clip, numbers
from onnxfit.training.optim.groups import WeightGroup
from onnxfit.training.step.step import Step

Tensors = dict[str, Tensor]
_PENALTY = (
    "`penalty` is the sum of the L1 and L2 penalties of all groups. Add each `<weight>_grad` to that of gradient.onnx. "
    "A penalty in `decay` mode has no gradient: update.onnx applies it."
)


def penalty_graph(step: Step) -> bytes:
    """Export the sum of the job's penalties, and its gradients."""
    weights = {name: each.detach() for group in step.groups for name, each in group.weights.items()}

    def penalty(values: Mapping[str, Tensor]) -> Tensors:
        leaves = {name: each.detach().requires_grad_() for name, each in values.items()}
        parts = [part for group in step.groups for part in group.penalties(leaves).values()]
        total = sum(parts, next(iter(values.values())).new_zeros(()))
        if total.requires_grad:
            gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
        else:
            gradients = tuple(map(torch.zeros_like, values.values()))
        return {"penalty": total.detach()} | {f"{name}_grad": g for name, g in zip(leaves, gradients, strict=True)}

    return _export("penalty", _PENALTY, penalty, [weights, {name: _noise(each) for name, each in weights.items()}])


def update_graph(step: Step) -> bytes:
    """Export one update of all groups: clipping, the optimizers, and any penalty in `decay` mode."""

    def update(values: Mapping[str, Tensor]) -> Tensors:
        gradients: Gradients = {name: values[f"{name}_grad"] for group in step.groups for name in group.weights}
        clip(gradients, step.spec.clip_value, step.spec.clip_norm)
        outputs: Tensors = {}
        for group in step.groups:
            number = values["step"].double() if _needs_step_number(group) else torch.ones((), dtype=torch.float64)
            factors = group.rule.factors(values[_rate_name(group)], number)
            for name in group.weights:
                outputs |= _updated(group, name, values, numbers(gradients[name]), factors)
        return outputs

    return _export("update", _description(step), update, [_example(step, number) for number in (1, 3)])


def _updated(
    group: WeightGroup, name: str, values: Mapping[str, Tensor], gradient: Tensor, factors: list[Tensor]
) -> Tensors:
    """Compute the outputs for one weight. A sparse table changes only in the rows that `<name>_touched` marks."""
    weight = values[name]
    slots = {slot: values[f"{name}_{slot}"] for slot in group.slots[name]}
    if name in group.plan.sparse:
        factors = [factor.to(weight.dtype) for factor in factors]
        new_weight, new_slots = group.rule.for_rows().update(weight, gradient, slots, factors)
        touched = values[f"{name}_touched"].reshape(-1, *[1] * (weight.ndim - 1))
        new_weight = torch.where(touched, new_weight, weight)
        new_slots = {slot: torch.where(touched, each, slots[slot]) for slot, each in new_slots.items()}
    else:
        new_weight, new_slots = group.updated(weight, gradient, slots, factors)
    return {f"{name}_next": new_weight} | {f"{name}_{slot}_next": each for slot, each in new_slots.items()}


def _example(step: Step, number: int) -> Tensors:
    """Make inputs for the step `number`. After the first, the state is as earlier gradients might have left it."""
    inputs: list[tuple[str, Tensor]] = []
    for group in step.groups:
        for name, weight in group.weights.items():
            inputs += [(name, weight.detach()), (f"{name}_grad", _noise(weight))]
            for slot, start in group.rule.slots().items():
                inputs.append((f"{name}_{slot}", torch.full_like(weight.detach(), start + 0.25 * (number > 1))))
            if name in group.plan.sparse:
                inputs.append((f"{name}_touched", torch.arange(len(weight)) % 2 == 0))
    inputs += [(_rate_name(group), torch.tensor(0.5, dtype=torch.float64)) for group in step.groups]
    if any(map(_needs_step_number, step.groups)):
        inputs.append(("step", torch.tensor(number)))
    refuse_clashes(name for name, _ in inputs)
    return dict(inputs)


def _description(step: Step) -> str:
    lines = ["One update, from each `<weight>`, its `<weight>_grad` and its state, to `<name>_next` for each of them."]
    if step.spec.clip_value is not None or step.spec.clip_norm is not None:
        lines.append("It clips the gradients first.")
    if any(map(_needs_step_number, step.groups)):
        lines.append("`step` counts updates, from 1.")
    for group in step.groups:
        lines.append(f"`{_rate_name(group)}` is the rate of {group.plan.optimizer.kind} for {group.plan.weights}.")
        lines += [f"  `<weight>_{slot}` starts from {start:g}." for slot, start in group.rule.slots().items()]
        lines += [f"  `{name}_touched` is true for the rows that the batch looked up." for name in group.plan.sparse]
    return "\n".join(lines)


def _rate_name(group: WeightGroup) -> str:
    return "learning_rate" if group.plan.place is None else f"learning_rate_{group.plan.place}"


def _needs_step_number(group: WeightGroup) -> bool:
    first, second = (group.rule.factors(np.float64(1), np.float64(number)) for number in (1, 2))
    return first != second


def _noise(like: Tensor) -> Tensor:
    return torch.randn(like.shape, dtype=like.dtype, generator=torch.Generator().manual_seed(0))


def _export(name: str, description: str, compute: Callable[[Tensors], Tensors], examples: list[Tensors]) -> bytes:
    """Trace `compute` on the first example, convert it to ONNX, and check it on all examples."""
    cases = [(_arrays(each), _arrays(compute(each))) for each in examples]
    inputs, outputs = cases[0]
    arguments = list(examples[0].values())
    refuse_clashes([*inputs, *outputs])
    traced = trace(lambda *flat: list(compute(dict(zip(inputs, flat, strict=True))).values()), arguments, (), ())
    model = to_onnx(traced, arguments, (), list(inputs), list(outputs))
    model.graph.input.extend(declared(*each) for each in inputs.items())
    model.graph.output.extend(declared(*each) for each in outputs.items())
    return checked(model, name, description, cases)


def _arrays(tensors: Tensors) -> dict[str, Array]:
    return {name: to_numpy(each) for name, each in tensors.items()}
