"""Recognises scikit-learn's naive Bayes classifiers, whose tensors only make sense together."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnxfit.graph.ir import Node, Program
from onnxfit.graph.stored import is_float


@dataclass(frozen=True)
class NaiveBayes:
    """A naive Bayes classifier in a graph, with the names of its input and its stored tensors."""

    kind: Literal["gaussian", "bernoulli"]
    features: str
    last: Node  # it gives each class's joint log-likelihood
    # Gaussian: the means, the variances and the logarithm of the normaliser. Bernoulli: the log-probabilities.
    likelihood: tuple[str, ...]
    priors: str

    @property
    def weights(self) -> tuple[str, ...]:
        return (*self.likelihood, self.priors)


def find_naive_bayes(program: Program) -> list[NaiveBayes]:
    """Find the Gaussian and Bernoulli classifiers. Multinomial and complement naive Bayes are plain linear layers."""
    starts = (node for node in program.graph.nodes if node.op_type == "Sub")
    matches = (_gaussian(program, node) or _bernoulli(program, node) for node in starts)
    return [match for match in matches if match and all(name in program.stored for name in match.weights)]


def category_tables(program: Program) -> list[str]:
    """Find the tables of a categorical naive Bayes: for each class, the log-probabilities of a feature's categories."""
    tables = []
    for node in program.graph.nodes:
        if node.op_type != "ArrayFeatureExtractor":
            continue
        table = program.stored.get(node.inputs[0])
        if not table or not is_float(table.dtype) or len(table.shape) != 2 or program.is_constant(node.inputs[1]):
            continue
        if _chain(program, node, "Transpose", "Sum") and np.isfinite(table.read()).all():
            tables.append(node.inputs[0])
    return tables


def _gaussian(program: Program, centring: Node) -> NaiveBayes | None:
    chain = _chain(program, centring, "Pow", "Div", "ReduceSum", "Mul", "Sub", "Add")
    if not chain or (program.number(chain[0].inputs[1]), program.number(chain[3].inputs[1])) != (2, 0.5):
        return None
    likelihood = (centring.inputs[1], chain[1].inputs[1], chain[4].inputs[0])
    features = program.origin(centring.inputs[0], ("Reshape",))
    return NaiveBayes("gaussian", features, chain[-1], likelihood, chain[-1].inputs[0])


def _bernoulli(program: Program, log_odds: Node) -> NaiveBayes | None:
    chain = _chain(program, log_odds, "MatMul", "Add", "Add")
    table = log_odds.inputs[0]
    exponentials = [node for node, _ in program.consumers.get(table, ()) if node.op_type == "Exp"]
    if not chain or not any(_chain(program, node, "Sub", "Log") for node in exponentials):
        return None
    return NaiveBayes("bernoulli", chain[0].inputs[0], chain[-1], (table,), chain[-1].inputs[1])


def _chain(program: Program, node: Node, *operators: str) -> list[Node]:
    """Match these operators after `node`, each the only consumer of the one before.

    The list is empty if they differ.
    """
    chain = []
    for operator in operators:
        readers = program.consumers.get(node.outputs[0], [])
        if len(readers) != 1 or readers[0][0].op_type != operator:
            return []
        node = readers[0][0]
        chain.append(node)
    return chain
