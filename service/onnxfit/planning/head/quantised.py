"""Gives a quantised last layer new weights, in the form that it had, so that the whole file stays quantised."""

from dataclasses import replace

import numpy as np

from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.ir import Node
from onnxfit.graph.quantised.grids import Grid, Quantised, are_powers_of_two
from onnxfit.graph.quantised.quantisers import Setting, Slot
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.stored import Array
from onnxfit.planning.head.editing import GraphEditor, set_attributes
from onnxfit.runtime.quantised.weights import WeightRounding

Place = tuple[Node, int]  # one input of a node of the float form


def store_layer(editor: GraphEditor, model: OnnxFile, layers: list[list[Place]], values: list[Array]) -> list[str]:
    """Store a layer's new matrix and biases, and return their names.

    `layers` has, for each layer that shares them, where it takes the matrix and then each bias.
    """
    names, growth = [], np.ones((), np.float32)
    for at, new in enumerate(values):
        wanted, places = "head.bias" if at else "head.weight", [layer[at] for layer in layers]
        stored = _quantised_behind(model, places)
        if stored is None:
            names.append(_store_floats(editor, model, places, wanted, new))
        elif stored.source.dtype == np.int32:
            names.append(_store_parts(editor, stored, wanted, *_integer_bias(stored, new, growth)))
        else:
            grid, parts = _quantised_afresh(stored, new)
            names.append(_store_parts(editor, stored, wanted, grid, parts))
            if not at:
                growth = parts.scale.reshape(-1) / stored.scale_and_zero()[0].flat[0]
    return names


def _quantised_behind(model: OnnxFile, places: list[Place]) -> StoredQuantised | None:
    """Return the quantised tensor that these inputs take, unless something else needs it too."""
    program, (node, position) = model.program, places[0]
    stored = program.stored.get(node.inputs[position])
    if isinstance(stored, StoredQuantised) and set(program.consumers[node.inputs[position]]) <= set(places):
        return stored
    return None


def _store_floats(editor: GraphEditor, model: OnnxFile, places: list[Place], wanted: str, values: Array) -> str:
    slots = []
    for node, position in places:
        maker = editor.maker(node.outputs[0])
        name = node.inputs[position]
        if maker.op_type == node.op_type:
            slots.append((maker, position))
        elif name in maker.input and not isinstance(model.program.stored.get(name), StoredQuantised):
            slots.append((maker, list(maker.input).index(name)))  # the float bias of an integer operator
        else:
            raise InvalidSpec(
                f"The last layer cannot be replaced, since {node.label} shares its quantised weights with another. "
                'Give "head": {"kind": "add"}.',
                "head_unsupported",
            )
    return editor.store_as_inputs(slots, wanted, values)


def _quantised_afresh(stored: StoredQuantised, values: Array) -> tuple[Grid, Quantised]:
    """Quantise weights of another shape, by the rules of the old ones, with scales that just cover them."""
    old_scale, old_zero = stored.scale_and_zero()
    grid = replace(stored.grid, shape=values.shape)
    rules = replace(WeightRounding.of(stored), grid=grid, shrinks=True)
    is_free = not are_powers_of_two(old_scale)
    rules = replace(rules, moves_scale=is_free, moves_zero=is_free and not stored.is_symmetric)
    scale, zero = (grid.spread(np.asarray(each)) for each in (np.abs(old_scale).max(), old_zero.flat[0]))
    if not values.any():  # a bias that is yet to be learned
        rules = replace(rules, moves_scale=False)
    return grid, rules.quantised(values.astype(np.float32), scale, zero)


def _integer_bias(stored: StoredQuantised, values: Array, growth: Array) -> tuple[Grid, Quantised]:
    """Round a bias whose scale is the input's times the matrix's. `growth` is the latter over its old first one."""
    grid = replace(stored.grid, shape=values.shape)
    if grid.axes:
        grid = replace(grid, axes=(int(np.argmax(values.shape)),))
    old_scale, _ = stored.scale_and_zero()
    scale = grid.spread(old_scale.flat[0] * (growth if grid.axes or growth.size == 1 else np.ones(())))
    levels = np.rint(values / scale.astype(np.float64)).clip(*stored.limits)
    return grid, Quantised(levels, scale, np.zeros_like(scale))


def _store_parts(editor: GraphEditor, stored: StoredQuantised, wanted: str, grid: Grid, parts: Quantised) -> str:
    """Put new levels, scales and zero points wherever the file took the old ones."""
    levels, scale, zero = stored.in_file_types(parts, grid)
    for setting, values, suffix in ((stored.scale, scale, "_scale"), (stored.zero, zero, "_zero_point")):
        like = setting if setting.copies else stored.scale  # torch's exporter fills zero points in, to that shape
        if setting.slots:
            _store_at(editor, setting.slots, wanted + suffix, _shaped_like(like, values, stored, grid))
    for slot in stored.slots:
        proto = editor.maker(slot.node.outputs[0])
        if slot.node.op_type == "MatMulNBits":
            set_attributes(proto, N=grid.shape[1])
            levels = levels.reshape(grid.shape[1], *stored.source.shape[1:])
        elif slot.node.op_type == "DequantizeLinear" and grid.axes and grid.axes != stored.grid.axes:
            set_attributes(proto, axis=grid.axes[0])
    editor.forget_shapes({name for slot in (*stored.slots, *stored.scale.slots) for name in slot.node.outputs})
    return _store_at(editor, stored.slots, wanted, levels)


def _shaped_like(setting: Setting, values: Array, stored: StoredQuantised, grid: Grid) -> Array:
    """Give new scales or zero points the arrangement of the old ones."""
    old = setting.values
    if old.size == 1 and not grid.block:
        return values.reshape(-1)[:1].reshape(old.shape)
    if old.ndim == 1:
        return values.reshape(-1)
    if stored.packing:
        return values
    if grid.block:
        return values.squeeze(grid.shared_axes)
    return values.reshape([-1 if size > 1 else 1 for size in old.shape])


def _store_at(editor: GraphEditor, slots: list[Slot], wanted: str, values: Array) -> str:
    places = [(editor.maker(slot.node.outputs[0]), slot.position) for slot in slots]
    return editor.store_as_inputs(places, wanted, values)
