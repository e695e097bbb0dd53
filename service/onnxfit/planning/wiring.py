"""Wires a spec's inputs and losses to one dataset."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxfit.data.binding import Source, column_like, columns_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding, ColumnFeed
from onnxfit.data.token_mask import token_mask
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.outputs.decisions import decisions_behind, labels_of
from onnxfit.graph.outputs.readings import Reading
from onnxfit.planning.causality import check_is_causal
from onnxfit.planning.choose_output import choose_term
from onnxfit.planning.classes.action_masks import check_labels_are_allowed
from onnxfit.planning.classes.weighting import sample_weights
from onnxfit.planning.clips.wiring import with_frame_targets, without_padding
from onnxfit.planning.detection import detection_term, is_on_boxes
from onnxfit.planning.examples import Examples
from onnxfit.planning.findings import Findings
from onnxfit.planning.index_checks import check_indices
from onnxfit.planning.inputs.kinds.base import Prepared
from onnxfit.planning.inputs.roles import NO_TARGET, ColumnRoles
from onnxfit.planning.inputs.windows.each_step import at_the_last_steps
from onnxfit.planning.lines import at_own_widths
from onnxfit.planning.mismatch.class_order import with_class_order
from onnxfit.planning.queries import with_queries
from onnxfit.planning.row_mixing import refusal_of_mixed_rows
from onnxfit.planning.state_pairs import pairs_by_name, pairs_to_suggest
from onnxfit.planning.streaming.binding import bind_model
from onnxfit.planning.streaming.lengths import at_full_length, with_own_lengths, with_targets_by_step
from onnxfit.planning.unrolling import for_training, never_looks_ahead
from onnxfit.planning.weights.trainability import Trainability
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import Chat, Columns, JobSpec, Loss
from onnxfit.targets.detectors.probe import detector_results
from onnxfit.targets.output_and_target import TokenColumns
from onnxfit.targets.probing import ProbedOutput
from onnxfit.targets.terms import LossTerm
from onnxfit.transformer_names import (
    ATTENTION_MASK,
    INPUT_IDS,
    POSITION_IDS,
    is_decoder,
    is_mask,
    without_cache_outputs,
)


@dataclass(frozen=True)
class Wiring:
    """A dataset's columns, bound to the model's inputs and to the losses."""

    examples: Examples  # all of the dataset's rows
    inputs: dict[str, Source]  # what feeds each input that the losses need
    trainability: Trainability  # whose parts carry any state
    state: dict[str, str] | None = None  # if the rows are sequences
    unroll: int | None = None
    warnings: tuple[Notice, ...] = ()

    @property
    def losses(self) -> list[Loss]:
        return [term.spec for term in self.examples.terms]

    @property
    def main_loss(self) -> Loss:
        """The first loss that has a target. Its target and its classes stand for the job's."""
        return next((loss for loss in self.losses if loss.target is not None), self.losses[0])


