"""Replaces a model's last layer with one for other classes, and fits the rest of the graph to it."""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto

from onnxfit.graph.estimators.mirrored_rows import is_mirrored
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import Label
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.reference_runner import ReferenceRunner
from onnxfit.graph.stored import Array
from onnxfit.planning.head.editing import GraphEditor, set_attributes
from onnxfit.planning.head.last_layer import RESHAPING, HeadTail, LastLayer, Shapes, is_lookup
from onnxfit.planning.head.quantised import store_layer
from onnxfit.random_streams import Stream, generator

_SIZES_AT = {"Reshape": 1, "Resize": 3}


def read_constant(model: OnnxFile, name: str) -> Array:
    """Read a constant. It may have to be computed, as a tied matrix's transpose is."""
    stored = model.program.stored.get(name)
    if stored:
        return stored.read()
    return np.asarray(ReferenceRunner(model, [name]).run({})[name])


def bias_inputs(program: Program, layer: Node, add: Node | None) -> list[tuple[Node, int]]:
    """List where a layer and any Add after it take a bias: the node, and the position among its inputs."""
    places = []
    if any(layer.inputs[2:]):
        places.append((layer, 2))
    if add:
        places.append((add, int(program.is_constant(add.inputs[1]))))
    return places


def fresh_rows(classes: int, width: int, seed: int) -> Array:
    """Draw the starting weights of new classes, with a row for each.

    They are small, so that the first gradients of an untrained head do little harm to the layers below it.
    """
    return generator(seed, Stream.HEAD_WEIGHTS).normal(0, 0.01, (classes, width))


