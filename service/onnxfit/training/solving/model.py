"""A model as the solver sees it: one vector of coordinates for each run, from which come its outputs and weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from onnxfit.graph.estimators.layers import Layer
from onnxfit.planning.examples import Examples
from onnxfit.planning.weights.solver_choice import SolvedLayers
from onnxfit.runtime.values import widened
from onnxfit.training.initialisation import start_over
from onnxfit.training.objective.anchor import Anchor
from onnxfit.training.solving.parts import LayerPart, Parametrisation, Plain, Surroundings, part_for
from onnxfit.training.solving.parts.dense import Dense
from onnxfit.training.solving.parts.svm import Svm
from onnxfit.training.solving.rows import Chunk, FeatureReader, FeatureRows
from onnxfit.training.solving.tail import Tail

_ROWS_FOR_INNER_LAYERS = 2048
_BYTES_IN_A_CHUNK, _MOST_COORDINATES = 2**24, 2**23  # the latter over all runs that go together
_WORK_OF_A_NODE = 4  # nanoseconds for each of a row's scores


@dataclass(frozen=True)
class Tensors:
    """What the coordinates come to, in the types that the model computes in."""

    runs: int
    tables: list[tuple[Tensor, Tensor]]  # of the first layers
    weights: dict[str, Tensor]  # of all that follows

    def flat(self) -> list[Tensor]:
        return [*(each for pair in self.tables for each in pair), *self.weights.values()]

    def detached(self) -> "Tensors":
        """Copies that gather a gradient of their own, over any number of chunks."""
        tables = [(table.detach().requires_grad_(), bias.detach().requires_grad_()) for table, bias in self.tables]
        return Tensors(self.runs, tables, {name: each.detach().requires_grad_() for name, each in self.weights.items()})


class SolverModel:
    def __init__(self, reader: FeatureReader, start: Mapping[str, Tensor]) -> None:
        """Reads the training rows, from which the coordinates take their units."""
        self.plan, self._module, self._reader = reader.plan, reader.module, reader
        plan = self.plan
        start_over(plan, self._module)
        for name, values in start.items():
            self._module.weights[name].detach().copy_(values)
        self.anchor = Anchor(plan, self._module)
        layers = SolvedLayers.of(plan.program, plan.trained, plan.train)
        self.start = self._starting_weights([] if start else layers.last, layers)
        self.tail = Tail(plan, layers.first)

        parts = [part_for(layer, Surroundings(plan, self.start, layer in layers.last)) for layer in layers.all]
        self._first = [part for part in parts if part.layer in layers.first]
        self.rows = reader.read(plan.train, self._first)
        self._standardise(self._first, self.rows)
        if inner := [part for part in parts if part not in self._first]:
            self._standardise(inner, reader.read(plan.train.sample(_ROWS_FOR_INNER_LAYERS, plan.spec.seed), inner))
        in_layers = {name for layer in layers.all for name in layer.weights}
        plain = [Plain(name, plan, self.start[name]) for name in plan.trained if name not in in_layers]
        self.parts: list[Parametrisation] = [*self._first, *inner, *plain]
        self.size = sum(sum(part.sizes) for part in self.parts)
        self.most_runs = max(1, _MOST_COORDINATES // self.size)
        self.is_linear = layers.are_all_first(plan.trained) and all(isinstance(each, Dense) for each in self._first)

        self.has_trees = any(layer.kind == "trees" for layer in layers.all)
        self.dtype = torch.float64 if self.is_linear else torch.float32  # of the coordinates

        self._scores = sum(torch.Size(term.row_shape or ()).numel() for term in plan.train.terms)
        self._at_once = reader.rows_at_once(plan.train) if self.tail.takes_inputs else None
        self._inner_width = sum(max(self.start[name].shape, default=1) for name in self.tail.trained)

    @property
    def work(self) -> int:
        """Roughly what a row costs a run in a pass, in nanoseconds."""
        inner = sum(self.start[name].numel() // 8 for name in self.tail.trained) + _WORK_OF_A_NODE * self._inner_width
        tail = _WORK_OF_A_NODE * self._scores * (4 + len(self.tail.program.graph.nodes))
        return sum(part.work for part in self._first) + inner + tail

    def rows_at_once(self, runs: int) -> int:
        features = sum(each[0].nbytes for each in self.rows.features)
        by_numbers = max(1, _BYTES_IN_A_CHUNK // (features + 16 * runs * (4 * self._scores + self._inner_width)))
        by_numbers = 2 ** (by_numbers.bit_length() - 1)  # so that chunks serve other numbers of runs too
        return min(by_numbers, max(1, self._at_once // runs)) if self._at_once else by_numbers

    def origin(self, runs: int) -> Tensor:
        """The coordinates of the starting weights."""
        return torch.zeros(runs, self.size, dtype=self.dtype)

    def read(self, examples: Examples) -> FeatureRows:
        """Other rows than those that train."""
        rows = self._reader.read(examples, self._first)
        for part, features in zip(self._first, rows.features, strict=True):
            part.centre(features)
        return rows

    def tensors(self, coordinates: Tensor) -> Tensors:
        tables, weights = [], dict[str, Tensor]()
        for at, (part, own) in enumerate(zip(self.parts, self._split(coordinates), strict=True)):
            if at < len(self._first):
                table, bias = self._first[at].tables(own)
                dtype = torch.float64 if self.rows.features[at].dtype == "float64" else torch.float32
                tables.append((table.to(dtype, memory_format=torch.contiguous_format), bias.to(dtype)))
            else:
                weights |= {name: each.to(self.tail.dtype_of(name)) for name, each in part.weights(own).items()}
        return Tensors(len(coordinates), tables, weights)

    def outputs(self, rows: FeatureRows, chunk: Chunk, tensors: Tensors) -> list[Tensor]:
        """What each loss reads, with each row's runs one after the other."""
        if self._svm_of_pairs and (labels := chunk.targets[0]) is not None:
            labels = labels.repeat_interleave(tensors.runs, dim=0)
            logits = self._svm_of_pairs.contests(chunk.features[0], *tensors.tables[0], labels)
            return [logits.softmax(1) if self.plan.train.terms[0].holds == "probabilities" else logits]
        layers = zip(self._first, chunk.features, tensors.tables, strict=True)
        results = [part.result(features, *tables) for part, features, tables in layers]
        return self.tail.outputs(rows.examples, chunk, results, tensors.weights, tensors.runs)

    @torch.no_grad()
    def outputs_at_start(self, rows: FeatureRows, chunk: Chunk) -> list[Tensor]:
        return self.outputs(rows, chunk, self.tensors(self.origin(1)))

    def weights(self, coordinates: Tensor) -> dict[str, Tensor]:
        """Each trained weight, with a first axis for the runs."""
        found: dict[str, Tensor] = {}
        for part, own in zip(self.parts, self._split(coordinates), strict=True):
            found |= part.weights(own)
        return {name: each for name, each in found.items() if name in self.plan.trained}

    @torch.no_grad()
    def load(self, coordinates: Tensor) -> None:
        """Give the job's module one run's weights."""
        for name, values in self.weights(coordinates[None]).items():
            self._module.weights[name].copy_(values[0])

    @cached_property
    def _svm_of_pairs(self) -> Svm | None:
        """An SVM of more than two classes that is the whole model, with no calibrator after it."""
        (part, *other_parts), (term, *other_terms) = self.parts, self.plan.train.terms
        if other_parts or other_terms or not self._first or not isinstance(part, Svm) or part.classes == 2:
            return None
        after = self.plan.program.graph.cut_at([part.layer.result]).pruned(self.plan.program.graph.outputs)
        is_calibrated = any(node.op_type in ("Exp", "Sigmoid", "ArgMin") for node in after.nodes)
        return part if term.class_count == part.classes and not (term.soft_labels or is_calibrated) else None

    def _split(self, coordinates: Tensor) -> tuple[Tensor, ...]:
        return coordinates.split([sum(part.sizes) for part in self.parts], dim=1)

    def _starting_weights(self, last: list[Layer], layers: SolvedLayers) -> dict[str, Tensor]:
        """A last layer that has learned nothing starts at 0, since its random numbers are nothing to be drawn to."""
        plan, start = self.plan, {}
        for name in dict.fromkeys([*plan.trained, *(name for layer in layers.all for name in layer.weights)]):
            found = self._module.weights.get(name)
            values = torch.tensor(plan.program.stored[name].read().astype("float64")) if found is None else found
            start[name] = widened(values.detach()).to("cpu", torch.float64, copy=True)
        for name in (name for layer in last for name in layer.weights if name in plan.trained):
            if (name in plan.unlearned or plan.spec.init != "keep") and name not in plan.zeros_kept:
                start[name].zero_()
        return start

    @staticmethod
    def _standardise(parts: list[LayerPart], rows: FeatureRows) -> None:
        for part, features in zip(parts, rows.features, strict=True):
            part.standardise(features)
            part.centre(features)
