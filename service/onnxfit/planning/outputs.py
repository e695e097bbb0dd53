"""Chooses the output that a loss applies to, where the spec does not name one."""

import re

from onnxfit.data.columns import Dataset
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.planning.labels import IGNORED, distinct
from onnxfit.planning.pairing import Pairing, Tokens
from onnxfit.planning.probing import Output
from onnxfit.planning.terms import Term, wire
from onnxfit.spec import Loss

_PREDICTION = re.compile(r"logit|prob|score|predict", re.IGNORECASE)


def choose_term(
    loss: Loss, outputs: list[Output], model: OnnxFile, dataset: Dataset, tokens: Tokens | None, graph: OnnxFile | None
) -> Term:
    if loss.output is not None:
        outputs = [output for output in outputs if output.name == loss.output]
    elif loss.target is None:
        outputs = [each for each in outputs if each.row_shape is None or "loss" in each.name.lower()] or outputs
    if not outputs:
        what = "No output of the model is" if loss.output is None else f"The output {loss.output!r} is not"
        raise InvalidSpec(f"{what} a float tensor with an entry for each row, so no loss can be taken on it.")
    terms, refusals = [], []
    for output in outputs:
        try:
            terms.append(wire(loss, Pairing(output, loss.target, model, dataset, tokens), graph))
        except InvalidSpec as refusal:
            refusals.append(refusal)
    if not terms:
        # An output that only has another shape was probably not meant, so its refusal says least.
        telling = [each for each in refusals if each.code != "shape_mismatch"] or refusals
        raise InvalidSpec(" ".join(dict.fromkeys(each.detail for each in telling[:3])), telling[0].code)
    ranks = [_rank(term, dataset) for term in terms] if len(terms) > 1 else [()]
    best = [term for term, rank in zip(terms, ranks, strict=True) if rank == max(ranks)]
    if len(best) > 1:
        raise InvalidSpec(
            f"The outputs {listed(term.spec.output for term in best)} all fit. Say which one to train, as in "
            f'"losses": [{{"output": "{best[0].spec.output}"}}].',
            "ambiguous_output",
        )
    return best[0]


def _rank(term: Term, dataset: Dataset) -> tuple[bool, ...]:
    """Signs that this is the output that was meant, the strongest first."""
    output, target = term.reading.output, term.spec.target
    has_every_class = False
    if term.class_axis is not None and not term.soft_labels and isinstance(target, str):
        present = [label for label in distinct(dataset.columns[target]).tolist() if label != IGNORED]
        has_every_class = len(present) == term.class_count
    gives_probabilities = term.spec.output_kind in ("probabilities", "log_probabilities")
    return output == target, has_every_class, gives_probabilities, bool(_PREDICTION.search(output))
