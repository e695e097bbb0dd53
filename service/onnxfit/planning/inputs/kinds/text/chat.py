"""Chats, and prompts with their completions. Only the answers get labels."""

from collections.abc import Iterator
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxfit.data.binding import column_like, columns_of, find_column
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lists import holds_lists, lists_in, place_of, texts_in
from onnxfit.data.messages import BadMessage, messages_of
from onnxfit.data.token_rows import TokenRow, TokenSequences
from onnxfit.data.tokens import Tokenizer, in_chunks
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.configs import TextConfig
from onnxfit.graph.tokens import predicts_tokens
from onnxfit.planning.inputs.kinds.base import ColumnKind, Preparation, Prepared
from onnxfit.planning.inputs.kinds.text.choice import require_text
from onnxfit.planning.inputs.kinds.text.names import TextTable, is_open, only_entry
from onnxfit.planning.inputs.kinds.text.tokenising import Tokenising
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import Chat, JobSpec
from onnxfit.targets.labels import IGNORED

if TYPE_CHECKING:
    from onnxfit.data.answers import Transcriber

USUAL_LENGTH = 1024  # as TRL's. A model's own limit may be a hundred times that.
_END_TOKENS = ("<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>", "[EOS]")
Transcript = tuple[str, list[tuple[int, int]]]  # the text, and the characters at which each answer starts and ends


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
        dataset, entry = data.dataset, found[1]
        texts = [find_column(dataset, name, "preprocess") for name in entry.columns_read(found[0])]
        tools = column_like(dataset, entry.tools) if entry.tools else None
        if entry.tools and not job.training:  # a validation dataset may do without
            tools = find_column(dataset, entry.tools, "preprocess")
        tokenising = Tokenising(texts[0], job)
        max_length = tokenising.max_length(entry.max_length, usual=USUAL_LENGTH)
        assert max_length

        def rows() -> Iterator[list[TokenRow]]:
            return _token_rows(dataset, texts, tools, tokenising.tokenizer, job.model.configs.text, max_length)

        sequences = tokenising.sequences(["chat", texts, tools, max_length], rows)
        width = tokenising.width(sequences)
        made = {**tokenising.columns(sequences, width), texts[-1]: tokenising.labels(sequences, width)}
        completion = texts[1] if entry.completion else None
        entries = {texts[0]: Chat(kind="chat", completion=completion, tools=tools, max_length=max_length)}
        return tokenising.bound(data, made, entries, _warnings(sequences, texts[-1], dataset, max_length))


def _usual_entry(job: Preparation, table: TextTable) -> tuple[str, Chat] | None:
    """Find chats by their columns' names, or by a `target` that holds the answers to the only other text."""
    lists, tools = table.lists(), table.first_of("tools")
    prompt, completion = table.first_of("prompt"), table.first_of("completion")
    messages = table.first_of("messages", "conversations", "conversation")
    if table.named_target:
        target, others = table.first_of(*columns_of(table.named_target)), table.texts()
        if target is None or (target != completion and table.free.columns[target].dtype.kind != "U"):
            return None
        if target != messages:
            prompt, completion, messages = prompt or (others[0] if len(others) == 1 else None), target, None
    elif earlier := table.earlier(job.model, Chat):
        return earlier[0], earlier[1].model_copy(update={"tools": tools})
    if messages in lists:
        return messages, Chat(kind="chat", tools=tools)
    if prompt and completion and prompt != completion:
        return prompt, Chat(kind="chat", completion=completion, tools=tools if prompt in lists else None)
    return None


def _token_rows(
    dataset: ColumnDataset, texts: list[str], tools: str | None, tokenizer: Tokenizer, config: TextConfig, most: int
) -> Iterator[list[TokenRow]]:
    """Tokenise each chat as a whole, and label the tokens that overlap an answer."""
    are_messages = len(texts) == 1 or all(holds_lists(dataset.columns[name]) for name in texts)
    if are_messages:
        transcripts = _of_messages(dataset, texts, tools, tokenizer, config)
    else:  # a completion may well be a list in JSON, as text
        transcripts = _of_prompts(dataset, texts, _end_token(tokenizer, config))
    for chunk in in_chunks(transcripts, lambda transcript: len(transcript[0])):
        # A template writes the special tokens itself.
        encodings = tokenizer.with_offsets([text for text, _ in chunk], adds_special_tokens=not are_messages)
        yield [_labelled(encoding, answers, most) for encoding, (_, answers) in zip(encodings, chunk, strict=True)]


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


