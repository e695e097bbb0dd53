"""Decides whether a job's weights are solved for with L-BFGS, or trained by gradient steps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.estimators.layers import Layer, find_layers, first_layers, last_layers
from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.ir import ROUNDING, Program
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.roles import Role, role_of
from onnxfit.graph.weights import Weight
from onnxfit.losses import loss_class
from onnxfit.planning.classes.absent import absent_classes
from onnxfit.planning.examples import Examples
from onnxfit.planning.head.build import StartingModel
from onnxfit.planning.sizes import ValueSizes
from onnxfit.planning.weights.scales import has_uneven_scales
from onnxfit.planning.weights.tied_copies import copied_weights
from onnxfit.runtime.interpreter import NodeFailed, RunOptions
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.registry import is_random_in_inference
from onnxfit.spec import JobSpec, Lbfgs, Loss
from onnxfit.spec.schedules import Steady
from onnxfit.targets.terms import LossTerm

_MOST_EPOCHS = 40
_MOST_LINEAR_WEIGHTS = 2**20  # L-BFGS keeps dozens of copies of them
_MOST_NETWORK_WEIGHTS = 2**15
_MOST_FEATURES_KEPT = 2**32  # numbers, over all rows
_KEEPING_VALUES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Mul")

# Settings that only gradient steps can follow.
_OF_STEPS: dict[str, Callable[[JobSpec], object]] = {
    "schedule": lambda spec: spec.schedule not in (None, Steady()),
    "groups": lambda spec: spec.groups,
    "clip_norm": lambda spec: spec.clip_norm,
    "clip_value": lambda spec: spec.clip_value,
    "accumulation": lambda spec: spec.accumulation > 1,
    "max_steps": lambda spec: spec.max_steps,
    "early_stopping": lambda spec: spec.early_stopping,
    "penalty.mode": lambda spec: spec.penalty.mode == "decay",
    "lora": lambda spec: spec.lora,
    "precision": lambda spec: spec.precision in ("bf16", "fp16"),
    "compile": lambda spec: spec.compile == "on",
    "replicas": lambda spec: spec.replicas > 1,
}


@dataclass(frozen=True)
class SolvedLayers:
    """The layers that the solver works on. Trained weights that belong to none have no coordinates of their own."""

    all: list[Layer]
    first: list[Layer]  # their features are one vector for each row, and are computed once
    last: list[Layer]

    @classmethod
    def of(cls, program: Program, trained: list[str], examples: Examples) -> "SolvedLayers":
        """Find the layers among the trained weights. It runs the model on a few rows, to see the features' shapes."""
        layers = find_layers(program, trained)
        if first := first_layers(program, layers, trained):
            module = OnnxModule(program, options=RunOptions(widen_halves=True, onnxruntime_helps=True))
            sizes = ValueSizes(program, examples, module)
            first = [layer for layer in first if _is_a_vector(sizes, layer.features)]
        return cls(layers, first, last_layers(program, layers, trained))

    def are_all_first(self, trained: list[str]) -> bool:
        """Tell whether every trained weight belongs to a first layer."""
        return {name for layer in self.first for name in layer.weights}.issuperset(trained)


def with_the_solver(
    spec: JobSpec,
    start: StartingModel,
    program: Program,
    weights: Mapping[str, Weight],
    trained: list[str],
    examples: Examples,
) -> JobSpec | None:
    """Decide whether L-BFGS trains the job. Returns the spec with its choices made, or None for gradient steps.

    Raises `InvalidSpec` if the spec or the model needs the solver, and something rules it out.
    """
    solver_only = [name for name in trained if weights[name].needs_solver]
    is_asked_for = isinstance(spec.optimizer, Lbfgs)
    is_open = "optimizer" not in spec.model_fields_set
    if not (is_asked_for or is_open):
        return None
    if obstacle := _rounding_in_the_way(program, trained) or _obstacle(spec, start, weights, trained, examples):
        if is_asked_for:
            raise InvalidSpec(f"The optimizer `lbfgs` cannot go with {obstacle}.")
        if solver_only and all(weights[name].needs_solver for name in trained if weights[name].role is Role.MATRIX):
            raise InvalidSpec(f"The weights {listed(solver_only)} are solved for, which cannot go with {obstacle}.")
        return None
    # Once chosen, the solver is named in the stored spec, so a job's attempts do not run `_suits` again.
    # The solver scales each feature by its spread. The late frames of padded clips have next to none, so it would
    # give them huge weights, and be far off on the next long clip.
    is_a_choice = not (is_asked_for or solver_only)
    if is_a_choice and (examples.are_clips or not _suits(program, weights, trained, examples)):
        return None
    for layer in find_layers(program, trained):
        if layer.others and not set(layer.weights).issubset(trained):
            raise InvalidSpec(f"The weights {listed(layer.weights)} only train together. Train or `freeze` them all.")
    optimizer = spec.optimizer if isinstance(spec.optimizer, Lbfgs) else Lbfgs(kind="lbfgs")
    if optimizer.pull is None:
        pull = "auto" if optimizer.learning_rate == "auto" else 0.0
        optimizer = optimizer.model_copy(update={"pull": pull})
    filled = {"epochs": spec.epochs or _MOST_EPOCHS, "schedule": Steady(), "batch_norm": "fixed", "back_off": False}
    return spec.model_copy(update={"optimizer": optimizer, **filled})


