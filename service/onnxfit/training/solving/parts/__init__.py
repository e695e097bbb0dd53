"""The coordinates that the solver moves, for each kind of layer."""

from onnxfit.graph.estimators.layers import Layer
from onnxfit.training.solving.parts.base import LayerPart, Parametrisation, Plain, Surroundings
from onnxfit.training.solving.parts.dense import Dense
from onnxfit.training.solving.parts.forest import Forest, says_of_trees
from onnxfit.training.solving.parts.leaves import Leaves
from onnxfit.training.solving.parts.naive_bayes import Bernoulli, Gaussian
from onnxfit.training.solving.parts.svm import Svm

__all__ = ["LayerPart", "Parametrisation", "Plain", "Surroundings", "part_for"]


def part_for(layer: Layer, around: Surroundings) -> LayerPart:
    if layer.kind == "trees":
        says = says_of_trees(layer, around)
        return Leaves(layer, around) if says is None else Forest(layer, around, says)
    return {"dense": Dense, "kernel": Svm, "gaussian": Gaussian, "bernoulli": Bernoulli}[layer.kind](layer, around)
