"""An ONNX graph as a `torch.nn.Module`."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from onnxfit.graph.ir import Graph, Node, Program
from onnxfit.graph.quantised.grids import Grid, Quantised
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.runtime.interpreter import CallFrame, Interpreter, NodeHook, RunOptions
from onnxfit.runtime.packing.passes import PackedPass
from onnxfit.runtime.quantised.compact import Compact, saving_only_levels
from onnxfit.runtime.registry import may_be_random
from onnxfit.runtime.values import Known, Value, from_numpy, to_device, value_of, widened


class OnnxModule(nn.Module):
    """Runs an ONNX program in torch, with gradients.

    Each stored tensor named in `trained` becomes a parameter, and each in `buffers` a buffer. The others are constants.
    A large quantised one that does not train is always a constant, and stays in its few bits.

    It starts in inference mode. In training mode, Dropout is active and BatchNormalization updates its buffers.
    """

    def __init__(
        self,
        program: Program,
        trained: Collection[str] = (),
        buffers: Collection[str] = (),
        options: RunOptions = RunOptions(),  # noqa: B008  (frozen)
    ) -> None:
        super().__init__()
        self.options = options
        self.input_names, self.output_names = program.graph.inputs, program.graph.outputs
        self.interpreter = Interpreter(program.graph, options)
        self.used_values = self.interpreter.used
        self.draws_random_numbers = any(map(may_be_random, program.graph.walk()))
        self.token_layers: frozenset[Node] = frozenset()  # the stages that may leave out a batch's padding
        self.constants: dict[str, Value] = {}
        self.weights: dict[str, Tensor] = {}  # parameters and buffers, by ONNX name
        for name, stored in program.stored.items():
            if isinstance(stored, StoredQuantised) and name not in trained and Compact.suits(stored):
                self.constants[name] = Compact(stored, options.device)
                continue
            value = self._in_compute_precision(value_of(stored.read()))
            key = f"weight_{len(self.weights)}"  # torch forbids dots in names
            if not isinstance(value, Tensor):
                self.constants[name] = value
            elif name in trained:
                self.weights[name] = parameter = nn.Parameter(value.to(options.device))
                self.register_parameter(key, parameter)
            elif name in buffers:
                self.weights[name] = value.to(options.device)
                self.register_buffer(key, self.weights[name])
            else:
                self.constants[name] = Known(value)
        self.eval()

    @cached_property
    def compact(self) -> dict[str, Compact]:
        """The frozen weights that stay quantised."""
        return {name: each for name, each in self.constants.items() if isinstance(each, Compact)}

    def load_quantised(self, name: str, grid: Grid, parts: Quantised) -> None:
        """Replace the numbers of a frozen quantised weight, in whichever form it is held."""
        if name in self.compact:
            self.compact[name].load(parts)
        else:
            self.weights[name].copy_(from_numpy(grid.dequantised(parts)))

    def fused(self) -> Self:
        """Run the layers that an exporter has expanded, such as LayerNorm and attention, as single kernels."""
        self.interpreter.fuse(self.constants)
        return self

    def part(self, graph: Graph) -> "OnnxModule":
        """Return a module for a part of this one's graph, which shares its tensors."""
        part = OnnxModule(Program(graph, {}), options=self.options)
        read = set(graph.captured())
        part.constants = {name: each for name, each in self.constants.items() if name in read}
        part.weights = {name: each for name, each in self.weights.items() if name in read}
        return part.fused()

    def forward(
        self,
        inputs: Mapping[str, Value],
        weights: Mapping[str, Tensor] | None = None,
        watch: NodeHook | None = None,
        packed: PackedPass | None = None,
    ) -> dict[str, Tensor]:
        """Compute the outputs, by name.

        `weights` replace the module's own for this pass. `watch` sees each node's results, and may replace them.
        With `packed`, the outputs are right only where they do not depend on the padding.
        """
        frame = CallFrame({**self.constants, **self.weights, **(weights or {})}, self.training, watch)
        fed = [self._in_compute_precision(inputs[name]) for name in self.input_names]
        with saving_only_levels() if self.compact and torch.is_grad_enabled() else nullcontext():
            outputs = packed.run(self.interpreter, frame, *fed) if packed else self.interpreter.run(frame, *fed)
        device = self.options.device
        return {name: to_device(value, device) for name, value in zip(self.output_names, outputs, strict=True)}

    def _in_compute_precision(self, value: Value) -> Value:
        if self.options.widen_halves and isinstance(value, Tensor):
            return widened(value)
        return value
