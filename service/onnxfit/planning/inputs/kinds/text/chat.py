"""Chats, and prompts with their completions. Only the answers get labels."""

import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from onnxfit.data.binding import column_like, columns_of, find_column
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array, TextColumn, missing_rows
from onnxfit.data.lists import first_cells, holds_messages, place_of
from onnxfit.data.token_rows import TokenRow, TokenSequences
from onnxfit.data.tokens import Tokenizer, in_chunks
from onnxfit.errors import InvalidSpec
from onnxfit.graph.configs import TextConfig
from onnxfit.graph.tokens import predicts_tokens
from onnxfit.planning.inputs.kinds.base import UNITS, ColumnKind, Preparation, Prepared
from onnxfit.planning.inputs.kinds.text.names import TextTable, is_open, only_entry
from onnxfit.planning.inputs.kinds.text.tokenising import Tokenising
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import Chat, JobSpec, Text
from onnxfit.targets.labels import IGNORED

USUAL_LENGTH = 1024  # as TRL's. A model's own limit may be a hundred times that.
_MESSAGES = ("messages", "conversations", "conversation")
_ANSWERS = ("completion", "answer", "response", "output", "reply")


class ChatKind(ColumnKind):
    """The tokens are those of the whole chat. The column of the answers becomes their labels."""

    def recognise(self, job: Preparation, dataset: ColumnDataset) -> JobSpec:
        spec = job.spec
        found = only_entry(spec, Chat)
        if not found and is_open(job, dataset) and not spec.head and predicts_tokens(job.model):
            found = _usual_entry(job, TextTable(spec, dataset))
        if not found:
            return spec
        column, entry = found
        if not entry.completion and (column_like(dataset, column) or "").lower() == "prompt":
            entry = entry.model_copy(update={"completion": TextTable(spec, dataset).first_of(*_ANSWERS)})
        answers = find_column(dataset, entry.completion or column, "preprocess")
        named = [*columns_of(spec.target), *(name for loss in spec.losses for name in columns_of(loss.target))]
        has_other_target = any(column_like(dataset, name) != answers for name in named)
        if has_other_target or any(loss.kind not in (None, "next_token") for loss in spec.losses):
            raise InvalidSpec(f"A chat trains the loss `next_token` on {answers!r}. Leave out `target` and `kind`.")
        losses = [loss.model_copy(update={"kind": "next_token"}) for loss in spec.losses]
        preprocess = {**spec.preprocess, column: entry}
        return spec.model_copy(update={"preprocess": preprocess, "target": answers, "losses": losses})

    def prepare(self, data: Prepared, job: Preparation) -> Prepared:
        if not (found := only_entry(job.spec, Chat)):
            return data
        dataset, config = data.dataset, job.model.configs.text
        column = find_column(dataset, found[0], "preprocess")
        tokenising = Tokenising(column, job)
        entry = _settled(column, found[1], dataset, job)
        entry = entry.model_copy(update={"max_length": tokenising.max_length(entry.max_length, usual=USUAL_LENGTH)})

        key: list[object] = ["chat", column, entry.model_dump()]
        sequences = tokenising.sequences(key, lambda: _token_rows(dataset, column, entry, tokenising.tokenizer, config))
        width, answers = tokenising.width(sequences), entry.completion or column
        made = {**tokenising.columns(sequences, width), answers: tokenising.labels(sequences, width)}
        warnings = [*_lost_answers(sequences, answers, dataset, entry), *_missing_spaces(column, entry, dataset)]
        return tokenising.bound(data, {**made, UNITS: _prompts(sequences)}, {column: entry}, warnings)


def _usual_entry(job: Preparation, table: TextTable) -> tuple[str, Chat] | None:
    """Find a column of chats, or one of answers and one of their prompts."""
    tools = table.first_of("tools")
    if tools and missing_rows(table.free.columns[tools]).all():
        tools = None
    if not table.named_target and (earlier := table.earlier(job.model, Chat)):
        return earlier[0], earlier[1].model_copy(update={"tools": tools, "as_messages": None})
    if not table.named_target and table.earlier(job.model, Text):  # it goes on learning that text
        return None
    messages, target = table.first_of(*_MESSAGES), table.first_of(*columns_of(table.named_target))
    if messages in table.lists() and (target == messages or not table.named_target):
        return messages, Chat(kind="chat", tools=tools)
    answers = target if table.named_target else table.first_of(*_ANSWERS)
    if answers is None or table.free.columns[answers].ndim > 1:
        return None
    prompts = [name for name in table.texts() if name != answers]
    if (prompt := table.first_of("prompt")) and prompt != answers:
        prompts = [prompt]
    if len(prompts) != 1:
        return None
    return prompts[0], Chat(kind="chat", completion=answers, tools=tools if prompts[0] in table.lists() else None)


