"""A group's update in few kernels, with every number that changes between steps read on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onnxfit.torch_internals.kernels import foreach_add, foreach_copy
from onnxfit.training.optim.gradients import Gradients
from onnxfit.training.optim.groups import WeightGroup, laid_out_as

_MOST_JOINED = 2**16  # numbers in a weight that takes longer to launch a kernel for than to update


class FusedUpdate:
    """Updates a group's dense weights in one of torch's fused kernels."""

    def __init__(self, group: WeightGroup) -> None:
        self.group = group

    @staticmethod
    def suits(group: WeightGroup) -> bool:
        """Whether the kernel can make this group's whole update. It takes the rate in single precision only."""
        is_single = all(weight.dtype == torch.float32 for weight in group.weights.values())
        return group.rule.is_capturable() and is_single and not group.decays

    def __call__(self, gradients: Gradients, rate: Tensor, factors: Sequence[Tensor], finite: Tensor | None) -> None:
        own = {name: gradients.pop(name) for name in self.group.weights if name in gradients}
        dense = {name: gradient for name, gradient in own.items() if isinstance(gradient, Tensor)}
        if dense:
            self._run_kernel(dense, rate.float(), None if finite is None else (~finite).float())
        for name in own:
            if name not in dense:
                _update_alone(self.group, name, own, factors, finite)

    def count(self, made: int) -> None:
        """Do nothing, as each update has already counted itself on the device."""

    def _run_kernel(self, gradients: dict[str, Tensor], rate: Tensor, skipped: Tensor | None) -> None:
        tensors = self.group.kernel_arguments(list(gradients))
        if tensors.counts:
            foreach_add(tensors.counts, 1)
        laid_out = list(map(laid_out_as, tensors.weights, gradients.values()))
        # Any step number will do, since a capturable kernel ignores it.
        self.group.rule.run_kernel(tensors._replace(gradients=laid_out, skipped=skipped), rate, step=1)


class JoinedUpdate:
    """Updates a group by its rule's pure function.

    If the rule is elementwise, small weights are joined into one vector, so that they share its kernel launches.
    """

    def __init__(self, group: WeightGroup) -> None:
        self.group = group

    def __call__(self, gradients: Gradients, rate: Tensor, factors: Sequence[Tensor], finite: Tensor | None) -> None:
        may_join = self.group.rule.is_elementwise
        small: dict[torch.dtype, dict[str, Tensor]] = {}
        for name, weight in self.group.weights.items():
            gradient = gradients.get(name)
            if may_join and isinstance(gradient, Tensor) and weight.numel() <= _MOST_JOINED:
                small.setdefault(weight.dtype, {})[name] = gradient
            else:
                _update_alone(self.group, name, gradients, factors, finite)
        for of_one_dtype in small.values():
            self._update_together(of_one_dtype, factors, finite)

    def count(self, made: int) -> None:
        self.group.count_updates(made)

    def _update_together(self, gradients: dict[str, Tensor], factors: Sequence[Tensor], finite: Tensor | None) -> None:
        tensors = self.group.kernel_arguments(list(gradients))
        weight = _joined(tensors.weights)
        slots = {slot: _joined(each) for slot, each in tensors.slots.items()}
        self.group.apply(weight, _joined(list(gradients.values())), slots, factors, finite)
        _copy_back(weight, tensors.weights)
        for slot, joined in slots.items():
            _copy_back(joined, tensors.slots[slot])


def update_for(group: WeightGroup) -> FusedUpdate | JoinedUpdate:
    """The fastest update for a group that a CUDA graph can hold."""
    return FusedUpdate(group) if FusedUpdate.suits(group) else JoinedUpdate(group)


def _update_alone(
    group: WeightGroup, name: str, gradients: Gradients, factors: Sequence[Tensor], finite: Tensor | None
) -> None:
    for rows in group.apply(group.weights[name].detach(), gradients.get(name), group.slots[name], factors, finite):
        rows.write()


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _copy_back(joined: Tensor, tensors: list[Tensor]) -> None:
    parts = joined.split([tensor.numel() for tensor in tensors])
    foreach_copy(tensors, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)])