def _of_prompts(dataset: ColumnDataset, texts: list[str], end_token: str) -> Iterator[Transcript]:
    for name in texts:
        values = dataset.columns[name]
        require_text(name, values)
        if holds_lists(values) and (name == texts[0] or "lists" in getattr(values, "facts", ())):
            raise InvalidSpec(f"Of {listed(texts)}, only {name!r} holds lists. Both must be text, or both messages.")
    for prompt, completion in zip(*(texts_in(dataset.columns[name]) for name in texts), strict=True):
        text = prompt + completion.removesuffix(end_token) + end_token
        yield text, [(len(prompt), len(text))]


def _end_token(tokenizer: Tokenizer, config: TextConfig) -> str:
    configured = [config.special_tokens.get("eos_token"), *map(tokenizer.token_of, config.eos_token_ids)]
    if token := next((each for each in (*configured, *_END_TOKENS) if each and tokenizer.knows(each)), None):
        return token
    raise InvalidSpec(
        "The model's end token is not known, and without one it would never learn to stop. Upload the model with its "
        "tokenizer_config.json, whose `eos_token` must be a token of the tokenizer.",
        "no_end_token",
    )


def _of_messages(
    dataset: ColumnDataset, texts: list[str], tools: str | None, tokenizer: Tokenizer, config: TextConfig
) -> Iterator[Transcript]:
    from onnxfit.data.chat_template import TemplateFailed  # Jinja comes with the `text` extra

    plain = _transcriber(config.chat_template, tokenizer, config)
    for_tools = _transcriber(config.tool_template, tokenizer, config) if config.tool_template else plain
    offered = lists_in(tools, dataset.columns[tools]) if tools else repeat([])
    chats = zip(*(lists_in(name, dataset.columns[name]) for name in texts), strict=True)
    for row, (parts, row_tools) in enumerate(zip(chats, offered, strict=False)):
        where = f"Column {texts[-1]!r}, {place_of(dataset.columns[texts[-1]], row)}"
        try:
            messages = messages_of([message for part in parts for message in part])
            if not all(parts):
                yield "", []
                continue
            transcriber = for_tools if row_tools else plain
            yield transcriber.transcript(messages, row_tools or None, first=len(messages) - len(parts[-1]))
        except BadMessage as fault:
            raise InvalidSpec(f"{where}: {fault}.", "bad_messages") from None
        except TemplateFailed as failure:
            raise InvalidSpec(f"{where}: the chat template fails: {failure}", "chat_template_fails") from None


def _transcriber(source: str | None, tokenizer: Tokenizer, config: TextConfig) -> "Transcriber":
    from onnxfit.data.answers import Transcriber
    from onnxfit.data.chat_template import ChatTemplate, TemplateFailed

    if not source:
        raise InvalidSpec(
            "The data has messages, but the model has no chat template. Give the model's folder, or upload it with "
            "its tokenizer_config.json or chat_template.jinja. A base model trains on `prompt` and `completion`.",
            "no_chat_template",
        )
    try:
        return Transcriber(ChatTemplate(source, config.special_tokens), tokenizer.special_tokens())
    except TemplateFailed as failure:
        raise InvalidSpec(f"The model's chat template cannot be compiled: {failure}", "chat_template_fails") from None


def _warnings(sequences: TokenSequences, column: str, dataset: ColumnDataset, max_length: int) -> list[Notice]:
    """Name the rows whose answers were cut, and those that have none. Refuses the job if no answer is left."""
    values, is_cut = dataset.columns[column], sequences.lost_labels > 0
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
