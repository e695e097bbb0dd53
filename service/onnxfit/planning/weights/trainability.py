"""Says which of a model's weights can train, or why none can."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Self

from onnxfit.errors import listed
from onnxfit.graph.estimators.smoothing import calibrated_scores, smoothed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.gradient_flow import differentiated, downstream, having_a_gradient_for
from onnxfit.graph.interface import inputs_of, outputs_of
from onnxfit.graph.ir import TREES, Node, Program
from onnxfit.graph.outputs.decomposed_activations import with_whole_sigmoids
from onnxfit.graph.outputs.readings import Reading, nodes_for
from onnxfit.graph.protos import opsets_of
from onnxfit.graph.quantised.obstacles import obstacles_in
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.recurrence import state_behind, with_branches_taken
from onnxfit.graph.roles import Role, is_quantised
from onnxfit.graph.stored import StoredTensor
from onnxfit.graph.weights import find_weights
from onnxfit.graph.weights.neighbours import neighbour_lookups
from onnxfit.runtime.support import onnxruntime_knows, unsupported_nodes
from onnxfit.schemas.descriptions import ModelDescription, Notice, WeightInfo

_MOST_PROBLEMS = 200


class Trainability:
    """A model's weights, which of them each output has a gradient for, and what blocks the others.

    `learned` names the weights that are not taken for constants. `unsupported` has the nodes that the runtime lacks.
    """

    def __init__(self, model: OnnxFile, survey: Mapping[str, str] | None = None) -> None:
        self.model, self.program = model, model.program
        self.weights = find_weights(self.program, survey)
        for name in differentiated(self.program, calibrated_scores(self.program)) & self.weights.keys():
            self.weights[name] = replace(self.weights[name], needs_solver=True)  # only it sees through the table
        self.unsupported = unsupported_nodes(self.program)
        for node in (node for node in self.unsupported if node.op_type in TREES):
            for name in self.weights.keys() & node.inputs[1:]:
                reason = f"onnxfit does not support {self.unsupported[node]}"
                self.weights[name] = replace(self.weights[name], fixed_because=reason)
        self.learned = {name for name, weight in self.weights.items() if not weight.fixed_because}
        self._unknown = {node for node in self.unsupported if not onnxruntime_knows(node)}
        self._stable = with_whole_sigmoids(self.program)
        self._parts: dict[tuple[Reading, ...], Program] = {}
        self._state: Mapping[str, str] = {}
        self._conditions: Mapping[str, bool] = {}

    def streaming(self, state: Mapping[str, str], conditions: Mapping[str, bool]) -> Self:
        """Return a copy whose parts also give the new `state`, and have only the branches that `conditions` take."""
        streaming = copy(self)
        streaming._state, streaming._conditions, streaming._parts = state, conditions, {}
        return streaming

    def part(self, outputs: Iterable[Reading | str]) -> Program:
        """Cut out the part of the graph that losses on these outputs need. It gives the readings, and any state."""
        readings = tuple(dict.fromkeys(Reading(output) if isinstance(output, str) else output for output in outputs))
        if readings not in self._parts:
            added = [node for reading in readings for node in nodes_for(self.program, reading) or ()]
            program, names = self._stable.extended(added), [reading.name for reading in readings]
            if self._state:
                names += state_behind(program.graph, names, self._state).values()
            part = program.pruned(names)
            self._parts[readings] = with_branches_taken(part, self._conditions) if self._conditions else part
        return self._parts[readings]

    def reached(self, outputs: Iterable[Reading | str]) -> set[str]:
        """The weights that a loss on these outputs has a gradient for."""
        part = smoothed(self.part(outputs))
        return differentiated(part, part.graph.outputs, self.unsupported) & self.weights.keys()

    def cut_off(self, outputs: Iterable[Reading | str]) -> set[str]:
        """The weights that would have a gradient, but for an operator that the runtime lacks."""
        if not self.unsupported:
            return set()
        part = self.part(outputs)
        possible, reached = (differentiated(part, part.graph.outputs, opaque) for opaque in ((), self.unsupported))
        return (possible - reached) & self.weights.keys()

    def unknown_nodes(self, output: str) -> list[Node]:
        """The nodes that this output needs and that nothing here can run."""
        if not self._unknown:
            return []
        return [node for node in self.part([output]).graph.walk() if node in self._unknown]

    @cached_property
    def trainable_outputs(self) -> list[str]:
        """The outputs on which a loss could train the model."""
        outputs = self.program.graph.outputs
        part = smoothed(self.part(outputs))
        matrices = [name for name in self.learned if self.weights[name].role is Role.MATRIX]
        with_weights, with_matrices = (
            having_a_gradient_for(part, weights, self.unsupported) for weights in (self.learned, matrices)
        )
        trainable = []
        for name in outputs:
            if Reading(name).name not in with_weights or self.unknown_nodes(name):
                continue
            # Where the matrices are out of reach, moving the biases that are left would only look like retraining.
            if Reading(name).name in with_matrices or not self.blockers([name]):
                trainable.append(name)
        return trainable

    def describe(self) -> ModelDescription:
        """Describe the model as the API shows it: its inputs, outputs and weights, and any problems."""
        reached = self.reached(Reading(name, keeps_noise=True) for name in self.trainable_outputs)
        cut_off = self.cut_off(self.trainable_outputs) & self.learned
        weights = []
        for name, weight in self.weights.items():
            stored = weight.stored
            if not stored.shape and not (isinstance(stored, StoredTensor) and stored.proto.name == name):
                continue  # exporters write hundreds of single numbers as Constant nodes
            reason = weight.fixed_because or None
            if not reason and name not in reached:
                reason = "no output has a usable gradient for it"
            shape: list[int | str | None] = list(stored.shape)
            weights.append(
                WeightInfo(
                    name=name,
                    dtype=stored.type_name if isinstance(stored, StoredQuantised) else stored.dtype.name,
                    shape=shape,
                    trainable=reason is None,
                    aliases=weight.aliases,
                    reason=reason,
                )
            )
        problems = []
        if cut_off or not self.trainable_outputs:
            problems = self._problems()
        return ModelDescription(
            opsets={key or "ai.onnx": version for key, version in opsets_of(self.model.proto.opset_import).items()},
            inputs=inputs_of(self.model),
            outputs=outputs_of(self.model),
            weights=weights,
            trainable=bool(self.trainable_outputs),
            problems=problems,
        )

    def blockers(self, outputs: Iterable[Reading | str]) -> list[Notice]:
        """Describe each node that keeps these outputs from being computed, or keeps a gradient from a weight."""
        needed = list(self.part(outputs).graph.walk())
        fed = downstream(self.program, self.learned)
        neighbours = neighbour_lookups(self.program)
        notices = obstacles_in(self.model.float_form, needed)
        for node in needed:
            if node in neighbours:
                cause = "fetches the labels of the nearest stored rows. Such a model has no weights: it is its rows"
                advice = "New rows would change the file's shapes, so fit it again on the old and the new rows"
                notices.append(Notice(code="nearest_neighbours", detail=f"The {_name(node)} {cause}. {advice}."))
            elif node.op_type in TREES and node in self.unsupported:
                detail = f"At the {_name(node)}, onnxfit does not support {self.unsupported[node]}."
                notices.append(Notice(code="unsupported_operator", detail=detail))
            elif node.op_type in TREES and node.inputs[0] in fed:
                cause = "sorts rows into the leaves of trees, so no gradient reaches what it is given"
                notices.append(Notice(code="no_gradient", detail=f"The {_name(node)} {cause}."))
            elif is_quantised(node):
                continue
            elif node in self.unsupported and (node in self._unknown or not fed.isdisjoint(node.reads)):
                advice = "Export the model without it, or install a converter for it"
                detail = f"At the {_name(node)}, onnxfit does not support {self.unsupported[node]}. {advice}."
                notices.append(Notice(code="unsupported_operator", detail=detail))
        return notices

    def _problems(self) -> list[Notice]:
        problems = self.blockers(self.program.graph.outputs)
        if len(problems) > _MOST_PROBLEMS:
            rest = f"{len(problems) - _MOST_PROBLEMS} more nodes have such problems."
            return [*problems[:_MOST_PROBLEMS], Notice(code="more_problems", detail=rest)]
        if problems:
            return problems
        if self.learned:
            detail = (
                f"No output has a gradient for the weights {listed(sorted(self.learned))}: each output passes through "
                "a step such as rounding, a vote or a cast to integers. Export the scores before it as an output too."
            )
            return [Notice(code="no_gradient", detail=detail)]
        detail = "The model stores no floating-point weights to train."
        if self.weights:
            detail += f" Its tensors {listed(self.weights)} are taken for constants."
        return [Notice(code="no_weights", detail=detail)]


def _name(node: Node) -> str:
    return node.label.removeprefix("the ")