def with_poisson_losses(given: list[Loss], program: Program, examples: Examples) -> Examples:
    """Use the Poisson loss for an exponential output with no negative target, where the spec names no loss.

    For such an output it is convex, and the squared error is not.
    """
    terms = []
    for loss, term in zip(given, examples.terms, strict=True):
        if loss.kind is None and _predicts_counts(program, term, examples):
            term = term.choosing(kind="poisson")
        terms.append(term)
    return replace(examples, terms=terms)


def _predicts_counts(program: Program, term: LossTerm, examples: Examples) -> bool:
    last = program.producers.get(program.origin(term.reading.name, _KEEPING_VALUES))
    if term.spec.kind != "mse" or last is None or last.op_type != "Exp":
        return False
    return all(targets.min() >= 0 for targets in examples.targets(term))


def _rounding_in_the_way(program: Program, trained: list[str]) -> str | None:
    """Name rounding as an obstacle, if the loss would move in steps, on which a line search finds nothing."""
    changed = downstream(program, trained)
    rounds_results = any(node.domain == ROUNDING and node.outputs[0] in changed for node in program.graph.walk())
    if rounds_results or any(isinstance(program.stored.get(name), StoredQuantised) for name in trained):
        return "quantised layers"
    return None


def _obstacle(
    spec: JobSpec, start: StartingModel, weights: Mapping[str, Weight], trained: list[str], examples: Examples
) -> str | None:
    """Describe what rules the solver out, for a message. None if nothing does."""
    if field := next((field for field, is_given in _OF_STEPS.items() if is_given(spec)), None):
        return f"this `{field}`, a setting of gradient steps"
    if spec.batch_norm == "update" and _trains_batch_norm(weights, trained):
        return "a `batch_norm` of update"
    if spec.init != "keep" and any(weights[name].needs_solver for name in trained):
        return "an `init` other than keep"
    if examples.binding.clips or any(term.skips_nan for term in examples.terms):
        return "clips of different lengths"
    if examples.binding.stream:
        return "a `state` that is carried from call to call"
    if examples.varies:
        return "flips or crops that change from epoch to epoch"
    if not all(term.is_per_row and not term.views and not term.reading.keeps_noise for term in examples.terms):
        return "a loss that is random, or known only for a whole batch"
    if copied_weights((weights[name] for name in trained), examples.binding.fixed_rows):
        return "weights that the file stores once for each row of a batch"
    if start.new_head and absent_classes(spec, examples, start.new_head)[start.new_head.loss]:
        return "a `head` that keeps classes which the data lacks"
    return None


def _suits(program: Program, weights: Mapping[str, Weight], trained: list[str], examples: Examples) -> bool:
    """Tell whether the model suits the solver: it is linear, or a small dense network with uneven scales."""
    size = sum(math.prod(weights[name].stored.shape) for name in trained)
    if size > _MOST_LINEAR_WEIGHTS or not all(loss_class(term).suits_the_solver for term in examples.terms):
        return False
    if any(map(is_random_in_inference, program.graph.walk())) or not _has_only_dense_layers(program, weights, trained):
        return False
    if _trains_batch_norm(weights, trained):  # its statistics can follow the scales, but only in steps
        return False
    try:
        layers = SolvedLayers.of(program, trained, examples)
    except NodeFailed:  # the job is about to be refused, with the reason
        return False
    features_per_row = sum(_feature_count(program, layer) for layer in layers.first)
    if not layers.first or len(examples.rows) * features_per_row > _MOST_FEATURES_KEPT:
        return False
    if layers.are_all_first(trained) and len(layers.last) == len(layers.all):
        return not _has_frozen_layers_after(program, layers.all)
    return size <= _MOST_NETWORK_WEIGHTS and has_uneven_scales(program, layers.first, examples)


def _trains_batch_norm(weights: Mapping[str, Weight], trained: list[str]) -> bool:
    return any(use.node.op_type == "BatchNormalization" for name in trained for use in weights[name].uses)


def _has_only_dense_layers(program: Program, weights: Mapping[str, Weight], trained: list[str]) -> bool:
    """Tell whether every trained matrix belongs to a layer that the solver knows."""
    matrices = {name for name in trained if weights[name].role is Role.MATRIX}
    return matrices.issubset(layer.matrix for layer in find_layers(program, trained))


def _has_frozen_layers_after(program: Program, layers: list[Layer]) -> bool:
    after = downstream(program, (layer.result for layer in layers))
    later = (node for node in program.graph.walk() if not after.isdisjoint(node.inputs))
    return any(role_of(node, 1) is Role.MATRIX for node in later)


def _feature_count(program: Program, layer: Layer) -> int:
    shape = program.stored[layer.matrix].shape
    return shape[-1] if layer.by_output else shape[0]


def _is_a_vector(sizes: ValueSizes, name: str) -> bool:
    """Tell whether a value holds one vector of numbers for each row."""
    layout = sizes.layout(name)
    if layout is None or not np.issubdtype(layout.dtype, np.number):
        return False
    if layout.axis is None:  # the graph takes one row at a time
        return len(layout.row_shape) == 2 and layout.row_shape[0] == 1
    return layout.axis == 0 and len(layout.row_shape) == 1
