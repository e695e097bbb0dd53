"""Wires a spec's inputs and losses to one dataset."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxfit.data.binding import Source, bind, column_like, columns_of, find_column
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding, ColumnFeed
from onnxfit.data.token_mask import token_mask
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import imputed_inputs, inputs_of, sequence_first_inputs
from onnxfit.graph.outputs.decisions import decisions_behind, labels_of
from onnxfit.graph.outputs.readings import Reading
from onnxfit.planning.choose_output import choose_term
from onnxfit.planning.classes.action_masks import check_labels_are_allowed
from onnxfit.planning.classes.weighting import sample_weights
from onnxfit.planning.examples import Examples
from onnxfit.planning.index_checks import check_indices
from onnxfit.planning.inputs.columns import NO_TARGET, job_target, sources_of, suspecting_the_target, target_of
from onnxfit.planning.inputs.padding import needless_padding
from onnxfit.planning.mismatch.class_order import with_class_order
from onnxfit.planning.weights.trainability import Trainability
from onnxfit.spec import JobSpec, Loss
from onnxfit.targets.output_and_target import TokenColumns
from onnxfit.targets.probing import probe_outputs
from onnxfit.targets.terms import LossTerm
from onnxfit.transformer_names import (
    ATTENTION_MASK,
    INPUT_IDS,
    POSITION_IDS,
    is_decoder,
    is_mask,
    without_cache_outputs,
)


def wire_up(
    spec: JobSpec, survey: Trainability, dataset: ColumnDataset, loss_graphs: Mapping[str, OnnxFile]
) -> tuple[JobSpec, Examples]:
    """The spec with its inputs, target, classes and losses filled in, and all of the dataset's rows."""
    model = survey.model
    losses = [_with_target(loss, spec, dataset) for loss in spec.losses]
    weights = find_column(dataset, spec.sample_weight, "sample_weight") if spec.sample_weight is not None else None
    keeps_noise = any(loss.keeps_noise() for loss in losses)
    wanted = {
        name: survey.part([Reading(name, keeps_noise=keeps_noise)]).graph.inputs for name in _candidates(losses, survey)
    }
    needed = [name for name in model.program.graph.inputs if any(name in inputs for inputs in wanted.values())]
    sources = sources_of(spec, model, dataset, needed)
    used = [each for each in inputs_of(model) if each.name in needed]
    with suspecting_the_target(spec, dataset, model):
        binding = bind(used, sources, dataset, imputed_inputs(model.program), sequence_first_inputs(model.program))
    names = _computable(wanted, losses, survey, binding, dataset)
    outputs = probe_outputs(model, names, binding, dataset)

    fed = {column for columns in binding.columns().values() for column in columns}
    has_own_loss = any(output.row_shape is None or "loss" in output.name.lower() for output in outputs)
    tokens, terms = _tokens(binding, dataset), []
    for loss, given in zip(losses, spec.losses, strict=True):
        graph_takes_the_label = has_own_loss and set(columns_of(loss.target)) <= fed
        if loss.kind is None and loss.output is None and not (given.target or spec.target) and graph_takes_the_label:
            loss = loss.model_copy(update={"kind": "output", "target": None})
        elif loss.target is None and tokens and (loss.target_type == "tokens" or _predicts_next_tokens(loss, binding)):
            loss = loss.model_copy(update={"kind": loss.kind or "next_token", "target": tokens.ids})
        if loss.target is None and loss.target_type != "none":
            raise InvalidSpec(f"{NO_TARGET} The dataset has {listed(dataset.columns, 30)}.", "unknown_column")
        terms.append(choose_term(loss, outputs, survey, dataset, tokens, loss_graphs.get(loss.model_id or "")))
    terms = _named_apart(terms, spec.losses)

    read = survey.part(term.reading for term in terms).graph.inputs
    probed, binding = binding, binding.only(read)
    if any(term.needs_single_rows for term in terms):
        binding = replace(binding, fixed_rows=1)
    if not binding.rows:
        raise InvalidSpec("No column feeds the model. Bind at least one of its inputs to a column with `inputs`.")
    same_inputs = list(probed.rows) == list(binding.rows) and probed.fixed_rows == binding.fixed_rows
    may_cut = same_inputs and not any(term.views for term in terms)  # a view's rows have lengths of their own
    judge, chosen = outputs[0].probe.judge, [term.reading.output for term in terms]
    padding = needless_padding(judge, chosen, probed, dataset) if may_cut else None
    examples = Examples(
        dataset, np.arange(dataset.rows), binding, terms, sample_weights(weights, dataset, terms), padding
    )
    check_indices(survey, examples)
    check_labels_are_allowed(model, examples)
    examples = with_class_order(model, examples)
    return _filled_in(spec, dataset, sources, read, examples.terms), examples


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


def _predicts_next_tokens(loss: Loss, binding: Binding) -> bool:
    """An encoder would see the next token, so that loss is chosen unasked only for a model with a decoder's cache."""
    return loss.kind is None and is_decoder(binding.constants)


