"""Gives a segmenter a new head, for a column of masks. Its scores may be a sum of layers, or have a single channel."""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, ValueInfoProto

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.interface import Label
from onnxfit.graph.outputs.class_lists import classes_of, record_classes, renew_exporters_lists
from onnxfit.graph.outputs.decisions import decision_behind
from onnxfit.graph.stored import Array
from onnxfit.planning.head.classes import HeadTarget, check_all_differ
from onnxfit.planning.head.editing import GraphEditor
from onnxfit.planning.head.last_layer import (
    RESHAPING,
    HeadTail,
    LastLayer,
    Shapes,
    cannot_follow,
    find_summed_layers,
    follow,
    nodes_after,
)
from onnxfit.planning.head.replace import LayerReplacement
from onnxfit.planning.head.sample import HeadSample
from onnxfit.spec import Head
from onnxfit.targets.masks import (
    are_numbered,
    own_names,
    padded,
    pixel_layouts,
    places_among,
    rank_of_a_segmenters_output,
)
from onnxfit.targets.output_and_target import squeezed

_SOFTMAX_OF_ONE_AXIS = 13  # the opset since which a Softmax leaves the later axes alone


@dataclass(frozen=True)
class SegmenterHead:
    """A segmenter's new head, with every choice made."""

    model: OnnxFile  # as it was
    spec: Head
    output: str
    classes: list[Label]
    known: list[Label] | None  # the old layers' classes, spelt as the new ones are
    layers: list[LastLayer]  # whose scores add up to the output's
    shapes: Shapes

    @property
    def kept(self) -> tuple[int, ...]:
        """The places of the classes that keep their weights."""
        return tuple(place for place, label in enumerate(self.classes) if label in (self.known or ()))

    def put_into(self, whole: OnnxFile, seed: int) -> list[str]:
        """Edit a copy of the model, and return the names of the new weights."""
        program, first = self.model.program, self.layers[0]
        old_channels = self.shapes[first.scores][first.axis]
        channels = 1 if self.spec.one_channel else len(self.classes)
        tail = HeadTail([], {}, set())  # as many channels as before need no change after the layers
        if channels != old_channels:
            tail = follow(program, self.layers, self.shapes)

        editor, weights = GraphEditor(whole.proto), []
        for layer in self.layers:
            edit = _SegmenterReplacement(self.model, editor, layer, tail, self.shapes, self.known, self.classes, seed)
            edit.has_one_channel = channels == 1
            weights += edit.apply()
            tail = HeadTail([], {}, set())  # the first edit has fitted it

        changed = downstream(program, [layer.scores for layer in self.layers])
        record_classes(whole, [name for name in program.graph.outputs if name in changed], self.classes)
        renew_exporters_lists(whole, old_channels, self.classes)
        return weights


def choose_segmenter_head(
    head: Head,
    model: OnnxFile,
    outputs: list[str],
    sample: HeadSample,
    target: HeadTarget,
    given: list[Label] | int | None,
) -> SegmenterHead:
    """Choose the output that takes the head, and the head's classes. `given` are those that the spec names."""
    output, layers, shapes = _main_output(model, outputs, sample, target)
    old_channels = shapes[layers[0].scores][layers[0].axis]
    classes = _classes(target, given)
    one_channel = head.one_channel
    if one_channel is None:
        one_channel = old_channels == 1 and len(classes) == 2
    if one_channel and len(classes) > 2:
        raise InvalidSpec(f"`head.one_channel` needs two classes, but there are {len(classes)}: {listed(classes)}.")
    old_count = max(old_channels, 2)
    named = own_names(classes_of(model, output), old_count)
    known, numbered = _known_classes(head, named, classes, old_count)
    chosen = Head(kind="replace", output=output, classes=classes, numbered=numbered, one_channel=one_channel)
    return SegmenterHead(model, chosen, output, classes, known, layers, shapes)


def _main_output(
    model: OnnxFile, outputs: list[str], sample: HeadSample, target: HeadTarget
) -> tuple[str, list[LastLayer], Shapes]:
    """Find the output that the model's callers use, with its last layers and the shapes of the values after them."""
    program = model.program
    scores = {name: decision.scores if (decision := decision_behind(program, name)) else name for name in outputs}
    layers = {name: find_summed_layers(program, scores[name]) for name in outputs}
    wanted = list(scores.values())
    for layer in (layer for summed in layers.values() for layer in summed):
        wanted += [layer.scores, *(node.outputs[0] for node in nodes_after(program, layer))]
    computable = [name for name in dict.fromkeys(wanted) if set(program.inputs_behind(name)) <= sample.feeds.keys()]
    shapes = {name: np.shape(value) for name, value in sample.run(model, computable).items()}

    mask_size = target.dataset.row_shape(target.columns)
    ranks = {}
    for name in outputs:
        shape = squeezed(shapes[scores[name]])
        if layouts := pixel_layouts(shape[1:] if sample.rows > 1 else shape, mask_size):
            ranks[name] = rank_of_a_segmenters_output(program, name, layouts[0])
    if not ranks:
        raise InvalidSpec(
            f"No output among {listed(outputs)} has scores for the pixels of the target {target.columns[0]!r}, whose "
            f"masks have the shape {list(mask_size)}. The model does not seem to be a segmenter.",
            "shape_mismatch",
        )
    output = max(ranks, key=ranks.__getitem__)
    if not layers[output]:
        raise InvalidSpec(
            f"The output {output!r} does not come from a last layer that can be replaced: a Conv, a ConvTranspose or "
            "a MatMul, or a sum of such layers. Export the model with as many classes as the masks have.",
            "head_unsupported",
        )
    return output, layers[output], shapes


