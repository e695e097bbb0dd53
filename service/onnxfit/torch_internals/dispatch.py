"""torch's dispatcher: whether code is being traced, how to get out of that, and the operators themselves."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _python_dispatch

if TYPE_CHECKING:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv  # it loads sympy


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """The base class for code that sees every operator call, also those of the backward pass.

    The public `TorchFunctionMode` sees only calls from Python.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import `torch.compile`'s front end, only to hide from it


# Whether such a mode is active, as it is while `make_fx` traces. `torch.compiler.is_compiling` does not see `make_fx`.
in_dispatch_mode = _python_dispatch.is_in_torch_dispatch_mode

# Turns autocast off for all devices. `torch.autocast(enabled=False)` does so for one, and costs more to enter.
autocast_disabled = torch._C._DisableAutocast

_ATTENTION_BACKWARD_KERNELS = (
    "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_flash_attention_backward",
)
_LAST_KEY = torch._C.DispatchKey.BackendSelect  # the dispatcher's last stop before the device's own kernel
_OVERRIDES = torch.library.Library("aten", "IMPL")  # its registrations last as long as it does


def suspending_guards() -> tuple[AbstractContextManager[Any], ...]:
    """Context managers that together suspend tracing, `vmap` and autocast. torch has no public way out of a trace."""
    return _python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch(), autocast_disabled()


def fake_tensor_mode(shape_env: "ShapeEnv | None" = None) -> FakeTensorMode:
    """A mode whose tensors have shapes, types and devices, but no data. It accepts real tensors too.

    `make_fx` makes one by itself, but has no option to keep some axes fixed and make others symbolic.
    """
    return FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)


def is_operator(target: object) -> bool:
    """Whether it is an operator such as `torch.ops.aten.add.Tensor`, whose class has no public name."""
    return isinstance(target, OpOverload)


def wrap_attention_backward(context: Callable[[], AbstractContextManager[None]]) -> None:
    """From now on, run the backward kernels of CUDA's fused attention within `context()`.

    Autograd's hooks are the public way, but a compiled step calls these kernels itself and keeps no hooks. Eager and
    compiled steps both pass through the dispatcher.
    """

    def run(kernel: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
        with context():
            return kernel.redispatch(keys.remove(_LAST_KEY), *arguments, **options)

    for name in _ATTENTION_BACKWARD_KERNELS:
        kernel = getattr(torch.ops.aten, name).default
        _OVERRIDES.impl(kernel, partial(run, kernel), _LAST_KEY.name, with_keyset=True)
