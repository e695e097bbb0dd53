"""Traces a function, backward pass included, with the number of rows left open."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext, is_concrete_int

from onnxfit.errors import first_line
from onnxfit.export.refusal import NotExportable
from onnxfit.export.sizes import compute_with_sizes
from onnxfit.graph.ir import Node
from onnxfit.runtime.interpreter import CallFrame, NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import Unsupported, Value
from onnxfit.torch_internals.dispatch import fake_tensor_mode

ORIGIN = "onnxfit_origin"  # in a traced node's `meta`: the label of the model's node that it stands for, or None


def trace(
    function: Callable[..., Sequence[Tensor]],
    arguments: Sequence[Tensor],
    with_rows: Collection[int],
    modules: Sequence[OnnxModule],
) -> fx.GraphModule:
    """Trace `function`, which runs `modules`. Raises `NotExportable` if that fails, or fixes the batch size.

    `with_rows` are the positions of the arguments whose first axis is the batch.
    """
    mode = fake_tensor_mode(ShapeEnv())
    fakes = []
    for position, argument in enumerate(arguments):
        axes = [DimDynamic.STATIC] * argument.ndim
        if position in with_rows:
            axes[0] = DimDynamic.DUCK  # equal sizes share one symbol
        fakes.append(mode.from_tensor(argument.detach().clone(), symbolic_context=StatelessSymbolicContext(axes)))
    rows = next((fakes[position].shape[0] for position in with_rows), None)
    try:
        with _calls_wrapped(modules, rows):
            graph = make_fx(lambda *flat: function(*flat), tracing_mode="symbolic", _allow_non_fake_inputs=True)(*fakes)
    except NodeFailed as failure:
        if isinstance(failure.__cause__, Unsupported):
            raise NotExportable(str(failure)) from failure
        raise NotExportable(f"{failure.node.label} cannot be traced") from failure
    except MemoryError:
        raise
    except Exception as error:
        raise NotExportable(f"tracing failed: {first_line(error)}") from error
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


@contextmanager
def _calls_wrapped(modules: Sequence[OnnxModule], rows: Any) -> Iterator[None]:
    """Within this, each node of these modules runs through a `_TracedCall`."""
    interpreters: list[Any] = [module.interpreter for module in modules]
    original_calls = [interpreter.calls for interpreter in interpreters]
    origins = _Origins()
    for interpreter in interpreters:
        interpreter.calls = [_TracedCall(call, rows, origins) for call in interpreter.calls]
    try:
        yield
    finally:
        for interpreter, calls in zip(interpreters, original_calls, strict=True):
            interpreter.calls = calls


class _Origins:
    """Marks what is traced with the node that it comes from, so that a refusal can name that."""

    def __init__(self) -> None:
        self.node: Node | None = None

    def switch_to(self, node: Node | None, _gradient: Tensor | None = None) -> None:
        """Mark all that was traced since the last call with the current node, and make `node` the current one.

        It also serves as a tensor's hook, which is given the gradient.
        """
        mode: Any = get_proxy_mode()
        for traced in reversed(mode.tracer.graph.nodes):
            if ORIGIN in traced.meta:
                break
            traced.meta[ORIGIN] = self.node.label if self.node else None
        self.node = node


class _TracedCall:
    """Wraps one of the interpreter's calls, to keep sizes symbolic and to mark the origin of what it traces."""

    def __init__(self, call: Any, rows: Any, origins: _Origins) -> None:
        self.call, self.rows, self.origins = call, rows, origins
        self.node, self.releases = call.node, call.releases

    def __call__(self, frame: CallFrame, inputs: list[Value]) -> Sequence[Value]:
        self.origins.switch_to(self.node)
        results = compute_with_sizes(self.node, inputs, partial(self.call, frame))
        self.origins.switch_to(None)
        if self.rows is not None and is_concrete_int(self.rows):  # this node has fixed the symbol's value
            raise Unsupported("exporting it for any batch size")
        # In the backward pass, these hooks tell whose gradient is being traced.
        for result in results:
            if isinstance(result, Tensor) and result.requires_grad and not any(result is each for each in inputs):
                result.register_hook(partial(self.origins.switch_to, self.node))
        for each in inputs:
            if isinstance(each, Tensor) and each.requires_grad and each.is_leaf:
                each.register_hook(partial(self.origins.switch_to, None))
        return results
