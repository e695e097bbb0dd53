"""A job's plan: its spec with every choice made that needs no training, and what the trainer needs to follow it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxfit.data.lazy import Array
from onnxfit.data.splits import Split
from onnxfit.graph.files import OnnxFile, StoredModel
from onnxfit.graph.interface import BLANK_KEY, CLASSES_KEY, INPUTS_KEY, POOLING_KEY, PREPROCESS_KEY, recorded
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.outputs.readings import Reading
from onnxfit.graph.weights import Weight
from onnxfit.planning.examples import Examples
from onnxfit.planning.head.new_classes import NewClasses
from onnxfit.planning.inputs.windows.recorded import WINDOW_KEY, record_of
from onnxfit.planning.length import Length
from onnxfit.planning.metrics import ReportedMetric
from onnxfit.planning.weights.groups import GroupPlan
from onnxfit.planning.weights.lora import Adapter
from onnxfit.planning.weights.ranges import FollowingRanges
from onnxfit.runtime.quantised.weights import WeightRounding
from onnxfit.schemas.descriptions import Notice, Progress
from onnxfit.spec import JobSpec, Lbfgs
from onnxfit.targets.detectors.detector import LAYOUT_KEY

MOST_TRAINING_ROWS_MEASURED = 10_000


@dataclass(frozen=True)
class Plan:
    """Everything that is decided about a job before its first step: what trains, on which rows, and for how long.

    A request may leave almost all of that open. `planner.make_plan` settles it against the model and the data, and the
    trainer only follows the result. Only the choices that need trial runs, such as a rate of `auto`, remain.

    A plan holds open files and is never stored. Its `spec` is, and planning that spec again gives the same plan.
    """

    spec: JobSpec  # the request, with the planner's choices filled in
    source: StoredModel  # the stored model that the result is a copy of
    model: OnnxFile  # that model, opened
    program: Program  # the part of the model that the losses read; its outputs are the `readings`
    weights: dict[str, Weight]  # all of the model's, with an adapted matrix as its base and its factors
    groups: list[GroupPlan]  # the weights that train, grouped by their optimizer settings
    adapters: list[Adapter]  # one for each matrix that LoRA updates
    statistics: dict[Node, list[str]]  # the BatchNormalization nodes whose mean and variance follow the data
    rounding: dict[str, WeightRounding]  # for each quantised weight that trains
    following: FollowingRanges  # of a quantised model's activations
    train: Examples  # the training rows, any replayed old ones included
    validation: Examples | None  # held-out rows, or a validation dataset's; None with folds
    length: Length
    reported: dict[str, ReportedMetric]  # by the name that each score is reported under
    warnings: list[Notice]
    folds: list[Split]  # of the new training rows, for cross-validation
    units: Array | None  # for each new row, a number that it shares with its copies or its group
    preserved: Examples | None  # old rows that are only measured
    absent: list[tuple[int, ...]]  # for each loss, the classes to keep although no training row has them
    zeros_kept: list[str]  # the matrices whose zeros stay
    unlearned: list[str]  # the weights of a new head that kept no class
    new_classes: NewClasses | None  # of a longer head, if they must be placed among absent ones
    whole: "Plan | None" = None  # the job's own plan, if this one is for the part after a frozen trunk

    @property
    def readings(self) -> list[Reading]:
        """The tensor that each loss is computed on."""
        return [term.reading for term in self.train.terms]

    @property
    def trained(self) -> list[str]:
        """The names of the module's parameters, which the optimizer updates."""
        return [name for group in self.groups for name in group.weights]

    @property
    def changing(self) -> list[str]:
        """All tensors that training changes: the parameters, batch statistics, and ranges with the biases on them."""
        statistics = [name for names in self.statistics.values() for name in names]
        ties = self.model.float_form.ties_to(set(self.trained_in_file), self.following.ranges)
        biases = [tie.bias.name for tie in ties if tie.bias.name in self.program.stored]
        return list(dict.fromkeys([*self.trained, *statistics, *self.following.names, *biases]))

    @property
    def trained_in_file(self) -> list[str]:
        """The file's weights that train, in the file's order."""
        names = {*self.trained, *(adapter.matrix for adapter in self.adapters)}
        return [name for name in self.model.program.stored if name in names]

    @property
    def measured(self) -> Examples:
        """The rows that a job's `before` and `after` scores are measured on."""
        if self.folds:
            return replace(self.train.new, rows=np.concatenate([held for _, held in self.folds]))
        return self.validation or self.train.new.sample(MOST_TRAINING_ROWS_MEASURED, self.spec.seed)

    @property
    def measured_on(self) -> Literal["validation", "cross_validation", "train"]:
        if self.folds:
            return "cross_validation"
        if self.validation:
            return "validation"
        return "train"

    @property
    def is_solved(self) -> bool:
        """Whether L-BFGS solves for the weights, in place of gradient steps."""
        return isinstance(self.spec.optimizer, Lbfgs)

    @property
    def needs_trials(self) -> bool:
        """Whether trial runs are yet to choose a rate."""
        return not self.spec.resume_from and any(group.optimizer.learning_rate == "auto" for group in self.groups)

    def fold(self, place: int) -> tuple[Examples, Examples]:
        """The rows that a fold trains on, any old ones included, and those that it holds out."""
        kept, held = self.folds[place]
        old = self.train.rows[len(self.train.new.rows) :]
        return replace(self.train, rows=np.concatenate([kept, old])), replace(self.train.new, rows=held)

    def progress(self) -> Progress:
        """Give the job's progress as it is before the first step."""
        return Progress(epochs=self.length.epochs, steps=self.length.steps)

    def metadata(self) -> dict[str, str]:
        """What the retrained file records, for inference and for the next retraining."""
        classes = {term.reading.output: term.spec.classes for term in self.train.terms if term.spec.classes}
        entries: dict[str, Mapping[str, object]] = {INPUTS_KEY: self.train.binding.columns(), CLASSES_KEY: classes}
        if self.spec.window:  # its columns would mean something else to a job without windows
            del entries[INPUTS_KEY]
        entries[POOLING_KEY] = {each.output: [each.pool.kind] for each in self.readings if each.pool}
        specs = {term.reading.output: term.spec for term in self.train.terms}
        entries[BLANK_KEY] = {output: [loss.blank] for output, loss in specs.items() if loss.blank is not None}
        entries = {key: {**recorded(self.model, key), **entry} for key, entry in entries.items() if entry}
        for detector in filter(None, (term.detector for term in self.train.terms)):
            entries[LAYOUT_KEY] = detector.layout.model_dump(mode="json", exclude_none=True)
        if self.spec.window:
            entries[WINDOW_KEY] = record_of(self.spec)
        if self.spec.preprocess:
            entries[PREPROCESS_KEY] = {
                name: settings.model_dump(mode="json") for name, settings in self.spec.preprocess.items()
            }
        return {key: json.dumps(entry, ensure_ascii=False) for key, entry in entries.items()}


@dataclass(frozen=True)
class EvaluationPlan:
    """What is needed to measure a model on a dataset without training it."""

    spec: JobSpec  # with the defaults of all that only training reads
    model: OnnxFile
    examples: Examples
    reported: dict[str, ReportedMetric]
    warnings: list[Notice]