def wire_up(
    spec: JobSpec,
    given: list[Loss],
    trainability: Trainability,
    data: Prepared,
    loss_graphs: Mapping[str, OnnxFile],
    findings: Findings,
) -> Wiring:
    """Bind the model's inputs to columns, and each of the `given` losses to an output and a target."""
    model = trainability.model
    dataset, roles = data.dataset, data.roles
    losses = [_with_target(loss, target, spec, roles) for loss, target in zip(given, roles.loss_targets, strict=True)]

    # Until the outputs have been seen, any that a loss could mean must be computable.
    on_outputs = [loss for loss in losses if not is_on_boxes(loss, dataset)]
    wanted = _inputs_by_output(on_outputs, trainability)
    any_wanted = {name for inputs in wanted.values() for name in inputs}
    if len(on_outputs) < len(losses):
        any_wanted.update(model.program.graph.pruned(detector_results(model, trainability.learned)).inputs)
    needed = [name for name in model.program.graph.inputs if name in any_wanted]
    with roles.suspecting_the_target():
        bound = bind_model(spec, roles, dataset, needed, list(wanted), model)
    probed = bound.binding
    if bound.has_sequences:
        wanted = _without_the_state(wanted, on_outputs, bound.state or {})
    outputs = []
    if on_outputs:
        outputs = findings.outputs(_computable(wanted, on_outputs, trainability, probed, dataset), probed, dataset)
    if spec.window:
        outputs = [at_the_last_steps(output, len(columns_of(roles.loss_targets[0]))) for output in outputs]
    dataset, losses = with_frame_targets(dataset, losses, outputs)

    tokens = _tokens(probed, dataset)
    terms: list[LossTerm] = []
    for loss, as_given in zip(losses, given, strict=True):
        if is_on_boxes(loss, dataset):
            terms.append(detection_term(loss, trainability, probed, data, findings, len(terms)))
            continue
        names_a_target = bool(as_given.target or spec.target)
        loss = _with_implied_kind(loss, names_a_target, probed, outputs, tokens)
        if loss.target is None and loss.target_type not in ("none", "texts"):
            raise InvalidSpec(f"{NO_TARGET} The dataset has {listed(dataset.columns, 30)}.", "unknown_column")
        terms.append(choose_term(loss, outputs, trainability, dataset, tokens, loss_graphs.get(loss.model_id or "")))
    terms = [with_queries(term, data.preprocess, dataset) for term in _named_apart(terms, given)]
    if any(isinstance(entry, Chat) for entry in data.preprocess.values()):
        check_is_causal(next(output for output in outputs if output.name == terms[0].reading.output))

    warnings = bound.warnings
    if not any(term.needs_single_rows for term in terms):
        warnings += _check_rows_are_apart(terms, outputs, probed, findings)
    is_trained_on = findings.dataset_id == spec.dataset_id
    if is_trained_on:
        probed, trainability = for_training(bound, spec.unroll, terms, trainability, dataset)

    read = trainability.part(term.reading for term in terms).graph.inputs
    binding = probed.only(read)
    terms = [term.with_views_of(read) for term in terms]
    if any(term.needs_single_rows for term in terms):
        binding = replace(binding, fixed_rows=1)
    if not binding.rows:
        raise InvalidSpec("No column feeds the model. Bind at least one of its inputs to a column with `inputs`.")
    padding = None
    if outputs and binding.rows.keys() == probed.rows.keys():
        as_trained = replace(probed, fixed_rows=binding.fixed_rows)
        padding = findings.padding(outputs[0].probe, terms, as_trained)
    weights = sample_weights(roles.sample_weight, dataset, terms)
    examples = Examples(dataset, np.arange(dataset.rows), binding, terms, weights).with_padding(padding)
    is_causal = never_looks_ahead(bound, terms, model, dataset)
    examples = without_padding(examples, outputs, has_state=is_causal)
    if bound.has_sequences:
        examples = with_own_lengths(with_targets_by_step(examples), outputs, is_causal)
        examples = at_full_length(examples, model.program)
    examples = at_own_widths(examples, outputs)

    check_indices(trainability, examples)
    check_labels_are_allowed(model, examples)
    inputs = {name: source for name, source in bound.sources.items() if name in read}
    unroll = probed.stream.unroll if probed.stream else spec.unroll
    wiring = Wiring(with_class_order(model, examples), inputs, trainability, bound.state, unroll, warnings)
    _refuse_unused_fields(spec, roles, wiring)
    return wiring


def _without_the_state(
    wanted: dict[str, list[str]], losses: list[Loss], state: Mapping[str, str]
) -> dict[str, list[str]]:
    """Leave out the outputs that are only the new state, unless a loss names them or there are no others."""
    unmeant = set(state.values()) - {loss.output for loss in losses}
    return {name: inputs for name, inputs in wanted.items() if name not in unmeant} or wanted


def _check_rows_are_apart(
    terms: list[LossTerm], outputs: list[ProbedOutput], binding: Binding, findings: Findings
) -> tuple[Notice, ...]:
    """Refuse predictions that depend on the other rows of the batch. A graph's own loss may compare rows."""
    # An output is only taken to have its frames first once its rows have been seen to be independent.
    unchecked = [term for term in terms if not term.reading.has_time_first]
    predicted = {term.reading.output for term in unchecked if term.spec.target_type != "none"}
    mixing = findings.mixing_rows([output for output in outputs if output.name in predicted], binding)
    if mixing.directly:
        raise refusal_of_mixed_rows(mixing.directly, pairs_to_suggest(findings.model, binding.constants))
    return mixing.warnings


