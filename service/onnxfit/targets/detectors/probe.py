"""Runs a detector's decoder on made-up results of its last layers, to see what it does with them."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.detectors.decoder import Decoder, OutputLayer, has_nms, own_resizing
from onnxfit.graph.detectors.tables import ACTIVATIONS, Table
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.ir import ROUNDING, Graph, Node, Program
from onnxfit.graph.stored import Array, is_float
from onnxfit.runtime.batches import as_values
from onnxfit.runtime.interpreter import NodeFailed, RunOptions
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import to_numpy

Values = dict[str, Array]
_MOST_CHANNELS = 4
_OPTIONS = RunOptions(widen_halves=True, onnxruntime_helps=True)


class DecoderProbe:
    """The values of a decoder for the first image of a call, in several runs.

    The runs that are named `raw` leave out each Sigmoid and Softmax.
    """

    def __init__(self, program: Program, learned: Collection[str], feeds: Mapping[str, Array], rows: int) -> None:
        """`learned` names the weights. `feeds` has the inputs of one call of the graph, on so many `rows`."""
        self.program, self.feeds, self._rows = program, feeds, rows
        self.decoder = decoder = Decoder.of(program, learned)
        self._graph = Graph([], decoder.values, decoder.nodes)
        from_outside = [name for name in self._graph.captured() if name not in program.stored]
        images = own_resizing(program) or ()
        whole = self._run(program.graph.pruned(dict.fromkeys([*from_outside, *decoder.values, *images])), feeds)
        # If the graph resizes its image: the height and the width after that, and after any padding.
        self.inner_sizes = [_size_of(whole[name].shape) for name in images]
        self._outside = {name: whole[name] for name in from_outside}
        self.shapes = {name: values.shape for name, values in whole.items()}  # for the whole call
        self.real = self._of_the_first_image(whole)

    @cached_property
    def at_zero(self) -> Values:
        """With all results of the last layers at 0, the boxes are the anchors."""
        return self._decode(np.zeros(self._starts[-1]), raw=False)

    @cached_property
    def raw_at_zero(self) -> Values:
        return self._decode(np.zeros(self._starts[-1]), raw=True)

    @cached_property
    def at_random(self) -> Values:
        return self._decode(self._noise, raw=False)

    @cached_property
    def raw_at_random(self) -> Values:
        return self._decode(self._noise, raw=True)

    @cached_property
    def raw_on_the_image(self) -> Values:
        results = [self.real[layer.result].reshape(-1) for layer in self.decoder.layers]
        return self._decode(np.concatenate(results), raw=True)

    def tables(self, names: Collection[str]) -> Iterator[Table]:
        """Yield the ways to read those of these values that hold floats, in the graph's order."""
        for name, values in self.real.items():
            if name in names:
                yield from Table.ways_to_read(name, values.shape)

    def raw(self, table: Table) -> Table:
        """The same table, read from before its activations."""
        nodes = self._graph.pruned([table.value]).nodes
        return replace(table, skipped=tuple(node.outputs[0] for node in nodes if node.op_type in ACTIVATIONS))

    def layers_behind(self, value: str) -> list[OutputLayer]:
        read = self._graph.pruned([value]).captured()
        return [layer for layer in self.decoder.layers if layer.result in read]

    def is_of_queries(self, table: Table) -> bool:
        """Whether a table's candidates are a set's queries, as DETR's are, and not the cells of feature maps."""
        return not any(layer.has_cells for layer in self.layers_behind(table.value))

    def sources(self, table: Table) -> tuple[Array, Array] | None:
        """For each entry of a table, the last layer that it comes from, and its position in that one's result.

        Returns None unless the decoder only moves these numbers about, and perhaps activates them.
        """
        places = table.take(self._raw_at_places[table.value])
        if not ((places >= 0) & (places < len(self._noise))).all():
            return None
        places = places.astype(np.int64)
        if not np.array_equal(self._noise[places], table.take(self.raw_at_random[table.value])):
            return None
        layers = np.searchsorted(self._starts, places, side="right") - 1
        return layers, places - self._starts[layers]

    def cells(self, layer: OutputLayer) -> int:
        """How many places a layer gives its channels for."""
        return self.real[layer.result].size // self.channels(layer)

    def channels(self, layer: OutputLayer) -> int:
        return self.shapes[layer.result][1 if layer.has_cells else -1]

    @cached_property
    def _starts(self) -> Array:
        """Where each last layer's numbers start when all are in a row, and last where they end."""
        return np.cumsum([0, *(self.real[layer.result].size for layer in self.decoder.layers)])

    @cached_property
    def _noise(self) -> Array:
        return np.random.default_rng(0).standard_normal(self._starts[-1], np.float32)

    @cached_property
    def _raw_at_places(self) -> Values:
        return self._decode(np.arange(self._starts[-1]), raw=True)

    def _decode(self, numbers: Array, raw: bool) -> Values:
        """Run the decoder as if the last layers had given these numbers for each image."""
        feeds = dict(self._outside)
        for layer, own in zip(self.decoder.layers, np.split(numbers, self._starts[1:-1]), strict=True):
            feeds[layer.result] = np.tile(own.astype(np.float32), self._rows).reshape(self.shapes[layer.result])
        nodes = [_skipped(node, raw) for node in self.decoder.nodes]
        return self._of_the_first_image(self._run(Graph(list(feeds), self.decoder.values, nodes), feeds))

    @torch.no_grad()
    def _run(self, graph: Graph, feeds: Mapping[str, Array]) -> Values:
        stored = {name: self.program.stored[name] for name in graph.captured()}
        results = OnnxModule(Program(graph, stored), options=_OPTIONS)(as_values(feeds))
        return {name: to_numpy(each) for name, each in results.items() if isinstance(each, torch.Tensor)}

    def _of_the_first_image(self, results: Values) -> Values:
        values = {}
        for name in self.decoder.values:
            if name not in results or not is_float(results[name].dtype) or not math.prod(results[name].shape):
                continue
            if self._rows == 1:
                values[name] = results[name]
            elif results[name].shape[:1] == (self._rows,):
                values[name] = results[name][0]
        return values


