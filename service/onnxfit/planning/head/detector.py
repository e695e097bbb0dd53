"""Gives a detector other classes. Its boxes, and the classes that it keeps, come out as before."""

import re
from dataclasses import dataclass

import numpy as np

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.detectors.decoder import OutputLayer
from onnxfit.graph.files import OnnxFile, StoredModel
from onnxfit.graph.interface import Label
from onnxfit.graph.outputs.class_lists import exporters_classes, record_classes, renew_exporters_lists
from onnxfit.graph.stored import Array
from onnxfit.planning.head.class_axes import ClassAxis, ClassFollower, cannot_follow
from onnxfit.planning.head.classes import check_all_differ
from onnxfit.planning.head.editing import GraphEditor
from onnxfit.planning.head.quantised import Place, store_layer
from onnxfit.planning.head.replace import bias_inputs, read_constant
from onnxfit.random_streams import Stream, generator
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.targets.detectors.classes import place_of, with_background
from onnxfit.targets.detectors.detector import Detector
from onnxfit.targets.detectors.probe import DecoderProbe

_WITH_SIZES = ("Reshape", "Slice")  # all their inputs but the first say how to rearrange it
_SPARE = re.compile(r"unused \d+")
_SWITCHED_OFF = -20.0  # on the bias of a score that no class has
_SPREAD = 3.0  # of the new classes' weights, over the size of the old ones


def detector_classes(given: list[Label] | int | None, in_the_data: list[Label]) -> list[Label]:
    """Settle the classes of objects for a detector's head. Any background keeps its place, and is not among them."""
    if isinstance(given, int) and given != len(in_the_data):
        detail = f"The head is to have {given} classes, but the data has {len(in_the_data)}: {listed(in_the_data)}."
        raise InvalidSpec(f"{detail} List the classes in `head.classes`, or leave it out.", "unknown_class")
    classes = given if isinstance(given, list) else in_the_data
    check_all_differ(classes)
    if not classes:
        raise InvalidSpec("The data has no objects, so a head has no classes to learn.", "single_class")
    return classes


def with_classes(
    source: StoredModel,
    model: OnnxFile,
    detector: Detector,
    probe: DecoderProbe,
    known: list[Label],
    classes: list[Label],
    seed: int,
) -> tuple[OnnxFile, list[str], list[Label]]:
    """Edit a copy of `model`. Returns it, the names of its new weights, and the name of each of its scores.

    Some graphs are built for their number of classes, as an NMS with a branch for each is. Those keep that number, and
    the scores that are left over are switched off.
    """
    whole, spare = source.read(), 0
    try:
        weights = _Replacement(model, GraphEditor(whole.proto), detector, probe, known, classes, seed).apply()
    except InvalidSpec:
        whole, spare = source.read(), detector.class_count - len(classes)
        if spare <= 0:
            raise
        weights = _Replacement(model, GraphEditor(whole.proto), detector, probe, known, classes, seed, spare).apply()
    classes = [*classes, *(f"unused {number + 1}" for number in range(spare))]
    names = with_background(classes, detector.layout.background)
    record_classes(whole, [detector.reading.output], names)
    if len(exporters_classes(model) or ()) > detector.class_count:  # it names the background too
        renew_exporters_lists(whole, detector.class_count + 1, names)
    else:
        renew_exporters_lists(whole, detector.class_count, classes)
    return whole, weights, names


