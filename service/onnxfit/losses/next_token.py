"""A language model's loss: the cross-entropy of each position's scores against the token that follows."""

from dataclasses import replace

from onnxfit.data.feeds import NextTokenFeed
from onnxfit.losses.base import implements
from onnxfit.losses.cross_entropy import CrossEntropy
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm


@implements("next_token")
class NextToken(CrossEntropy):
    suits_the_solver = False

    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        if len(pair.shape) != 2 or len(pair.target_shape) != 1 or pair.is_text:
            raise pair.mismatch("`next_token` needs a row of token ids, and scores for each of its positions")
        term = super().fit(term, pair)
        assert term.target is not None
        mask = pair.tokens.mask if pair.tokens else None
        if mask and mask.feed.row_shape != pair.target_shape:
            raise pair.mismatch(f"the mask {mask.name!r} has another length")
        return replace(term, target=NextTokenFeed(term.target, mask, IGNORED))

    @classmethod
    def usual_metrics(cls, term: LossTerm) -> list[str]:
        return ["accuracy", "perplexity"]
