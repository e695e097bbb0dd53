"""Chooses the output that a loss applies to, where the spec does not name one."""

import re

from onnxfit.data.columns import ColumnDataset
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.interface import outputs_of
from onnxfit.graph.outputs.decisions import decisions_behind, labels_of
from onnxfit.losses import fit_loss
from onnxfit.planning.weights.trainability import Trainability
from onnxfit.spec import Loss
from onnxfit.targets.labels import IGNORED, distinct
from onnxfit.targets.masks import pixel_layouts, rank_of_a_segmenters_output
from onnxfit.targets.output_and_target import OutputAndTarget, TokenColumns, sums_to_one
from onnxfit.targets.probing import ProbedOutput
from onnxfit.targets.terms import LossTerm

_PREDICTION = re.compile(r"logit|prob|score|predict", re.IGNORECASE)


def choose_term(
    loss: Loss,
    outputs: list[ProbedOutput],
    trainability: Trainability,
    dataset: ColumnDataset,
    tokens: TokenColumns | None,
    graph: OnnxFile | None,
) -> LossTerm:
    """Fit one loss to the output that it most likely means.

    Raises `InvalidSpec` if no output fits, or if several fit equally well.
    """
    if loss.output is not None:
        outputs = [output for output in outputs if output.name == loss.output]
    elif loss.target is None:
        outputs = [output for output in outputs if output.row_shape is None or "loss" in output.name.lower()] or outputs
    if not outputs:
        what = "No output of the model is"
        if loss.output is not None:
            what = f"The output {loss.output!r} is not"
        raise InvalidSpec(f"{what} a float tensor with an entry for each row, so no loss can be taken on it.")
    pairs = [OutputAndTarget(output, loss, trainability.model, dataset, tokens, graph) for output in outputs]
    if pairs[0].has_mask_files and (main := _main_segmentation(pairs)):
        return fit_loss(main)
    may_take_labels = loss.target_type in (None, "classes", "tokens")
    deciding = []
    if len(pairs) > 1 and may_take_labels:
        deciding = [pair for pair in pairs if _decides_the_target(pair)]
    if deciding:
        pairs = [pair for pair in pairs if pair in deciding or _may_rival(pair, deciding)]
    terms = _fitting(pairs)
    best = _best(terms, deciding, trainability)
    if loss.output is None and best not in deciding:
        _check_no_label_is_meant(best, terms[best], trainability)
    return terms[best]


def _main_segmentation(pairs: list[OutputAndTarget]) -> OutputAndTarget | None:
    """Pick the output to train on a column of masks, if any has scores for their pixels. Of equals, it is the first."""
    ranks = {}
    for pair in pairs:
        if layouts := pixel_layouts(pair.shape, pair.given_shape):
            ranks[pair] = rank_of_a_segmenters_output(pair.model.program, pair.output.name, layouts[0])
    return max(ranks, key=ranks.__getitem__, default=None)


def _best(
    terms: dict[OutputAndTarget, LossTerm], deciding: list[OutputAndTarget], trainability: Trainability
) -> OutputAndTarget:
    """Pick the highest-ranked of the outputs that fit. A tie is refused as ambiguous."""
    if len(terms) == 1:
        return next(iter(terms))
    ranks = {pair: _rank(term, pair, pair in deciding) for pair, term in terms.items()}
    rivals = _without_twins(sorted(ranks, key=ranks.__getitem__, reverse=True), trainability)
    best = [pair for pair in rivals if ranks[pair] == ranks[rivals[0]]]
    if len(best) > 1:
        raise InvalidSpec(
            f"The outputs {listed(pair.output.name for pair in best)} all fit. Say which one to train, as in "
            f'"losses": [{{"output": "{best[0].output.name}"}}].',
            "ambiguous_output",
        )
    return best[0]


def _fitting(pairs: list[OutputAndTarget]) -> dict[OutputAndTarget, LossTerm]:
    """Fit the loss to each output that can take it. If none can, raise the most informative refusals."""
    terms, refusals = {}, []
    for pair in pairs:
        try:
            terms[pair] = fit_loss(pair)
        except InvalidSpec as refusal:
            refusals.append(refusal)
    if not terms:
        # An output that only has another shape was probably not meant, so its refusal says least.
        informative = [error for error in refusals if error.code != "shape_mismatch"] or refusals
        raise InvalidSpec(" ".join(dict.fromkeys(error.detail for error in informative[:3])), informative[0].code)
    return terms


