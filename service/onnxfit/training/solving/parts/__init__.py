"""The coordinates that the solver moves, for each kind of layer."""

from onnxfit.graph.estimators.layers import Layer
from onnxfit.training.solving.parts.base import LayerContext, LayerPart, Parametrisation, PlainTensor
from onnxfit.training.solving.parts.dense import DensePart
from onnxfit.training.solving.parts.forest import ForestPart, tree_weights
from onnxfit.training.solving.parts.leaves import LeavesPart
from onnxfit.training.solving.parts.naive_bayes import BernoulliBayesPart, GaussianBayesPart
from onnxfit.training.solving.parts.svm import SvmPart

__all__ = ["LayerContext", "LayerPart", "Parametrisation", "PlainTensor", "part_for"]


def part_for(layer: Layer, context: LayerContext) -> LayerPart:
    """Return the part that moves this kind of layer."""
    if layer.kind == "trees":
        tree_shares = tree_weights(layer, context)
        if tree_shares is None:
            return LeavesPart(layer, context)
        return ForestPart(layer, context, tree_shares)
    classes = {"dense": DensePart, "kernel": SvmPart, "gaussian": GaussianBayesPart, "bernoulli": BernoulliBayesPart}
    return classes[layer.kind](layer, context)
