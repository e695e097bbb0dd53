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
from onnxfit.training.solving.parts import LayerContext, LayerPart, Parametrisation, PlainTensor, part_for
from onnxfit.training.solving.parts.dense import DensePart
from onnxfit.training.solving.parts.svm import SvmPart
from onnxfit.training.solving.rows import FeatureReader, FeatureRows, RowChunk
from onnxfit.training.solving.tail import ModelTail

_ROWS_FOR_INNER_LAYERS = 2048
_BYTES_IN_A_CHUNK, _MOST_COORDINATES = 2**24, 2**23  # the latter over all runs that go together
_WORK_OF_A_NODE = 4  # nanoseconds for each of a row's scores


@dataclass(frozen=True)
class RunTensors:
    """The tensors that the runs' coordinates stand for, in the types that the model computes in."""

    runs: int
    tables: list[tuple[Tensor, Tensor]]  # of the first layers
    weights: dict[str, Tensor]  # of all that follows

    def flat(self) -> list[Tensor]:
        return [*(each for pair in self.tables for each in pair), *self.weights.values()]

    def detached(self) -> "RunTensors":
        """Return copies that accumulate a gradient of their own, over any number of chunks."""
        tables = [(table.detach().requires_grad_(), bias.detach().requires_grad_()) for table, bias in self.tables]
        return RunTensors(
            self.runs, tables, {name: each.detach().requires_grad_() for name, each in self.weights.items()}
        )


