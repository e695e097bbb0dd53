"""Has a decoder answer a few of the measured prompts, before and after training, for a person to compare."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxfit.data.tokens import Tokenizer
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.tokens import token_inputs
from onnxfit.planning.plan import Plan
from onnxfit.runtime.generation import GreedyDecoder
from onnxfit.schemas.companions import TOKENIZER
from onnxfit.schemas.descriptions import Answer
from onnxfit.spec import Chat
from onnxfit.targets.labels import IGNORED
from onnxfit.user_text import printable

log = logging.getLogger(__name__)

_PROMPTS, _ROWS_TO_CHOOSE_FROM = 4, 64
_MOST_TOKENS, _FEWEST_TOKENS = 32, 8
_MOST_WORK_WITHOUT_A_CACHE = 2**38  # multiplications
_LONGEST_PROMPT, _LONGEST_ANSWER = 400, 250  # in characters, since every list of jobs has them


class _Exchange(NamedTuple):
    """The tokens before a row's last answer, and that answer's."""

    prompt: list[int]
    answer: list[int]


def sample_answers(plan: Plan, retrained: OnnxFile | None, files: Mapping[str, Path]) -> list[Answer] | None:
    """Answer with the uploaded model, and with `retrained` unless the job returns the former.

    Returns None for a job that is not on chats, and if the model cannot generate.
    """
    if not any(isinstance(entry, Chat) for entry in plan.spec.preprocess.values()):
        return None
    try:
        return _answers(plan, retrained, Tokenizer(files[TOKENIZER]))
    except Exception as error:  # the model has been trained and checked, and is worth more than these samples
        log.warning("The model could not generate the sample answers: %s", error)
        return None


def _answers(plan: Plan, retrained: OnnxFile | None, tokenizer: Tokenizer) -> list[Answer]:
    exchanges = _of_like_length(_exchanges(plan))
    stops = _end_tokens(plan, tokenizer, exchanges)
    before = _generated(plan, plan.model, exchanges, stops)
    after = _generated(plan, retrained, exchanges, stops) if retrained else before

    def as_text(answer: list[int]) -> str:
        text = _decoded(tokenizer, [token for token in answer if token not in stops]).strip()
        is_whole = len(text) <= _LONGEST_ANSWER and not stops.isdisjoint(answer)
        return text if is_whole else text[:_LONGEST_ANSWER] + "…"

    answers = []
    for exchange, old, new in zip(exchanges, before, after, strict=True):
        prompt = _decoded(tokenizer, exchange.prompt)
        if len(prompt) > _LONGEST_PROMPT:
            prompt = "…" + prompt[-_LONGEST_PROMPT:]
        reference = as_text(exchange.answer)
        answers.append(Answer(prompt=prompt, reference=reference, before=as_text(old), after=as_text(new)))
    return answers


def _decoded(tokenizer: Tokenizer, tokens: list[int]) -> str:
    """A model may write any character, and a database does not store them all."""
    return "\n".join(map(printable, tokenizer.text_of(tokens).expandtabs(4).split("\n")))


def _exchanges(plan: Plan) -> list[_Exchange]:
    """Split some of the measured rows before their last answer. Each prompt comes once."""
    examples, inputs = plan.measured.sample(_ROWS_TO_CHOOSE_FROM, plan.spec.seed), token_inputs(plan.model)
    assert inputs is not None
    batch = examples.batch(examples.take(examples.rows))
    following = batch.targets[0]  # at each position, the token after it
    assert following is not None
    exchanges = {}
    for ids, labels in zip(batch.inputs[inputs.ids.name], following, strict=True):
        labelled = np.flatnonzero(labels != IGNORED)
        if len(labelled):
            last = np.split(labelled, np.flatnonzero(np.diff(labelled) > 1) + 1)[-1]
            prompt = ids[: last[0] + 1].tolist()
            exchanges[tuple(prompt)] = _Exchange(prompt, labels[last].tolist())
    return list(exchanges.values())


def _of_like_length(exchanges: list[_Exchange]) -> list[_Exchange]:
    """Pick a few short prompts whose lengths differ least, since those are the quickest to continue together."""
    by_length = sorted(exchanges, key=lambda each: len(each.prompt))[: max(_PROMPTS, len(exchanges) // 2)]
    windows = [by_length[start : start + _PROMPTS] for start in range(max(1, len(by_length) - _PROMPTS + 1))]
    return min(windows, key=_spread)


def _spread(by_length: list[_Exchange]) -> int:
    return len(by_length[-1].prompt) - len(by_length[0].prompt)


def _end_tokens(plan: Plan, tokenizer: Tokenizer, exchanges: list[_Exchange]) -> set[int]:
    """Collect the configs' end tokens, and the last special token of each answer, with which a template ends a turn."""
    special = set(tokenizer.special_tokens())
    ends = set(plan.model.configs.text.eos_token_ids)
    for exchange in exchanges:
        ends.update([token for token in exchange.answer[-2:] if tokenizer.token_of(token) in special][-1:])
    return ends


def _generated(plan: Plan, model: OnnxFile, exchanges: list[_Exchange], stops: set[int]) -> list[list[int]]:
    decoder = GreedyDecoder(model, plan.readings[0].output, plan.spec.inputs)
    prompts, most = [each.prompt for each in exchanges], _MOST_TOKENS
    if not decoder.has_a_cache:  # each token then takes a pass over all that came before it
        affordable = _MOST_WORK_WITHOUT_A_CACHE // (model.program.size * sum(map(len, prompts)))
        most = min(most, max(affordable, _FEWEST_TOKENS))
    fixed_rows = plan.train.binding.fixed_rows
    if decoder.has_a_cache and not fixed_rows and _spread(exchanges) <= most:
        return decoder.continued(prompts, stops, most)
    return [decoder.continued([prompt] * (fixed_rows or 1), stops, most)[0] for prompt in prompts]
