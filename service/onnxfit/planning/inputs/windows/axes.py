"""Reads from a forecaster's file which axis of an input is time, and how many steps it has."""

from dataclasses import dataclass

from onnxfit.data.binding import Shape, named_batch_axis
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import sequence_first_inputs
from onnxfit.graph.ir import Program
from onnxfit.schemas.descriptions import TensorInfo

_KEEPING_AXES = frozenset(
    {"Identity", "Cast", "Add", "Sub", "Mul", "Div", "Relu", "Tanh", "Log", "Clip", "Dropout", "Pad", "MatMul"}
    | {"LayerNormalization", "BatchNormalization", "InstanceNormalization", "Concat", "Slice"}
)


@dataclass(frozen=True)
class Axes:
    """One way to read an input's shape, which leaves out the batch. Any further axes have a size of 1."""

    shape: Shape
    time: int | None
    features: int | None  # the same axis as `time`, if it holds each step's features in turn

    @property
    def is_flat(self) -> bool:
        """Whether one axis holds the steps and their features, as that of a model on lagged columns does."""
        return self.time is not None and self.time == self.features

    @property
    def features_first(self) -> bool:
        return self.time is not None and self.features is not None and self.features < self.time

    def steps_for(self, features: int, open_steps: int | None) -> int | None:
        """How many steps of so many features the input takes. `open_steps` is for a time axis of any size.

        Returns None if they do not fit, or if the size is open and nothing settles it.
        """
        steps = 1 if self.time is None else self.shape[self.time]
        if self.is_flat and isinstance(steps, int):
            return None if steps % features else steps // features
        width = 1 if self.features is None else self.shape[self.features]
        if isinstance(width, int) and width != features:
            return None
        return steps if isinstance(steps, int) else open_steps

    def row_shape(self, steps: int, features: int) -> tuple[int, ...]:
        sizes = [1] * len(self.shape)
        for axis, size in ((self.time, steps), (self.features, features)):
            if axis is not None:
                sizes[axis] *= size
        return tuple(sizes)


def possible_axes(info: TensorInfo, model: OnnxFile) -> list[Axes]:
    """List the ways in which an input could hold steps and features, the likeliest first."""
    if info.shape is None:
        return [Axes([None, None], 0, 1)]
    batch = batch_axis(info, model)
    own = [axis for axis in range(len(info.shape)) if axis != batch]
    shape = [info.shape[axis] for axis in own]
    match [axis for axis, size in enumerate(shape) if size != 1]:
        case []:
            return [Axes(shape, None, None)]
        case [only] if len(shape) == 1:
            return [Axes(shape, only, only)]
        case [only] if only == len(shape) - 1 and isinstance(shape[only], int):
            return [Axes(shape, only, None), Axes(shape, None, only)]
        case [only]:
            return [Axes(shape, only, None)]
        case [first, second]:
            ways = [Axes(shape, first, second), Axes(shape, second, first)]
            if isinstance(shape[first], int) != isinstance(shape[second], int):  # a model has a set number of features
                return ways[1:] if isinstance(shape[first], int) else ways[:1]
            return ways[::-1] if _time_axis(model.program, info.name, len(info.shape)) == own[second] else ways
    return []


def batch_axis(info: TensorInfo, model: OnnxFile) -> int:
    shape = info.shape or []
    if info.name in sequence_first_inputs(model.program):
        return 1
    if (named := named_batch_axis(shape)) is not None:
        return named
    is_time_first = len(shape) == 3 and all(isinstance(size, int) for size in shape) and shape[0] != 1 == shape[1]
    return 1 if is_time_first else 0


def _time_axis(program: Program, name: str, rank: int) -> int | None:
    """The axis of an input along which its first recurrent layer or convolution runs, if the graph shows it."""
    reached = {name: list(range(rank))}  # for each value, which of the input's axes its own are
    for node in program.graph.nodes:
        axes = next((reached[source] for source in node.inputs if source in reached), None)
        if axes is None:
            continue
        if node.op_type in ("LSTM", "GRU", "RNN"):
            return axes[1 if node.attributes.get("layout") else 0]
        if node.op_type == "Conv" and rank == 3:
            return axes[2]
        order = node.attributes.get("perm", range(rank)[::-1])
        if node.op_type == "Transpose" and len(order) == rank:
            reached[node.outputs[0]] = [axes[axis] for axis in order]
        elif node.op_type in _KEEPING_AXES:
            reached[node.outputs[0]] = axes
    return None
