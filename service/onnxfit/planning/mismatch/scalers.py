"""Reads what a scaler inside the graph has stored of the data that the model was trained on."""

import math
from dataclasses import dataclass

import numpy as np

from onnxfit.data.lazy import Array
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.roles import Role, role_of
from onnxfit.planning.mismatch.sample import Sample, column_statistics

_KEEPING_COLUMNS = ("Identity", "Cast", "Reshape", "Flatten", "Imputer")
_MIN_MAX_MEAN, _MIN_MAX_DEVIATION = 0.35, 0.2  # of a usual column after scaling to 0 to 1
FITS, FAR_OFF = 0.5, 1.0  # distances. A mean that is off by two deviations gives 0.5.


@dataclass(frozen=True)
class ScalerStatistics:
    """The mean and the standard deviation that each feature had in training. NaN where the graph does not show it."""

    mean: Array
    deviation: Array

    @property
    def known(self) -> Array:
        return np.asarray(self.deviation > 0)

    def distances(self, mean: Array, deviation: Array) -> Array:
        """Compute Bhattacharyya distances to the stored statistics, broadcasting. 0 where there are none."""
        # A rare value may be absent from a sample, which makes its column constant.
        deviation = np.where(deviation > 0, deviation, self.deviation / 2)
        variance = deviation**2 + self.deviation**2
        distances = (mean - self.mean) ** 2 / (4 * variance) + np.log(variance / (2 * deviation * self.deviation)) / 2
        return np.where(self.known, distances, 0)

    def misfit(self, features: Array) -> Array:
        """Compute each column's distance to the statistics of its place."""
        return self.distances(*column_statistics(features))


def stored_statistics(sample: Sample) -> list[ScalerStatistics]:
    """Read the graph's scaler both as a standard and as a min-max one, which look alike. Empty if it has none."""
    factor, shift = _scaling(sample)
    known = np.isfinite(factor) & (factor > 0)
    # One factor for all columns, such as 1/255, says nothing about any one of them.
    if len(np.unique(factor[known])) < 2:
        return []
    # Factors of either sign are a layer's weights, and so are those that no layer follows.
    if (factor < 0).any() or not any(map(_is_layer, sample.model.program.graph.walk())):
        return []
    unit = np.where(known, 1 / factor, np.nan)
    return [
        ScalerStatistics(-shift * unit, unit),
        ScalerStatistics((_MIN_MAX_MEAN - shift) * unit, _MIN_MAX_DEVIATION * unit),
    ]


def _is_layer(node: Node) -> bool:
    return role_of(node, 1) is Role.MATRIX or node.op_type.startswith(("SVM", "TreeEnsemble"))


def _scaling(sample: Sample) -> tuple[Array, Array]:
    """Follow the features through the graph's first nodes, and give each one's factor and shift."""
    program, count = sample.model.program, sample.features.shape[1]
    factor, shift = np.full(count, np.nan), np.full(count, np.nan)
    # For each tensor and each of its columns: which feature it is, times what, plus what.
    tensors, start = {}, 0
    for name, feed in sample.feeds.items():
        width = math.prod(feed.row_shape)
        if len(feed.row_shape) <= 1:
            tensors[name] = np.stack([np.arange(start, start + width), np.ones(width), np.zeros(width)])
        start += width
    for node in program.graph.nodes:
        if tensors.keys().isdisjoint(node.inputs):
            continue
        columns = _follow(node, tensors, program)
        if columns is None:
            continue
        tensors[node.outputs[0]] = columns
        changed = columns[:, (columns[1] != 1) | (columns[2] != 0)]
        factor[changed[0].astype(int)], shift[changed[0].astype(int)] = changed[1:]
    return factor, shift


def _follow(node: Node, tensors: dict[str, Array], program: Program) -> Array | None:
    """Give the columns of the node's output, or None if it does more than pick, shift and scale them."""
    if node.op_type == "Concat" and tensors.keys() >= set(node.inputs):
        return np.hstack([tensors[name] for name in node.inputs])
    if (columns := tensors.get(node.inputs[0])) is None:
        return None
    if node.op_type in _KEEPING_COLUMNS:
        return columns
    width = columns.shape[1]
    stored = [program.stored.get(program.origin(name)) for name in node.inputs[1:]]
    constants = [value.read().ravel() for value in stored if value and math.prod(value.shape) <= width]
    if len(constants) < len(stored):
        return None
    if node.op_type == "ArrayFeatureExtractor" or (node.op_type == "Gather" and node.attributes.get("axis")):
        return columns.take(constants[0], axis=1, mode="wrap")
    change = _factor_and_shift(node, constants)
    if change is None or any(np.size(value) not in (1, width) for value in change):
        return None
    factor, shift = change
    return np.stack([columns[0], columns[1] * factor, columns[2] * factor + shift])


def _factor_and_shift(node: Node, constants: list[Array]) -> tuple[Array | float, Array | float] | None:
    """Read a node as `x * factor + shift`. None if it is another kind of operator."""
    match node.op_type:
        case "Add":
            return 1, constants[0]
        case "Sub":
            return 1, -constants[0]
        case "Mul":
            return constants[0], 0
        case "Div":
            return 1 / constants[0], 0
        case "Scaler":
            scale = np.array(node.attributes.get("scale", 1.0))
            return scale, -scale * np.array(node.attributes.get("offset", 0.0))
        case "BatchNormalization":
            scale = 1 / np.sqrt(constants[3])
            return scale, -scale * constants[2]
    return None
