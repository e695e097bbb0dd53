"""Fake CUDA tensors, which have shapes and devices but no numbers, and need no GPU."""

import traceback
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from torch._subclasses import fake_tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils import _python_dispatch, _pytree

from onnxfit.runtime.ops import common
from onnxfit.runtime.values import shared_copy

CUDA = torch.device("cuda:0")
aten = torch.ops.aten
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class Watch(_python_dispatch.TorchDispatchMode):
    """Work on the host stays real. `waits` lists what would make the host wait for a device, and so bar capture."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in _pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        on_host = [each for each in tensors if not isinstance(each, fake_tensor.FakeTensor)]
        target = getattr(kwargs.get("device"), "type", None)
        if len(on_host) == len(tensors) and target != "cuda":
            with fake_tensor.unset_fake_temporarily():
                return operator(*args, **kwargs)
        is_copy = operator in (aten._to_copy.default, aten.copy_.default, aten.to.dtype_layout)
        # A single number on the host goes into a kernel's arguments.
        if any(is_copy or (each.ndim and target is None) for each in on_host):
            self._note(f"{operator} takes a tensor from the host")
        elif target == "cpu":
            self._note(f"{operator} copies to the host")
        if operator.overloadpacket in (aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_):
            return _check_fused_update(tensors, args, kwargs)
        try:
            return operator(*args, **kwargs)
        except _NEEDS_VALUES:
            self._note(f"{operator} reads the device's values")
            raise

    def _note(self, what):
        ours = [each for each in traceback.extract_stack() if "/service/onnxfit/" in each.filename]
        self.waits.append(f"{what}, at {Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else what)


def _check_fused_update(tensors, lists, options):
    """torch has no fake form of these with the rate in a tensor."""
    assert all(each.device == CUDA and each.dtype == torch.float32 for each in [*tensors, options["lr"]])
    for weight, *others in zip(*filter(None, lists[:5]), strict=True):
        assert all(each.shape == weight.shape and each.is_contiguous() == weight.is_contiguous() for each in others)


@contextmanager
def fake_cuda():
    with ExitStack() as stack:
        for context in (
            warnings.catch_warnings(action="ignore"),
            patch("torch.autograd.grad", _gradients),
            patch.object(_python_dispatch, "_disable_current_modes", nullcontext),  # or constants would need a GPU
            fake_tensor.FakeTensorMode(allow_non_fake_inputs=True),
            # For autocast. They come after the mode, which would otherwise try to start CUDA.
            patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
            patch("torch.cuda.is_bf16_supported", lambda *_, **__: True),
        ):
            stack.enter_context(context)
        for cache in (common._placed, shared_copy):
            cache.cache_clear()
            stack.callback(cache.cache_clear)
        yield stack.enter_context(Watch())


@torch.no_grad()
def _gradients(loss, leaves, allow_unused=True):
    """`torch.autograd.grad`, whose engine asks the driver for streams. This calls the same nodes, in turn."""
    root = get_gradient_edge(loss)
    readers, pending = Counter(), [root.node]
    while pending:
        for node, _ in pending.pop().next_functions:
            readers[node] += 1
            if node is not None and readers[node] == 1:
                pending.append(node)
    sums, found, ready = {(root.node, root.output_nr): torch.ones_like(loss)}, {}, [root.node]
    while ready:
        node = ready.pop()
        incoming = [sums.pop((node, at), None) for at in range(len(node._input_metadata))]
        if hasattr(node, "variable"):
            found[id(node.variable)] = incoming[0]
            continue
        for (earlier, at), gradient in zip(node.next_functions, _backward(node, incoming), strict=True):
            if earlier is None:
                continue
            if gradient is not None:
                wanted = earlier._input_metadata[at]
                assert gradient.device == wanted.device, f"{node.name()} gives a gradient on {gradient.device}"
                gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
                sums[earlier, at] = sums[earlier, at] + gradient if (earlier, at) in sums else gradient
            readers[earlier] -= 1
            if not readers[earlier]:
                ready.append(earlier)
    return [found.get(id(leaf)) for leaf in leaves]


def _backward(node, incoming):
    """A gradient, or None, for each of the node's edges."""
    if all(each is None for each in incoming):
        return [None] * len(node.next_functions)
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        results = node(*incoming)
        return results if isinstance(results, tuple) else [results]
    incoming = [
        torch.zeros(like.shape, dtype=like.dtype, device=like.device) if each is None else each
        for each, like in zip(incoming, node._input_metadata, strict=True)
    ]
    results = node.apply(*incoming)
    results = results if isinstance(results, tuple) else [results]
    # It answers for every argument, but has edges only for tensors.
    wanted = iter([each for each, is_needed in zip(results, node.needs_input_grad, strict=False) if is_needed])
    return [None if earlier is None else next(wanted) for earlier, _ in node.next_functions]