def _inputs_by_output(losses: list[Loss], trainability: Trainability) -> dict[str, list[str]]:
    """For each output that a loss could mean, the inputs that it needs."""
    keeps_noise = any(loss.keeps_noise() for loss in losses)
    readings = [Reading(name, keeps_noise=keeps_noise) for name in _candidates(losses, trainability)]
    return {reading.output: trainability.part([reading]).graph.inputs for reading in readings}


def _with_implied_kind(
    loss: Loss, names_a_target: bool, binding: Binding, outputs: list[ProbedOutput], tokens: TokenColumns | None
) -> Loss:
    """Recognise the losses that need no column of their own: one that the graph computes, and the next token."""
    fed = {column for columns in binding.columns().values() for column in columns}
    has_own_loss = any(output.row_shape is None or "loss" in output.name.lower() for output in outputs)
    graph_takes_the_label = has_own_loss and set(columns_of(loss.target)) <= fed
    if loss.kind is None and loss.output is None and not names_a_target and graph_takes_the_label:
        return loss.model_copy(update={"kind": "output", "target": None})
    if loss.target is not None or tokens is None:
        return loss
    # An encoder would see the next token, so that loss is chosen unasked only for a decoder.
    if loss.target_type == "tokens" or (loss.kind is None and is_decoder(binding.constants)):
        return loss.model_copy(update={"kind": loss.kind or "next_token", "target": tokens.ids})
    return loss


def _tokens(binding: Binding, dataset: ColumnDataset) -> TokenColumns | None:
    """The column that feeds `input_ids`, or the only input that takes a row of integers, with its mask."""
    candidates = {
        name: feed
        for name, feed in binding.rows.items()
        if isinstance(feed, ColumnFeed) and len(feed.columns) == len(feed.row_shape) == 1 and feed.dtype.kind == "i"
    }
    if INPUT_IDS in candidates:
        ids = [candidates[INPUT_IDS]]
    else:
        ids = [feed for name, feed in candidates.items() if not is_mask(name) and name != POSITION_IDS]
    if len(ids) != 1:
        return None
    mask = binding.mask
    if mask is None and (column := column_like(dataset, ATTENTION_MASK)):  # the data may have one that the graph lacks
        feed = ColumnFeed((column,), np.dtype(np.int64), (dataset.columns[column][0].size,))
        mask = token_mask(column, feed, [], dataset)
    return TokenColumns(ids[0].columns[0], mask)


def _with_target(loss: Loss, target: Columns | None, spec: JobSpec, roles: ColumnRoles) -> Loss:
    """Fill in a loss's target, and the job's `classes` if they apply to it."""
    if loss.target_type == "none":
        if loss.target is not None:
            raise InvalidSpec("An `output` loss takes no `target`. Bind the graph's label input with `inputs`.")
        return loss
    if loss.target_type == "texts":
        return loss
    shares_the_target = target == roles.target or len(spec.losses) == 1
    takes_classes = loss.target_type in (None, "classes", "boxes", "transcripts")
    classes = loss.classes or None
    if not classes and shares_the_target and takes_classes:
        classes = spec.classes
    return loss.model_copy(update={"target": target, "classes": classes})


def _candidates(losses: list[Loss], trainability: Trainability) -> list[str]:
    """The outputs that the losses name, and if one names none, all that could be meant."""
    outputs = trainability.program.graph.outputs
    named = [loss.output for loss in losses if loss.output is not None]
    inner = {name for node in trainability.model.proto.graph.node for name in node.output if name}
    for name in named:
        if name not in outputs and name not in inner:
            detail = f"The model has no output {name!r}, nor an inner tensor of that name. It has {listed(outputs)}."
            raise InvalidSpec(detail, "unknown_output")
        if trainability.unknown_nodes(name):
            raise InvalidSpec(
                " ".join(blocker.detail for blocker in trainability.blockers([name])[:10]), "unsupported_operator"
            )
    if len(named) == len(losses):
        return list(dict.fromkeys(named))
    usable = trainability.trainable_outputs or [
        name for name in outputs if not trainability.unknown_nodes(name)
    ]  # to evaluate
    if not usable:
        raise InvalidSpec(
            " ".join(blocker.detail for blocker in trainability.blockers(outputs)[:10]), "unsupported_operator"
        )
    likely = without_cache_outputs(usable)
    scores = [name for name in likely if not decisions_behind(trainability.program, name)]
    redundant = {label for name in scores for label in labels_of(trainability.program, name)}
    return list(dict.fromkeys([*named, *(name for name in likely if name not in redundant)]))