def _settled(column: str, entry: Chat, dataset: ColumnDataset, job: Preparation) -> Chat:
    """Spell an entry's columns as the dataset does, and choose whether the chat template writes its rows."""
    completion = entry.completion and find_column(dataset, entry.completion, "preprocess")
    tools = entry.tools and column_like(dataset, entry.tools)
    if entry.tools and not job.training:  # a validation dataset may do without
        tools = find_column(dataset, entry.tools, "preprocess")
    has_messages = not completion or any(holds_messages(dataset.columns[name]) for name in (column, completion))
    if has_messages and entry.as_messages is False:
        raise InvalidSpec(f"`as_messages` is false, so {column!r} needs a `completion`, and both must hold plain text.")
    # A `completion` goes on from its prompt as it is written. A question and its answer are two turns.
    are_turns = bool(job.model.configs.text.chat_template) and (completion or "").lower() != "completion"
    as_messages = has_messages or (are_turns if entry.as_messages is None else entry.as_messages)
    return entry.model_copy(update={"completion": completion, "tools": tools, "as_messages": as_messages})


def _token_rows(
    dataset: ColumnDataset, column: str, entry: Chat, tokenizer: Tokenizer, config: TextConfig
) -> Iterator[list[TokenRow]]:
    """Tokenise each chat as a whole, and label the tokens that overlap an answer."""
    from onnxfit.planning.inputs.kinds.text.transcripts import transcripts  # Jinja comes with the `text` extra

    assert entry.max_length
    for chunk in in_chunks(transcripts(dataset, column, entry, tokenizer, config), lambda each: len(each.text)):
        # A template writes the special tokens itself.
        encodings = tokenizer.with_offsets([each.text for each in chunk], adds_special_tokens=not entry.as_messages)
        yield [_labelled(tokens, each.answers, entry.max_length) for tokens, each in zip(encodings, chunk, strict=True)]


def _labelled(encoding: Any, answers: list[tuple[int, int]], most: int) -> TokenRow:
    ids = np.array(encoding.ids, np.int64)
    starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
    ends = np.maximum(ends, starts + 1)  # a tokenizer may trim a token of spaces to nothing
    labels = np.full_like(ids, IGNORED)
    for start, end in answers:
        overlaps = (starts < end) & (ends > start)
        labels[overlaps] = ids[overlaps]
    labels[:1] = IGNORED  # no token comes before it to predict it
    lost = int(np.count_nonzero(labels[most:] != IGNORED))
    return TokenRow(ids[:most], encoding.type_ids[:most], len(ids), labels[:most], lost)


def _prompts(sequences: TokenSequences) -> Array:
    """Hash each row's tokens before its last answer. Rows that only differ in that answer ask the same."""
    hashes = np.zeros(len(sequences.lengths), np.uint32)
    for row, (start, end) in enumerate(pairwise(sequences.offsets)):
        is_read = sequences.labels[start:end] == IGNORED
        last_answer = np.flatnonzero(is_read[:-1] & ~is_read[1:])[-1:]
        hashes[row] = zlib.crc32(sequences.ids[start : start + 1 + last_answer[0] if len(last_answer) else end].data)
    return hashes


def _missing_spaces(column: str, entry: Chat, dataset: ColumnDataset) -> Iterator[Notice]:
    """Warn if each completion runs into its prompt's last word, as it does once a file's cells have been trimmed."""
    prompts, completions = (dataset.columns[name] for name in (column, entry.completion or column))
    if entry.as_messages or not (isinstance(prompts, TextColumn) and isinstance(completions, TextColumn)):
        return
    joins = [
        prompt[-1] + completion[0]
        for prompt, completion in zip(*map(first_cells, (prompts, completions)), strict=False)
    ]
    if all(join.isascii() and not any(map(str.isspace, join)) for join in joins):
        detail = (
            f"No space lies between {column!r} and {entry.completion!r}, so they run together. If the model's callers "
            "leave one, end each prompt with it, in JSON Lines or in columns called `prompt` and `completion`."
        )
        yield Notice(code="no_separator", detail=detail)


def _lost_answers(sequences: TokenSequences, column: str, dataset: ColumnDataset, entry: Chat) -> list[Notice]:
    """Name the rows whose answers were cut, and those that have none. Refuses the job if no answer is left."""
    values, is_cut = dataset.columns[column], sequences.lost_labels > 0
    max_length = entry.max_length
    is_unlabelled = sequences.count_in_rows(sequences.labels != IGNORED) == 0
    advice = (
        f"The longest row has {sequences.longest_uncut} tokens. If the model takes more, raise `max_length` in "
        "`preprocess`. Otherwise shorten the prompts."
    )
    if is_unlabelled.all() and is_cut.any():
        raise InvalidSpec(f"A `max_length` of {max_length} cuts off every answer. {advice}", "answers_truncated")
    if is_unlabelled.all():
        raise InvalidSpec(f"No row of {column!r} has a message with the role `assistant` to learn.", "bad_messages")

    def named(rows: Any) -> str:
        places = [place_of(values, int(row)) for row in np.flatnonzero(rows)[:5]]
        return ", ".join(places) + (" and others" if rows.sum() > len(places) else "")

    warnings = []
    if is_cut.any():
        detail = (
            f"A `max_length` of {max_length} cuts off an answer in {is_cut.sum()} of {len(values)} rows of {column!r}: "
            f"{named(is_cut)}. {(is_cut & is_unlabelled).sum()} of them have no answer left. {advice}"
        )
        warnings.append(Notice(code="answers_truncated", detail=detail))
    if (is_silent := is_unlabelled & ~is_cut & (sequences.lengths > 0)).any():
        detail = f"{is_silent.sum()} rows of {column!r} have no answer, and teach nothing: {named(is_silent)}."
        warnings.append(Notice(code="no_answer", detail=detail))
    return warnings
