"""Finds how many steps a forecaster predicts, from the shape of its output."""

import math

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding
from onnxfit.data.lazy import Column
from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of, outputs_of
from onnxfit.graph.outputs.readings import final_activation
from onnxfit.planning.inputs.windows.axes import batch_axis
from onnxfit.planning.inputs.windows.each_step import axis_of_the_past, shape_of_a_step
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.spec import JobSpec
from onnxfit.targets.labels import distinct
from onnxfit.targets.output_and_target import squeezed
from onnxfit.targets.probing import probe_outputs

_MOST_CLASSES = 100


def forecast_output(spec: JobSpec, model: OnnxFile) -> TensorInfo:
    """The output that the first loss names, or else the first of floats that is no state."""
    outputs = outputs_of(model)
    if named := spec.losses[0].output:
        return next((each for each in outputs if each.name == named), TensorInfo(name=named, dtype="", shape=None))
    states = (spec.state or {}).values()
    return min(outputs, key=lambda each: ("float" not in each.dtype, each.name in states))


def declared_shape(output: TensorInfo, model: OnnxFile) -> tuple[int, ...] | None:
    """One row's shape of an output, without its axes of size 1, if the file states it."""
    first = inputs_of(model)[0]
    if output.shape is None or not first.shape:
        return None
    sizes = [size for size in output.shape if isinstance(size, int)]
    open_axes, batch = len(output.shape) - len(sizes), first.shape[min(batch_axis(first, model), len(first.shape) - 1)]
    if isinstance(batch, int) and not open_axes:
        if batch in sizes:
            sizes.remove(batch)
        return squeezed(tuple(sizes))
    return squeezed(tuple(sizes)) if open_axes == 1 and not isinstance(batch, int) else None


def observed_horizon(
    output: TensorInfo, targets: list[Column], spec: JobSpec, model: OnnxFile, binding: Binding, windows: ColumnDataset
) -> int:
    """Run the model on a few windows, to see what the file leaves open of its horizon."""
    assert spec.window
    is_fed = {*binding.rows, *binding.constants}.issuperset(model.program.graph.pruned([output.name]).inputs)
    probed = probe_outputs(model, [output.name], binding, windows) if is_fed and output.dtype else []
    if not probed or probed[0].row_shape is None:
        if spec.window.horizon:
            return spec.window.horizon
        raise InvalidSpec(
            f"The output {output.name!r} does not show how many steps the model predicts. Give `window.horizon`.",
            "shape_mismatch",
        )
    shape, axis = squeezed(probed[0].row_shape), axis_of_the_past(probed[0])
    if axis is not None:
        shape, given = shape_of_a_step(probed[0], axis), spec.window.horizon
        if given and math.prod(shape) == len(targets) and given <= probed[0].row_shape[axis]:
            return given
    return horizon_of(shape, output, targets, spec, model)


def horizon_of(
    shape: tuple[int, ...], output: TensorInfo, targets: list[Column], spec: JobSpec, model: OnnxFile
) -> int:
    """The steps in an output whose rows have this shape. Refuses targets or a `window.horizon` that it cannot hold."""
    assert spec.window
    given, loss = spec.window.horizon, spec.losses[0]
    has_classes = bool(shape) and len(targets) == 1 and _are_classes(targets[0], shape[-1], output, spec, model)
    if has_classes:
        return given or math.prod(shape[:-1])
    if loss.kind == "onnx":  # it may take any output, such as several quantiles for each step
        return given or math.prod(shape[:1])
    horizon, rest = divmod(math.prod(shape), len(targets))
    if rest or (len(shape) > 1 and len(targets) not in shape):
        raise InvalidSpec(
            f"The output {output.name!r} has rows of shape {list(shape)}, which are no steps of {len(targets)} "
            f"target{'s' * (len(targets) > 1)}. In `target`, list all columns that the model predicts, in its order.",
            "shape_mismatch",
        )
    if given not in (None, horizon):
        detail = f"`window.horizon` is {given:,} steps, but the model's output {output.name!r} has {horizon:,}."
        raise InvalidSpec(detail, "shape_mismatch")
    return horizon


def _are_classes(target: Column, width: int, output: TensorInfo, spec: JobSpec, model: OnnxFile) -> bool:
    """Whether an output's last axis holds the target's classes, and not its steps."""
    loss = spec.losses[0]
    if loss.kind not in (None, "focal"):
        return loss.kind == "cross_entropy"
    if target.dtype.kind == "U" or spec.classes or spec.head:
        return True
    if final_activation(model.program, output.name) in ("softmax", "log_softmax"):
        return True
    labels = distinct(target, width).tolist() if width <= _MOST_CLASSES else []
    if spec.window and spec.window.horizon:
        return spec.window.horizon != width and 0 < len(labels) <= width
    return width > 2 and labels == list(range(width))