def _with_target(loss: Loss, spec: JobSpec, dataset: ColumnDataset) -> Loss:
    if loss.target_type == "none":
        if loss.target is not None:
            raise InvalidSpec("An `output` loss takes no `target`. Bind the graph's label input with `inputs`.")
        return loss
    target = target_of(loss, spec, dataset)
    shares_the_target = target == job_target(spec, dataset) or len(spec.losses) == 1
    takes_classes = loss.target_type in (None, "classes")
    classes = loss.classes or (spec.classes if shares_the_target and takes_classes else None)
    return loss.model_copy(update={"target": target, "classes": classes})


def _candidates(losses: list[Loss], survey: Trainability) -> list[str]:
    """The outputs that the losses name, and if one names none, all that could be meant."""
    outputs = survey.program.graph.outputs
    named = [loss.output for loss in losses if loss.output is not None]
    inner = {name for node in survey.model.proto.graph.node for name in node.output if name}
    for name in named:
        if name not in outputs and name not in inner:
            detail = f"The model has no output {name!r}, nor an inner tensor of that name. It has {listed(outputs)}."
            raise InvalidSpec(detail, "unknown_output")
        if survey.unknown_nodes(name):
            raise InvalidSpec(" ".join(each.detail for each in survey.blockers([name])[:10]), "unsupported_operator")
    if len(named) == len(losses):
        return list(dict.fromkeys(named))
    usable = survey.trainable_outputs or [name for name in outputs if not survey.unknown_nodes(name)]  # to evaluate
    if not usable:
        raise InvalidSpec(" ".join(each.detail for each in survey.blockers(outputs)[:10]), "unsupported_operator")
    likely = without_cache_outputs(usable)
    scores = [name for name in likely if not decisions_behind(survey.program, name)]
    redundant = {label for name in scores for label in labels_of(survey.program, name)}
    return list(dict.fromkeys([*named, *(name for name in likely if name not in redundant)]))


def _computable(
    wanted: dict[str, list[str]], losses: list[Loss], survey: Trainability, binding: Binding, dataset: ColumnDataset
) -> list[str]:
    """The outputs whose inputs are all bound. `wanted` has those inputs for each."""
    bound = {*binding.rows, *binding.constants}
    lacks = {name: [each for each in inputs if each not in bound] for name, inputs in wanted.items()}
    names = [name for name in wanted if not lacks[name]]
    blocking = [loss.output for loss in losses if loss.output and lacks[loss.output]] if names else list(wanted)
    labels = [name for name in wanted if decisions_behind(survey.program, name)]
    if all(lacks[name] for name in labels) and any(_may_mean_a_label(loss, dataset) for loss in losses):
        blocking += labels  # or a state, which needs no mask, would be trained in a policy's place
    if blocking:
        fewest = min((lacks[name] for name in blocking), key=len)
        raise InvalidSpec(
            f"Nothing feeds the model's input {listed(fewest)}. The dataset "
            f"has {listed(dataset.columns, 30)}. In `inputs`, give each a column, or a constant such as "
            '{"value": 0}.',
            "unbound_input",
        )
    return names


def _may_mean_a_label(loss: Loss, dataset: ColumnDataset) -> bool:
    columns = [dataset.columns[name] for name in columns_of(loss.target)]
    are_whole = (each.dtype.kind != "f" or not (each[:256] % 1).any() for each in columns)
    return loss.output is None and bool(columns) and all(are_whole)


def _named_apart(terms: list[LossTerm], given: list[Loss]) -> list[LossTerm]:
    names = [term.name for term in terms]
    terms = [
        term.choosing(name=f"{term.name[:150]}_{term.spec.kind}")
        if loss.name is None and names.count(term.name) > 1
        else term
        for term, loss in zip(terms, given, strict=True)
    ]
    if len({term.name for term in terms}) < len(terms):
        raise InvalidSpec(f"The losses are called {listed(term.name for term in terms)}. Give each its own `name`.")
    return terms


def _filled_in(
    spec: JobSpec, dataset: ColumnDataset, sources: dict[str, Source], read: list[str], terms: list[LossTerm]
) -> JobSpec:
    first = next((term.spec for term in terms if term.spec.target is not None), terms[0].spec)
    meant = [job_target(spec, dataset)] if spec.target else []
    if meant and first.target is not None and not any(term.spec.target in meant for term in terms):
        raise InvalidSpec("`target` is given, but every loss has a target of its own.")
    if spec.target and first.target is None:
        raise InvalidSpec("`target` is given, but an `output` loss takes none. Bind the graph's label with `inputs`.")
    if spec.classes and not any(term.spec.classes == spec.classes for term in terms):
        raise InvalidSpec("`classes` is given, but no loss takes class labels from the job's `target`.")
    return spec.model_copy(
        update={
            "inputs": {name: source for name, source in sources.items() if name in read},
            "target": first.target,
            "classes": first.classes,
            "losses": [term.spec for term in terms],
        }
    )