def detector_results(model: OnnxFile, learned: Collection[str]) -> list[str]:
    """The results of a detector's last layers. Inputs that they do not need only serve its post-processing."""
    if not (layers := Decoder.of(model.program, learned).layers):
        raise InvalidSpec("The target holds boxes, but the model has no layer that could give any.", "not_a_detector")
    results = [layer.result for layer in layers]
    if has_nms(model.program.graph.pruned(results)):
        raise InvalidSpec(
            "The model is a two-stage detector, as Faster R-CNN is: its last layers judge the boxes that an NMS has "
            "picked. onnxfit cannot train that on boxes.",
            "not_a_detector",
        )
    return results


def probe_decoder(model: OnnxFile, learned: Collection[str], feeds: Mapping[str, Array], rows: int) -> DecoderProbe:
    """Run a model on the inputs of one call. `learned` names its weights."""
    needed = model.program.graph.pruned(detector_results(model, learned)).inputs
    if unbound := [name for name in needed if name not in feeds]:
        detail = f"Nothing feeds the model's input {listed(unbound)}. In `inputs`, give it a constant."
        raise InvalidSpec(detail, "unbound_input")
    try:
        return DecoderProbe(model.program, learned, feeds, rows)
    except NodeFailed as failure:
        raise InvalidSpec(f"The model does not run on the first image. At {failure}.", "model_fails") from None


def _size_of(images: tuple[int, ...]) -> tuple[int, int]:
    """The height and the width in a shape that has its channels first or last."""
    height, width = images[-3:-1] if images[-1] <= _MOST_CHANNELS else images[-2:]
    return height, width


def _skipped(node: Node, raw: bool) -> Node:
    """Leave out a quantised decoder's rounding, which would cut made-up numbers off, and if `raw`, an activation."""
    if node.domain != ROUNDING and not (raw and node.op_type in ACTIVATIONS):
        return node
    return Node("Identity", node.inputs[:1], node.outputs, opset=16)