@dataclass
class _Replacement:
    """The edit that gives each layer of scores a channel for each of the new classes."""

    model: OnnxFile  # as it was; only read from
    editor: GraphEditor
    detector: Detector
    probe: DecoderProbe
    known: list[Label]  # the old classes of objects, if they have names
    classes: list[Label]
    seed: int
    spare: int = 0  # how many scores follow the classes', and are never to win

    def apply(self) -> list[str]:
        """Edit the graph, and return the names of the new weights."""
        layers = self._score_layers()
        if len(self.classes) + self.spare != self.detector.class_count:
            self._fit_the_decoder(layers)
        # The feature maps may share their layer, and must go on doing so.
        sharing: dict[tuple[str, ...], list[OutputLayer]] = {}
        for layer in layers:
            old = tuple(self.model.program.origin(node.inputs[position]) for node, position in self._weights_of(layer))
            sharing.setdefault(old, []).append(layer)
        names = []
        for first, *others in sharing.values():
            values = self._renewed(first, layers[first])
            names += store_layer(self.editor, self.model, list(map(self._weights_of, [first, *others])), values)
        self.editor.sort()
        return names

    def _weights_of(self, layer: OutputLayer) -> list[Place]:
        return [(layer.node, 1), *bias_inputs(self.model.program, layer.node, layer.add)]

    def _score_layers(self) -> dict[OutputLayer, ClassAxis]:
        """Trace the classes' scores back to the channels of the last layers."""
        layout, count = self.detector.layout, self.detector.class_count
        found = {}
        for table in self.detector.reading.tables[-1]:
            end = table.columns[1] - (layout.background == "last")
            sources = self.probe.sources(table.only(end - count, end))
            if sources is None:
                detail = f"The scores {table.value!r} are not a last layer's own, so no head can replace them."
                raise InvalidSpec(detail, "head_unsupported")
            layers, positions = sources
            for index in np.unique(layers).tolist():
                layer = self.probe.decoder.layers[index]
                own = positions[layers[:, 0] == index]
                channels = own // self.probe.cells(layer) if layer.has_cells else own % self.probe.channels(layer)
                found[layer] = self._place_in(layer, np.unique(channels, axis=0))
        return found | self._earlier_layers(found)

    def _earlier_layers(self, found: dict[OutputLayer, ClassAxis]) -> dict[OutputLayer, ClassAxis]:
        """A set's graph may stack the scores of all its decoder's layers, and then take the last."""
        boxes, *_, scores = (group[0] for group in self.detector.reading.tables)
        if not self.probe.is_of_queries(scores):
            return {}
        last, place = next(iter(found.items()))
        others = set(self.probe.layers_behind(scores.value)) - set(self.probe.layers_behind(boxes.value))
        alike = [layer for layer in others if self.probe.shapes[layer.result] == self.probe.shapes[last.result]]
        return {layer: place for layer in self.probe.decoder.layers if layer in alike}

    def _place_in(self, layer: OutputLayer, channels: Array) -> ClassAxis:
        """`channels` has a row for each anchor of a cell, with the channel of each class."""
        anchors, count = channels.shape
        period, start = self.probe.channels(layer) // anchors, int(channels[0, 0])
        is_regular = np.array_equal(channels, start + period * np.arange(anchors)[:, None] + np.arange(count))
        if not is_regular or layer.node.op_type == "ConvTranspose" or layer.node.attributes.get("group", 1) != 1:
            raise cannot_follow(layer.node)
        return ClassAxis(1 if layer.has_cells else len(self.probe.shapes[layer.result]) - 1, start, period)

    def _fit_the_decoder(self, layers: dict[OutputLayer, ClassAxis]) -> None:
        """Change the nodes and the declared shapes that depend on the number of classes."""
        program, editor = self.model.program, self.editor
        nodes = program.graph.nodes[min(program.graph.nodes.index(layer.node) for layer in layers) :]
        nodes = [node for node in nodes if set(program.inputs_behind(node.outputs[0])) <= self.probe.feeds.keys()]
        sizes = [name for node in nodes if node.op_type in _WITH_SIZES for name in node.inputs[1:] if name]
        sizes += [node.inputs[1] for node in nodes if node.op_type == "Gather" and program.is_constant(node.inputs[1])]
        sizes += [node.inputs[0] for node in nodes if node.op_type == "ConstantOfShape"]
        joined = [name for node in nodes if node.op_type == "Concat" for name in node.inputs]
        values = self._values([*sizes, *joined, *(name for node in nodes for name in node.outputs if name)])
        shapes = {name: each.shape for name, each in values.items()}
        constants = {name: values[name] for name in sizes}
        follower = ClassFollower(editor, shapes, constants, self.detector.class_count, len(self.classes))
        follower.axes.update({layer.result: place for layer, place in layers.items()})
        for node in program.graph.nodes:
            follower.follow(node)
        editor.forget_shapes({name for node in nodes for name in node.outputs})
        for value in editor.graph.output:
            dims = value.type.tensor_type.shape.dim
            if value.name in follower.axes and dims and dims[follower.axes[value.name].axis].dim_value:
                dims[follower.axes[value.name].axis].dim_value = follower.new_size(value.name)

    def _values(self, names: list[str]) -> dict[str, Array]:
        stored = self.model.program.stored
        runner = reference_runner_for(self.model.for_inference(), [name for name in names if name not in stored])
        computed = runner.run(self.probe.feeds)
        values = {name: each for name, each in computed.items() if isinstance(each, np.ndarray)}
        return values | {name: stored[name].view() for name in names if name in stored}

    def _renewed(self, layer: OutputLayer, place: ClassAxis) -> list[Array]:
        """Make a layer's matrix and any biases for the new classes."""
        matrix, *biases = (
            read_constant(self.model, node.inputs[position]) for node, position in self._weights_of(layer)
        )
        by_column = not layer.has_cells and not layer.node.attributes.get("transB")
        rows = self._new_channels(matrix.T if by_column else matrix, place, spread=_SPREAD)
        values = [np.ascontiguousarray(rows.T if by_column else rows)]
        for bias in biases:
            channels = self._new_channels(np.resize(bias, self.probe.channels(layer)), place, for_spare=_SWITCHED_OFF)
            spatial = matrix.ndim - 2 if layer.add else 0
            values.append(channels.reshape(-1, *[1] * spatial))
        return values

    def _new_channels(self, old: Array, place: ClassAxis, spread: float = 0, for_spare: float = 0) -> Array:
        """New classes start around the mean of the old ones, and so already prefer objects to the background."""
        periods = old.reshape(-1, place.period, *old.shape[1:])
        before, classes, after = np.split(periods, [place.start, place.start + self.detector.class_count], axis=1)
        in_use = [not _SPARE.fullmatch(str(label)) for label in self.known]
        used = (classes[:, in_use] if any(in_use) else classes).astype(np.float64)
        mean, size = used.mean(axis=1), np.sqrt(np.square(used).mean())
        places = [place_of(label, self.known) for label in self.classes]
        fresh = iter(self._around(mean, spread * size, places.count(None)))
        new = [next(fresh) if kept is None else classes[:, kept] for kept in places]
        classes = np.stack([*new, *[mean + for_spare] * self.spare], axis=1).astype(old.dtype)
        return np.concatenate([before, classes, after], axis=1).reshape(-1, *old.shape[1:])

    def _around(self, mean: Array, deviation: float, count: int) -> list[Array]:
        """Draw the weights of `count` classes, whose mean is `mean`.

        Classes that start equal send the layers below no gradient that tells them apart, for hundreds of steps.
        """
        draws = generator(self.seed, Stream.HEAD_WEIGHTS).normal(0, deviation, (count, *mean.shape))
        return [mean + (draw - draws.mean(axis=0)) for draw in draws]