@dataclass
class LayerReplacement:
    """The edit that gives a last layer other classes. A class that it already knew keeps its weights."""

    model: OnnxFile  # as it was; only read from
    editor: GraphEditor
    layer: LastLayer
    tail: HeadTail
    shapes: Shapes  # of the old values, on real rows
    known: list[Label] | None  # the old layer's classes, if the model names them
    classes: list[Label]
    seed: int

    def apply(self) -> list[str]:
        """Edit the graph, and return the names of the new weights."""
        self._fit_the_tail()
        self._fit_class_list_outputs()
        weights = self._linear_classifier() if self.layer.node.domain else self._product()
        changed = {name for node in (self.layer.node, *self.tail.nodes) for name in node.outputs} | {self.layer.scores}
        self.editor.forget_shapes({*changed, *self.layer.products(self.model.program)})
        for value in self.editor.graph.output:
            if value.name in changed:
                self._declare(value)
        self.editor.sort()
        return weights

    @property
    def _channels(self) -> int:
        """How many scores the new layer gives."""
        return len(self.classes)

    @property
    def _labels(self) -> Array:
        if all(isinstance(label, int) for label in self.classes):
            return np.array(self.classes, np.int64)
        return np.array([str(label) for label in self.classes], object)

    def _new_rows(self, rows: Array, bias: Array) -> tuple[Array, Array]:
        """Make the new matrix and bias from the old ones. Both matrices have a row for each class."""
        if len(rows) == 1:  # the softmax of these halves is the sigmoid of the whole
            rows, bias = rows * [[-0.5], [0.5]], bias * [-0.5, 0.5]
        new_rows = fresh_rows(len(self.classes), rows.shape[1], self.seed)
        new_bias = np.zeros(len(self.classes))
        names = [str(label) for label in self.known or ()]
        places = {}
        if len(names) == len(rows):
            places = {name: place for place, name in enumerate(names)}
        for place, label in enumerate(self.classes):
            if (old := places.get(str(label))) is not None:
                new_rows[place], new_bias[place] = rows[old], bias[old]
        return new_rows, new_bias

    def _product(self) -> list[str]:
        """Replace the matrix and the biases of a Gemm, a MatMul or a convolution."""
        node, add = self.layer.node, self.layer.add
        matrix = read_constant(self.model, node.inputs[1])
        by_column = node.op_type != "Conv" and not node.attributes.get("transB")
        rows = (matrix.swapaxes(0, 1) if by_column else matrix).astype(np.float64)
        places = bias_inputs(self.model.program, node, add)
        biases = [read_constant(self.model, owner.inputs[position]) for owner, position in places]
        new_rows, _ = self._new_rows(rows.reshape(len(rows), -1), np.zeros(len(rows)))
        new_rows = new_rows.reshape(-1, *rows.shape[1:]).astype(matrix.dtype)
        if by_column:
            new_rows = new_rows.swapaxes(0, 1)
        values = [new_rows]
        for (owner, _), bias in zip(places, biases, strict=True):
            # Exporters may repeat a bias for each row of a fixed batch, or store one number for all classes.
            old = np.resize(bias.astype(np.float64), len(rows))
            new = self._new_rows(rows.reshape(len(rows), -1), old)[1].astype(bias.dtype)
            spatial = rows.ndim - 2 if owner is add else 0
            values.append(new.reshape(-1, *[1] * spatial))
        return store_layer(self.editor, self.model, [[(node, 1), *places]], values)

    def _linear_classifier(self) -> list[str]:
        """Replace the coefficients, intercepts and labels of a LinearClassifier, which are attributes."""
        node, proto = self.layer.node, self.editor.maker(self.layer.scores)
        rows = read_constant(self.model, node.inputs[1]).reshape(-1, self.shapes[node.inputs[0]][-1])
        bias = read_constant(self.model, node.inputs[2]) if node.inputs[2] else np.zeros(len(rows))
        mirrored = is_mirrored(self.model.program, node)
        if node.attributes.get("post_transform") == "LOGISTIC" and (mirrored or len(rows) == 1):
            rows, bias = rows[-1:], bias[-1:]
            set_attributes(proto, post_transform="SOFTMAX", multi_class=1)
        rows, bias = self._new_rows(rows, bias)
        set_attributes(proto, coefficients=rows.reshape(-1).tolist(), intercepts=bias.tolist())
        self._name_classes(proto, "classlabels_ints")
        if proto.name == "head":  # from an earlier replacement: free the name, so that it gets no suffix
            proto.name = ""
        proto.name = self.editor.unused("head")
        return [f"{proto.name}.coefficients", f"{proto.name}.intercepts"]

    def _name_classes(self, node: NodeProto, for_integers: str) -> None:
        used = "classlabels_strings" if self._labels.dtype == object else for_integers
        set_attributes(node, **{"classlabels_strings": None, for_integers: None, used: self._labels.tolist()})

    def _fit_the_tail(self) -> None:
        """Change the nodes after the layer that depend on the classes' names or their number."""
        editor, tail = self.editor, self.tail
        one_score = self.shapes[self.layer.scores][1:] == (1,)
        for node in tail.nodes:
            made, proto = node.outputs[0], editor.maker(node.outputs[0])
            if made in tail.labels and is_lookup(self.model.program, node):
                editor.store_as_input(proto, 0, "class_labels", self._labels)
            elif made in tail.labels and node.op_type == "Cast":
                editor.turn(proto, "Identity", node.inputs)
            elif made not in tail.axes:
                continue
            elif node.op_type == "ZipMap":
                self._name_classes(proto, "classlabels_int64s")
            elif node.op_type == "Concat":
                editor.turn(proto, "Identity", node.inputs[1:])
            elif one_score and node.op_type == "Sigmoid":
                editor.turn(proto, "Softmax", node.inputs, axis=1)
            elif one_score and node.op_type in RESHAPING:
                editor.turn(proto, "Identity", node.inputs[:1])
            elif (position := _SIZES_AT.get(node.op_type)) and any(node.inputs[position:]):
                self._fit_sizes(proto, position, tail.axes[made], len(self.shapes[made]))

    def _fit_sizes(self, node: NodeProto, position: int, axis: int, rank: int) -> None:
        """Put the new number of classes into the sizes that a Reshape or a Resize is given."""
        if any(attribute.name == "axes" for attribute in node.attribute):  # a Resize of only the axes that it lists
            return
        name = node.input[position]
        sizes = read_constant(self.model, name) if self.model.program.is_constant(name) else np.ones(rank, np.int64)
        if len(sizes) and sizes[axis] > 0:
            self.editor.set_size(node, position, sizes, axis, self._channels)

    def _fit_class_list_outputs(self) -> None:
        """Renew any output that is the class list itself, as scikit-learn's converter can write one."""
        program = self.model.program
        for value in self.editor.graph.output:
            lists_classes = value.name in program.producers and program.is_constant(value.name)
            if lists_classes and read_constant(self.model, value.name).tolist() == self.known:
                labels = self.editor.store("class_labels", self._labels)
                self.editor.turn(self.editor.maker(value.name), "Identity", [labels])
                self.editor.forget_shapes([value.name])
                value.type.tensor_type.elem_type = self._label_type
                for dim in value.type.tensor_type.shape.dim:
                    dim.dim_value = len(self.classes)

    @property
    def _label_type(self) -> int:
        return TensorProto.STRING if self._labels.dtype == object else TensorProto.INT64

    def _declare(self, output: ValueInfoProto) -> None:
        """Update an output's declared type and shape."""
        if output.type.HasField("sequence_type"):
            output.type.sequence_type.elem_type.map_type.key_type = self._label_type
        elif output.name in self.tail.labels:
            output.type.tensor_type.elem_type = self._label_type
        elif output.name in self.tail.axes and (dims := output.type.tensor_type.shape.dim):
            axis = self.tail.axes[output.name]
            if self.shapes[self.layer.scores][1:] == (1,):
                del dims[1:]
            dim = dims[axis] if axis < len(dims) else dims.add()
            dim.dim_value = self._channels
