"""Runs the groups of nodes into which exporters expand a layer as torch's own kernel for that layer."""

from collections.abc import Collection

from onnxfit.graph.ir import Graph
from onnxfit.runtime.fusion import activations, attention, dense, normalisation, pooling
from onnxfit.runtime.fusion.matching import Matcher
from onnxfit.runtime.fusion.rules import FusedGroup

# Attention comes before the dense layer, which would take its last product.
_RULES = (*attention.RULES, *normalisation.RULES, *activations.RULES, *dense.RULES, *pooling.RULES)


def find_fusions(graph: Graph, constants: Collection[str]) -> list[FusedGroup]:
    """Find the groups of nodes that can run as one kernel.

    No two share a node. `constants` are the stored tensors that never change.
    """
    return Matcher(graph, constants).find(_RULES)
