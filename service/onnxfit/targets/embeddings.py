"""Matches an encoder's output to the texts that a loss compares: how it is pooled, and a pass for each text."""

from dataclasses import replace

from onnxfit.data.feeds import Binding, ColumnFeed, PositionFeed, RowFeed
from onnxfit.errors import InvalidSpec
from onnxfit.graph.interface import POOLING_KEY, recorded
from onnxfit.graph.outputs.pooling import Pool
from onnxfit.schemas.descriptions import Notice
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm

TEXT_NUMBERS = "texts::numbers"  # a column that numbers each row's texts. Those with the same tokens share a number.
USUAL_TEMPERATURE = 0.05
_POOLINGS = ("mean", "first", "last", "max")


def view_column(input_name: str, text: str) -> str:
    """The name of the column that feeds this input with the tokens of a text other than the anchor."""
    return f"{text}::{input_name}"


def fit_embeddings(term: LossTerm, pair: OutputAndTarget) -> LossTerm:
    """Have a term read one vector for each text, and give it a view for each text but the anchor."""
    if term.spec.reduction != "mean":
        raise InvalidSpec(f"`{term.spec.kind}` is a mean over its batch, and takes no other `reduction`.")
    binding = pair.output.probe.binding
    views = tuple(_view(binding, text, pair) for text in term.spec.texts[1:])
    term = term.choosing(output_kind="values", temperature=term.spec.temperature or USUAL_TEMPERATURE)
    return replace(_with_pooling(term, pair), views=views)


def _with_pooling(term: LossTerm, pair: OutputAndTarget) -> LossTerm:
    name, shape, binding = pair.output.name, pair.output.row_shape or (), pair.output.probe.binding
    widths = {feed.row_shape for feed in binding.rows.values() if isinstance(feed, ColumnFeed)}
    has_tokens = len(shape) == 2 and shape[:1] in widths and not term.reading.layout and not binding.row_axes
    if not has_tokens and len(pair.shape) == 1 and term.spec.pooling in (None, "none"):
        return term.choosing(pooling="none")
    if not has_tokens or term.spec.pooling == "none":
        raise InvalidSpec(
            f"The output {name!r} has rows of shape {list(shape)}. The loss needs a vector for each text and no "
            "`pooling`, or a vector for each token to pool.",
            "shape_mismatch",
        )
    kind, warning = _pooling(term, pair)
    mask = binding.mask.name if binding.mask and not binding.mask.marks_padding else None
    reading = replace(term.reading, pool=Pool(kind, mask))
    return replace(term.choosing(warning, pooling=kind), reading=reading, row_shape=shape[1:])


def _pooling(term: LossTerm, pair: OutputAndTarget) -> tuple[str, Notice | None]:
    """Choose the pooling: as given, as the model was last trained, as its config says, or else the mean."""
    config, earlier = pair.model.configs.text, recorded(pair.model, POOLING_KEY).get(pair.output.name, [None])[0]
    kind = term.spec.pooling or earlier or config.pooling
    if kind is None:
        detail = (
            "Neither the graph nor a config says how the tokens' vectors become one, so their mean was taken. If the "
            "model's callers take the first or the last token, give the loss's `pooling`."
        )
        return "mean", Notice(code="pooling_guessed", detail=detail)
    if kind not in _POOLINGS:
        raise InvalidSpec(f"The model pools by {kind!r}, which onnxfit cannot. Give the loss's `pooling`.")
    detail = "The model's folder has a dense layer after the pooling, which its file lacks. The job trains without it."
    return kind, Notice(code="dense_layer_missing", detail=detail) if config.has_dense else None


def _view(binding: Binding, text: str, pair: OutputAndTarget) -> dict[str, RowFeed]:
    """The feeds that give the model this text in the anchor's place."""

    def moved(feed: ColumnFeed) -> ColumnFeed:
        column = view_column(feed.columns[0], text)
        return replace(feed, columns=(column,)) if column in pair.dataset.columns else feed

    view: dict[str, RowFeed] = {}
    for name, feed in binding.rows.items():
        if isinstance(feed, PositionFeed) and isinstance(feed.tokens, ColumnFeed):
            mask = replace(feed.mask, feed=moved(feed.mask.feed)) if feed.mask else None
            view[name] = replace(feed, tokens=moved(feed.tokens), mask=mask)
        elif isinstance(feed, ColumnFeed) and moved(feed) != feed:
            view[name] = moved(feed)
    return view