class SolverModel:
    """Maps coordinates to the model's outputs and weights.

    The first trained layers have fixed features, which are read once. All that follows them is the `ModelTail`.
    """

    def __init__(self, reader: FeatureReader, start: Mapping[str, Tensor]) -> None:
        """Read the training rows, from which the coordinates take their units. `start` replaces uploaded weights."""
        self.plan, self._module, self._reader = reader.plan, reader.module, reader
        plan = self.plan
        start_over(plan, self._module)
        for name, values in start.items():
            self._module.weights[name].detach().copy_(values)
        self.anchor = Anchor(plan, self._module)
        layers = SolvedLayers.of(plan.program, plan.trained, plan.train)
        self.start = self._starting_weights([] if start else layers.last, layers)
        self.tail = ModelTail(plan, layers.first)

        parts = [part_for(layer, LayerContext(plan, self.start, layer in layers.last)) for layer in layers.all]
        self._first = [part for part in parts if part.layer in layers.first]
        self.rows = reader.read(plan.train, self._first)
        self._standardise(self._first, self.rows)
        if inner := [part for part in parts if part not in self._first]:
            self._standardise(inner, reader.read(plan.train.sample(_ROWS_FOR_INNER_LAYERS, plan.spec.seed), inner))
        in_layers = {name for layer in layers.all for name in layer.weights}
        plain = [PlainTensor(name, plan, self.start[name]) for name in plan.trained if name not in in_layers]
        self.parts: list[Parametrisation] = [*self._first, *inner, *plain]
        self.size = sum(sum(part.sizes) for part in self.parts)
        self.most_runs = max(1, _MOST_COORDINATES // self.size)
        self.is_linear = layers.are_all_first(plan.trained) and all(isinstance(each, DensePart) for each in self._first)

        self.has_trees = any(layer.kind == "trees" for layer in layers.all)
        self.dtype = torch.float64 if self.is_linear else torch.float32  # of the coordinates

        self._scores = sum(torch.Size(term.row_shape or ()).numel() for term in plan.train.terms)
        self._at_once: int | None = None  # a limit only if the tail runs parts of the model on the inputs
        if self.tail.takes_inputs:
            self._at_once = reader.rows_at_once(plan.train)
        self._inner_width = sum(max(self.start[name].shape, default=1) for name in self.tail.trained)

    @property
    def work(self) -> int:
        """Roughly what a row costs a run in a pass, in nanoseconds."""
        inner = sum(self.start[name].numel() // 8 for name in self.tail.trained) + _WORK_OF_A_NODE * self._inner_width
        tail = _WORK_OF_A_NODE * self._scores * (4 + len(self.tail.program.graph.nodes))
        return sum(part.work for part in self._first) + inner + tail

    def rows_at_once(self, runs: int) -> int:
        """Return how many rows a chunk may have, for this many runs."""
        features = sum(each[0].nbytes for each in self.rows.features)
        by_numbers = max(1, _BYTES_IN_A_CHUNK // (features + 16 * runs * (4 * self._scores + self._inner_width)))
        by_numbers = 2 ** (by_numbers.bit_length() - 1)  # so that chunks serve other numbers of runs too
        if self._at_once:
            return min(by_numbers, max(1, self._at_once // runs))
        return by_numbers

    def origin(self, runs: int) -> Tensor:
        """Return the coordinates of the starting weights, which are all 0."""
        return torch.zeros(runs, self.size, dtype=self.dtype)

    def read(self, examples: Examples) -> FeatureRows:
        """Read the features of other rows than the training rows, centred as those are."""
        rows = self._reader.read(examples, self._first)
        rows.centre()
        return rows

    def tensors(self, coordinates: Tensor) -> RunTensors:
        """Turn [runs, coordinates] into the tensors that the forward pass takes."""
        tables, weights = [], dict[str, Tensor]()
        for index, (part, own) in enumerate(zip(self.parts, self._split(coordinates), strict=True)):
            if index < len(self._first):
                table, bias = self._first[index].tables(own)
                dtype = torch.float64 if self.rows.features[index].dtype == "float64" else torch.float32
                tables.append((table.to(dtype, memory_format=torch.contiguous_format), bias.to(dtype)))
            else:
                weights |= {name: each.to(self.tail.dtype_of(name)) for name, each in part.weights(own).items()}
        return RunTensors(len(coordinates), tables, weights)

    def outputs(self, rows: FeatureRows, chunk: RowChunk, tensors: RunTensors) -> list[Tensor]:
        """Return the output that each loss reads, with each row's runs one after the other."""
        if self._svm_of_pairs and (labels := chunk.targets[0]) is not None:
            labels = labels.repeat_interleave(tensors.runs, dim=0)
            logits = self._svm_of_pairs.contests(chunk.features[0], *tensors.tables[0], labels)
            if self.plan.train.terms[0].holds == "probabilities":
                return [logits.softmax(1)]
            return [logits]
        layers = zip(self._first, chunk.features, tensors.tables, strict=True)
        results = [part.result(features, *tables) for part, features, tables in layers]
        return self.tail.outputs(rows.examples, chunk, results, tensors.weights, tensors.runs)

    @torch.no_grad()
    def outputs_at_start(self, rows: FeatureRows, chunk: RowChunk) -> list[Tensor]:
        return self.outputs(rows, chunk, self.tensors(self.origin(1)))

    def weights(self, coordinates: Tensor) -> dict[str, Tensor]:
        """Return each trained weight, with a first axis for the runs."""
        weights: dict[str, Tensor] = {}
        for part, own in zip(self.parts, self._split(coordinates), strict=True):
            weights |= part.weights(own)
        return {name: weight for name, weight in weights.items() if name in self.plan.trained}

    @torch.no_grad()
    def load(self, coordinates: Tensor) -> None:
        """Give the job's module one run's weights."""
        for name, values in self.weights(coordinates[None]).items():
            self._module.weights[name].copy_(values[0])

    @cached_property
    def _svm_of_pairs(self) -> SvmPart | None:
        """The SVM, if the whole model is one of more than two classes, with no calibrator after it."""
        part, *other_parts = self.parts
        term, *other_terms = self.plan.train.terms
        if other_parts or other_terms or not self._first or not isinstance(part, SvmPart) or part.classes == 2:
            return None
        after = self.plan.program.graph.cut_at([part.layer.result]).pruned(self.plan.program.graph.outputs)
        is_calibrated = any(node.op_type in ("Exp", "Sigmoid", "ArgMin") for node in after.nodes)
        if term.class_count != part.classes or term.soft_labels or is_calibrated:
            return None
        return part

    def _split(self, coordinates: Tensor) -> tuple[Tensor, ...]:
        return coordinates.split([sum(part.sizes) for part in self.parts], dim=1)

    def _starting_weights(self, last: list[Layer], layers: SolvedLayers) -> dict[str, Tensor]:
        """Return the weights that the solver starts from and regularises towards, as doubles.

        A last layer that has learned nothing starts at 0, since its random numbers are not worth staying close to.
        """
        plan, start = self.plan, {}
        for name in dict.fromkeys([*plan.trained, *(name for layer in layers.all for name in layer.weights)]):
            values = self._module.weights.get(name)
            if values is None:  # the module has it as a constant
                values = torch.tensor(plan.program.stored[name].read().astype("float64"))
            start[name] = widened(values.detach()).to("cpu", torch.float64, copy=True)
        for layer in last:
            for name in layer.weights:
                is_untrained = name in plan.unlearned or plan.spec.init != "keep"
                if name in plan.trained and is_untrained and name not in plan.zeros_kept:
                    start[name].zero_()
        return start

    @staticmethod
    def _standardise(parts: list[LayerPart], rows: FeatureRows) -> None:
        for part, features in zip(parts, rows.to_take_units_from(), strict=True):
            part.standardise(features)
        rows.centre()