def _computable(
    wanted: dict[str, list[str]],
    losses: list[Loss],
    trainability: Trainability,
    binding: Binding,
    dataset: ColumnDataset,
) -> list[str]:
    """List the outputs whose inputs are all bound, and refuse the job if one that is needed is not.

    `wanted` has the inputs of each output.
    """
    bound = {*binding.rows, *binding.constants}
    lacks = {output: [name for name in inputs if name not in bound] for output, inputs in wanted.items()}
    names = [name for name in wanted if not lacks[name]]
    blocking = [loss.output for loss in losses if loss.output and lacks[loss.output]]
    if not names:
        blocking = list(wanted)
    labels = [name for name in wanted if decisions_behind(trainability.program, name)]
    if all(lacks[name] for name in labels) and any(_may_mean_a_label(loss, dataset) for loss in losses):
        blocking += labels  # or a state, which needs no mask, would be trained in a policy's place
    if blocking:
        fewest = min((lacks[name] for name in blocking), key=len)
        state = {name: output for name, output in pairs_by_name(trainability.model).items() if name in fewest}
        if state and state.keys() == set(fewest):
            raise InvalidSpec(
                f"Nothing feeds the model's input {listed(fewest)}, which seems to be its state. To carry that along "
                f'each row, give "state": {json.dumps(state)} and a whole sequence in each row. Or give each a column '
                'in `inputs`, or a constant such as {"value": 0}.',
                "unbound_input",
            )
        raise InvalidSpec(
            f"Nothing feeds the model's input {listed(fewest)}. The dataset "
            f"has {listed(dataset.columns, 30)}. In `inputs`, give each a column, or a constant such as "
            '{"value": 0}.',
            "unbound_input",
        )
    return names


def _may_mean_a_label(loss: Loss, dataset: ColumnDataset) -> bool:
    """Tell whether the loss names no output, and its target starts with whole numbers or text."""
    columns = [dataset.columns[name] for name in columns_of(loss.target)]
    are_whole = (column.dtype.kind != "f" or not np.modf(column[:256])[0].any() for column in columns)
    return loss.output is None and bool(columns) and all(are_whole)


def _named_apart(terms: list[LossTerm], given: list[Loss]) -> list[LossTerm]:
    """Give losses that share a default name their kind as a suffix. Names that still clash are refused."""
    names = [term.name for term in terms]
    renamed = []
    for term, loss in zip(terms, given, strict=True):
        if loss.name is None and names.count(term.name) > 1:
            term = term.choosing(name=f"{term.name[:150]}_{term.spec.kind}")
        renamed.append(term)
    if len({term.name for term in renamed}) < len(renamed):
        raise InvalidSpec(f"The losses are called {listed(term.name for term in renamed)}. Give each its own `name`.")
    return renamed


def _refuse_unused_fields(spec: JobSpec, roles: ColumnRoles, wiring: Wiring) -> None:
    if spec.target and wiring.main_loss.target is None:
        raise InvalidSpec("`target` is given, but an `output` loss takes none. Bind the graph's label with `inputs`.")
    if spec.target and not any(loss.target == roles.target for loss in wiring.losses):
        raise InvalidSpec("`target` is given, but every loss has a target of its own.")
    # A detector may add its background, and `ctc` its blank.
    may_add_a_class = any(loss.target_type in ("boxes", "transcripts") for loss in wiring.losses)
    if spec.classes and not may_add_a_class and not any(loss.classes == spec.classes for loss in wiring.losses):
        raise InvalidSpec("`classes` is given, but no loss takes class labels from the job's `target`.")