def _decides_the_target(pair: OutputAndTarget) -> bool:
    """Whether the model makes labels from these scores, and the target looks like such labels."""
    decisions = pair.decisions or list(labels_of(pair.model.program, pair.output.name).values())
    if not decisions or not pair.columns or pair.output.row_shape is None:
        return False
    if decisions[0].axis is None or not pair.shape:
        return pair.lines_up and pair.holds_labels(2)
    if pair.lines_up:
        is_one_hot = (sums_to_one(pair.target_sample(), axis) for axis in range(len(pair.shape)))
        return not pair.is_text and pair.holds_labels(2) and any(is_one_hot)
    # With a few labels too many it is still that output that was meant, and its refusal names them.
    return any(pair.holds_labels(2 * pair.shape[axis]) for axis in pair.label_axes)


def _check_no_label_is_meant(pair: OutputAndTarget, term: LossTerm, trainability: Trainability) -> None:
    """Refuse to train a hidden state on labels that may be meant for another output.

    That is an output of whole numbers, which other weights compute and which passes no gradient back.
    """
    name, program = pair.output.name, trainability.program
    is_plain = pair.activation is None and name != pair.target and not _PREDICTION.search(name)
    if not is_plain or term.class_axis is None or term.soft_labels or pair.decisions:
        return
    others = trainability.learned - trainability.reached([name])
    for output in outputs_of(trainability.model):
        is_whole = output.dtype.startswith(("int", "uint", "bool", "str"))
        if is_whole and not decisions_behind(program, output.name) and output.name in downstream(program, others):
            raise InvalidSpec(
                f"The labels may be meant for the output {output.name!r}, but the scores behind it cannot be found. "
                f'Name the inner tensor that holds them in "losses": [{{"output": …}}], or {name!r} to train that.',
                "ambiguous_output",
            )


def _may_rival(pair: OutputAndTarget, deciding: list[OutputAndTarget]) -> bool:
    """Tell whether an output may be meant although the `deciding` ones make labels like the target's.

    A state or a value may happen to fit labels. Only another classifier, or an output named like the target, counts.
    """
    program, name = pair.model.program, pair.output.name
    if name == pair.target:
        return True
    before = program.graph.pruned(other.output.name for other in deciding).nodes
    is_attention = program.producers.get(program.origin(name)) in before
    return pair.activation in ("softmax", "log_softmax") and not is_attention


def _rank(term: LossTerm, pair: OutputAndTarget, decides: bool) -> tuple[bool, ...]:
    """Build a sort key from the signs that this output was meant, the strongest sign first."""
    output, target = term.reading.output, term.spec.target
    has_every_class = False
    if term.class_axis is not None and not term.soft_labels and isinstance(target, str):
        present = [label for label in distinct(pair.values).tolist() if label != IGNORED]
        has_every_class = len(present) == term.class_count
    is_last_resort = (bool(pair.decisions) and not decides) or (term.soft_labels and not pair.lines_up and not decides)
    gives_probabilities = term.spec.output_kind in ("probabilities", "log_probabilities")
    signs = (has_every_class, decides, gives_probabilities, bool(_PREDICTION.search(output)))
    return output == target, not is_last_resort, *signs


def _without_twins(ranked: list[OutputAndTarget], trainability: Trainability) -> list[OutputAndTarget]:
    """Drop the outputs that duplicate another, with the same shape and the same weights behind them.

    A sampled output gives way to a deterministic one, and of several that give labels only the first stays.
    """
    weights = {pair: trainability.reached([pair.output.name]) & trainability.learned for pair in ranked}
    kept: list[OutputAndTarget] = []
    for pair in ranked:
        twins = [other for other in ranked if (weights[other], other.shape) == (weights[pair], pair.shape)]
        gives_way = pair.is_sampled and any(not twin.is_sampled for twin in twins)
        repeats = bool(pair.decisions) and any(twin in kept for twin in twins)
        if pair.output.name == pair.target or not (gives_way or repeats):
            kept.append(pair)
    return kept