def _classes(target: HeadTarget, given: list[Label] | int | None) -> list[Label]:
    """Settle the head's classes. The loss checks later that every class in the masks has a place among them."""
    in_data = target.mask_classes or []
    if not isinstance(given, list):
        return padded(in_data, given or max(len(in_data), 2))
    check_all_differ(given)
    return given


def _known_classes(
    head: Head, named: list[Label] | None, classes: list[Label], count: int
) -> tuple[list[Label] | None, bool]:
    """Return the `count` classes of the old layers, and whether they were only matched by their numbers."""
    if named and not are_numbered(classes):
        places = places_among(named, classes)
        return [name if place is None else classes[place] for name, place in zip(named, places, strict=True)], False
    numbered = head.numbered
    if numbered is None:
        numbered = count == len(classes) or (are_numbered(classes) and count < len(classes))
    if numbered:
        return padded(classes, count), True
    return None, False


class _SegmenterReplacement(LayerReplacement):
    """Also turns one channel into several, and several into one."""

    has_one_channel = False

    @property
    def _channels(self) -> int:
        return 1 if self.has_one_channel else len(self.classes)

    @property
    def _had_one_channel(self) -> bool:
        return self.shapes[self.layer.scores][self.layer.axis] == 1

    def _new_rows(self, rows: Array, bias: Array) -> tuple[Array, Array]:
        rows, bias = super()._new_rows(rows, bias)
        if self.has_one_channel:  # the sigmoid of the difference is the softmax of the two
            return rows[1:] - rows[:1], bias[1:] - bias[:1]
        return rows, bias

    def _fit_the_tail(self) -> None:
        super()._fit_the_tail()
        editor, axes = self.editor, self.tail.axes
        for node in self.tail.nodes:
            made, proto = node.outputs[0], editor.maker(node.outputs[0])
            if self.has_one_channel and node.op_type in ("ArgMax", "LogSoftmax"):
                raise cannot_follow(node)
            if self.has_one_channel and node.op_type == "Softmax":
                editor.turn(proto, "Sigmoid", node.inputs)
            if not self._had_one_channel or made not in axes:
                continue
            if node.op_type == "Sigmoid":
                self._turn_into_softmax(proto, axes[made], self._rank_with_channels(made))
            elif node.op_type in RESHAPING and self._is_squeezed(made):
                editor.turn(proto, "Identity", node.inputs[:1])
            elif node.op_type in RESHAPING and self._moves_channel_last(node.inputs[0], made):
                # Exporters move a single channel to the end with a Reshape, which would scramble several.
                editor.turn(proto, "Transpose", node.inputs[:1], perm=[0, 2, 3, 1])

    def _is_squeezed(self, name: str) -> bool:
        """Whether a value has lost the axis of its single channel. It gets that back."""
        return self.shapes[name][self.tail.axes[name]] != 1

    def _moves_channel_last(self, source: str, made: str) -> bool:
        """Whether a value is its source with the channel behind the height and the width."""
        has_same_rank = len(self.shapes[made]) == len(self.shapes[source])
        return has_same_rank and self.tail.axes[source] == 1 and self.tail.axes[made] == 3

    def _rank_with_channels(self, name: str) -> int:
        return len(self.shapes[name]) + self._is_squeezed(name)

    def _turn_into_softmax(self, node: NodeProto, axis: int, rank: int) -> None:
        editor, last = self.editor, rank - 1
        if axis == last or editor.opset >= _SOFTMAX_OF_ONE_AXIS:
            editor.turn(node, "Softmax", list(node.input), axis=axis)
            return
        swapped = list(range(rank))
        swapped[axis], swapped[last] = last, axis
        classes_last = editor.add("Transpose", list(node.input), perm=swapped)
        editor.turn(node, "Transpose", [editor.add("Softmax", [classes_last], axis=last)], perm=swapped)

    def _declare(self, output: ValueInfoProto) -> None:
        dims = output.type.tensor_type.shape.dim
        if self._had_one_channel and dims and output.name in self.tail.axes and self._is_squeezed(output.name):
            dims.insert(1, type(dims[0])())
        super()._declare(output)
