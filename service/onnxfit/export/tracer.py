"""Traces a function, backward pass included, with the number of rows left open."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext, is_concrete_int

from onnxfit.errors import first_line
from onnxfit.export.refusal import NotExportable
from onnxfit.export.sizes import compute_with_sizes
from onnxfit.graph.ir import Node
from onnxfit.runtime.interpreter import CallFrame, NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import Unsupported, Value

Function = Callable[..., Sequence[Tensor]]
ORIGIN = "onnxfit_origin"  # in a traced node's `meta`: the label of the model's node that it stands for, or None


def trace(
    function: Function, arguments: Sequence[Tensor], with_rows: Collection[int], modules: Sequence[OnnxModule]
) -> fx.GraphModule:
    """`with_rows` are the positions of the arguments whose first axis is the batch. `function` runs `modules`."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    fakes = []
    for position, argument in enumerate(arguments):
        axes = [DimDynamic.STATIC] * argument.ndim
        if position in with_rows:
            axes[0] = DimDynamic.DUCK  # equal sizes share one symbol
        fakes.append(mode.from_tensor(argument.detach().clone(), symbolic_context=StatelessSymbolicContext(axes)))
    rows = next((fakes[position].shape[0] for position in with_rows), None)
    try:
        with _followed(modules, rows):
            graph = make_fx(lambda *flat: function(*flat), tracing_mode="symbolic", _allow_non_fake_inputs=True)(*fakes)
    except NodeFailed as failure:
        reason = failure if isinstance(failure.__cause__, Unsupported) else f"{failure.node.label} cannot be traced"
        raise NotExportable(str(reason)) from failure
    except MemoryError:
        raise
    except Exception as error:
        raise NotExportable(f"tracing failed: {first_line(error)}") from error
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


@contextmanager
def _followed(modules: Sequence[OnnxModule], rows: Any) -> Iterator[None]:
    interpreters: list[Any] = [module.interpreter for module in modules]
    own, origins = [each.calls for each in interpreters], _Origins()
    for each in interpreters:
        each.calls = [_FollowedCall(call, rows, origins) for call in each.calls]
    try:
        yield
    finally:
        for each, calls in zip(interpreters, own, strict=True):
            each.calls = calls


class _Origins:
    """Marks what is traced with the node that it comes from, so that a refusal can name that."""

    def __init__(self) -> None:
        self.node: Node | None = None

    def turn_to(self, node: Node | None, _gradient: Tensor | None = None) -> None:
        mode: Any = get_proxy_mode()
        for traced in reversed(mode.tracer.graph.nodes):
            if ORIGIN in traced.meta:
                break
            traced.meta[ORIGIN] = self.node.label if self.node else None
        self.node = node


class _FollowedCall:
    """Stands in for one of the interpreter's calls."""

    def __init__(self, call: Any, rows: Any, origins: _Origins) -> None:
        self.call, self.rows, self.origins = call, rows, origins
        self.node, self.releases = call.node, call.releases

    def __call__(self, frame: CallFrame, inputs: list[Value]) -> Sequence[Value]:
        self.origins.turn_to(self.node)
        results = compute_with_sizes(self.node, inputs, partial(self.call, frame))
        self.origins.turn_to(None)
        if self.rows is not None and is_concrete_int(self.rows):
            raise Unsupported("exporting it for any batch size")
        for result in results:
            if isinstance(result, Tensor) and result.requires_grad and not any(result is each for each in inputs):
                result.register_hook(partial(self.origins.turn_to, self.node))
        for each in inputs:
            if isinstance(each, Tensor) and each.requires_grad and each.is_leaf:
                each.register_hook(partial(self.origins.turn_to, None))
        return results
