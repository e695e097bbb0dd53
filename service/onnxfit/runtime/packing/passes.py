"""A forward pass that keeps values packed from one token-wise layer to the next.

A large dense layer packs its input. Layers that work token by token then run unchanged, on a batch of one long row, and
attention runs within each row's own tokens. Any other node gets its inputs padded again.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from onnxfit.graph.ir import MICROSOFT, ROUNDING, SHAPE_READERS, Node
from onnxfit.runtime.fusion import attention
from onnxfit.runtime.fusion.rules import DoesNotFit, require
from onnxfit.runtime.interpreter import CallFrame, Interpreter, NodeFailed, Stage
from onnxfit.runtime.kernels.attention import attend_within_rows, kernel_takes
from onnxfit.runtime.packing.tokens import Packed, Tokens
from onnxfit.runtime.quantised.compact import Compact
from onnxfit.runtime.values import CPU, Known, Unsupported, Value, to_device

LARGE_MATRIX = 2**14  # numbers. For a smaller layer, packing costs more than it saves.

# Fusion rules and operators whose result for a token depends on that token alone, if its features are on the last axis.
_TOKEN_WISE = (
    *("gelu", "tanh gelu", "silu", "gated silu", "layer norm", "rms norm"),
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"),
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Erf", "Cast", "Identity"),
    *("Relu", "LeakyRelu", "Elu", "Gelu", "Sigmoid", "Swish", "Mish", "Softplus", "Tanh"),
)


class PackedPass:
    """One pass over a batch's `tokens`. A stage is known by its last node.

    It tries to pack the `allowed` stages, or with None all of them, and lists in `packed_stages` those that it did.
    Shapes alone cannot show that an axis holds the tokens, or that the padding affects no loss. So a pass with None
    must be compared with an ordinary one, and then tells which stages to allow.
    """

    def __init__(self, tokens: Tokens, allowed: Collection[Node] | None) -> None:
        self.tokens, self.allowed = tokens, allowed
        self.packed_stages: set[Node] = set()
        self._packed: dict[str, Packed] = {}  # a value may be here, in the frame, or in both
        self._features: set[str] = set()  # the values that follow from weights, as no mask does
        self._frame = CallFrame({})

    def run(self, interpreter: Interpreter, frame: CallFrame, *inputs: Value) -> list[Value]:
        """Compute what `Interpreter.run` does, except on the padding."""
        self._frame, graph = frame, interpreter.graph
        self._features = {name for name, stored in frame.values.items() if type(stored) is not Known}
        frame.values.update(zip(graph.inputs, inputs, strict=True))
        for stage in interpreter.stages:
            if self._try_packed(stage):
                self.packed_stages.add(stage.node)
            else:
                for name in stage.reads:
                    self._padded(name)
                stage.run(frame)
            if stage.node.op_type not in SHAPE_READERS and not self._features.isdisjoint(stage.reads):
                self._features.update(stage.node.outputs)
            for name in stage.releases:
                frame.values.pop(name, None)
                self._packed.pop(name, None)
        return [self._padded(name) for name in graph.outputs]

    def _try_packed(self, stage: Stage) -> bool:
        """Run a stage on packed values. Returns False if it needs them padded."""
        if self.allowed is not None and stage.node not in self.allowed:
            return False
        kind = stage.fused.rule.name if stage.fused else stage.node.op_type
        if stage.node.domain not in ("", ROUNDING, MICROSOFT) or kind not in _RULES:
            return False
        try:
            _RULES[kind](self, stage)
        except (DoesNotFit, Unsupported, NodeFailed):  # if the model is at fault, the padded stage will say so
            return False
        return True

    def _dense(self, stage: Stage) -> None:
        products = [call.node for call in stage.calls if call.node.op_type in ("MatMul", "Gemm")]
        name, matrices = products[0].inputs[0], [product.inputs[1] for product in products]
        require(self._packed.keys().isdisjoint(matrices) and not products[0].attributes.get("transA"))
        shapes = list(map(self._shape_of_matrix, matrices))
        require(all(len(shape) == 2 for shape in shapes))
        if name not in self._packed:
            value = self._tensor(name)
            require(max(map(math.prod, shapes)) >= LARGE_MATRIX and value.is_floating_point())
            require(value.ndim == 2 or value.shape[:2] == (self.tokens.rows, self.tokens.width))
            self._packed[name] = Packed.of(value, int(value.ndim > 2), self.tokens)
        x = self._packed[name]
        require(x.axis < x.tensor.ndim - 1)
        operands = {other: self._lined_up(other, x) for other in stage.reads if other not in matrices}
        self._keep(x, self._compute(stage, operands | {matrix: self._frame.values[matrix] for matrix in matrices}))

    def _shape_of_matrix(self, name: str) -> Sequence[int]:
        matrix = self._padded(name)
        return matrix.shape if isinstance(matrix, Compact) else self._tensor(name).shape

    def _token_wise(self, stage: Stage) -> None:
        x = self._packed_input(stage.reads)
        self._keep(x, self._compute(stage, {name: self._lined_up(name, x) for name in stage.reads}))

    def _split(self, stage: Stage) -> None:
        x = self._packed_input(stage.node.inputs[:1])
        require(stage.node.attributes.get("axis", 0) % x.tensor.ndim not in (0, x.axis))
        self._keep(x, self._on_first_input(stage, x.tensor))

    def _transpose(self, stage: Stage) -> None:
        x, order = self._packed_input(stage.node.inputs), stage.node.attributes.get("perm")
        require(order and order[0] == 0)
        assert order
        self._packed[stage.node.outputs[0]] = replace(x, tensor=x.tensor.permute(order), axis=order.index(x.axis))

    def _reshape(self, stage: Stage) -> None:
        """Follow a Reshape that leaves the rows and their positions in front, on two axes or on one."""
        x, tokens = self._packed_input(stage.node.inputs[:1]), self.tokens
        require(x.axis <= 1)
        ((name, outline),) = self._on_first_input(stage, x.outline()).items()
        assert isinstance(outline, Tensor)
        if outline.shape[:2] == (tokens.rows, tokens.width):
            self._packed[name] = Packed(x.tensor.reshape(1, tokens.count, *outline.shape[2:]), 1, tokens)
        else:
            require(outline.shape[:1] == (tokens.rows * tokens.width,))
            self._packed[name] = Packed(x.tensor.reshape(tokens.count, *outline.shape[1:]), 0, tokens)

    def _read_shape(self, stage: Stage) -> None:
        self._frame.values |= self._on_first_input(stage, self._packed_input(stage.node.inputs).outline())

    def _attention(self, stage: Stage) -> None:
        assert stage.fused
        names = attention.operand_names(stage.fused)
        outlines = {name: self._packed[name].outline() for name in names if name in self._packed}
        values = {name: outlines[name] if name in outlines else self._padded(name) for name in stage.reads}
        found = attention.read(stage.fused.matched(values, CPU, self._frame.training))
        require(found.suits_the_cpu() and found.query.ndim == 4 and len(found.query) == self.tokens.rows)
        require(found.query.shape[2] == found.key.shape[3] == self.tokens.width)

        query, key, value = (self._on_axis(name, axis).by_token() for name, axis in zip(names, (2, 3, 2), strict=True))
        require(kernel_takes(query, key, value))
        attended = attend_within_rows(query, key, value, self.tokens.lengths, found.bias, found.scale)
        self._packed[stage.node.outputs[0]] = Packed(attended[None].transpose(1, 2), 2, self.tokens)

    def _packed_input(self, names: Collection[str]) -> Packed:
        """The first of these values that is packed."""
        for name in names:
            if name in self._packed:
                return self._packed[name]
        raise DoesNotFit

    def _on_axis(self, name: str, axis: int) -> Packed:
        """A value in its packed form, which has the tokens on this axis."""
        packed = self._packed.get(name) or Packed.of(self._tensor(name), axis, self.tokens)
        require(packed.axis == axis)
        return packed

    def _lined_up(self, name: str, x: Packed) -> Value:
        """A value in the form that broadcasts against packed `x` as it did against the padded one."""
        rank = x.tensor.ndim
        if packed := self._packed.get(name):
            require(packed.axis == x.axis and packed.tensor.ndim == rank)
            return packed.tensor
        value = self._tensor(name)
        require(value.ndim <= rank)
        shape = (1,) * (rank - value.ndim) + value.shape
        if shape[0] == shape[x.axis] == 1:  # the same for every token, as a weight is
            return self._frame.values[name]
        require(name in self._features)  # a mask is there to hide the padding, so it must be applied to that too
        return Packed.of(value.reshape(shape), x.axis, self.tokens).tensor

    def _padded(self, name: str) -> Value:
        values = self._frame.values
        if name not in values:
            values[name] = self._packed[name].padded()
        return values[name]

    def _tensor(self, name: str) -> Tensor:
        tensor = to_device(self._padded(name), CPU)
        if not isinstance(tensor, Tensor):
            raise DoesNotFit
        return tensor

    def _on_first_input(self, stage: Stage, first: Tensor) -> dict[str, Value]:
        """Run a single node on this tensor. Its other inputs are settings, such as sizes."""
        name, *others = stage.reads
        return self._compute(stage, {name: first} | {other: self._padded(other) for other in others})

    def _compute(self, stage: Stage, operands: Mapping[str, Value]) -> dict[str, Value]:
        """Run a stage on these values in place of the frame's, and return its results."""
        frame = CallFrame(dict(operands), self._frame.training)
        stage.run(frame)
        return {name: frame.values[name] for name in stage.node.outputs if name and name in frame.values}

    def _keep(self, x: Packed, results: Mapping[str, Value]) -> None:
        self._packed |= {name: x.with_tensor(result) for name, result in results.items()}


_RULES: dict[str, Callable[[PackedPass, Stage], None]] = {
    "dense": PackedPass._dense,
    "adapted dense": PackedPass._dense,
    "Gemm": PackedPass._dense,
    "attention": PackedPass._attention,
    "Split": PackedPass._split,
    "Transpose": PackedPass._transpose,
    "Reshape": PackedPass._reshape,
    **dict.fromkeys(SHAPE_READERS, PackedPass._read_shape),
    **dict.fromkeys(_TOKEN_WISE, PackedPass._token_wise),
}
