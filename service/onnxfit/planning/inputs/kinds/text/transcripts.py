"""Writes out the rows of a job on chats, as the text that its decoder reads."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

from onnxfit.data.answers import Transcriber, Transcript
from onnxfit.data.chat_template import ChatTemplate, TemplateFailed
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Column
from onnxfit.data.lists import holds_messages, lists_in, place_of, texts_in
from onnxfit.data.messages import ASSISTANT, BadMessage, messages_of
from onnxfit.data.tokens import Tokenizer
from onnxfit.errors import InvalidSpec
from onnxfit.graph.configs import TextConfig
from onnxfit.spec import Chat

_END_TOKENS = ("<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>", "[EOS]")


def transcripts(
    dataset: ColumnDataset, column: str, entry: Chat, tokenizer: Tokenizer, config: TextConfig
) -> Iterator[Transcript]:
    """Yield each row's text with its answers. `entry` has every choice made."""
    if entry.as_messages:
        yield from _of_messages(dataset, column, entry, tokenizer, config)
        return
    end_token = _end_token(tokenizer, config)
    for prompt, completion in zip(*(_texts(name, dataset) for name in entry.columns_read(column)), strict=True):
        text = prompt + completion.removesuffix(end_token) + end_token
        yield Transcript(text, [(len(prompt), len(text))])


def _texts(name: str, dataset: ColumnDataset) -> Iterator[str]:
    """Read a column as text. An answer may well be a number."""
    values = dataset.columns[name]
    if values.size != len(values) or values.dtype.kind == "O":
        raise InvalidSpec(f"The column {name!r} does not hold one text for each row.", "type_mismatch")
    for cell in texts_in(values):
        yield repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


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
    dataset: ColumnDataset, column: str, entry: Chat, tokenizer: Tokenizer, config: TextConfig
) -> Iterator[Transcript]:
    plain = _transcriber(config.chat_template, tokenizer, config)
    for_tools = _transcriber(config.tool_template, tokenizer, config) if config.tool_template else plain
    offered = lists_in(entry.tools, dataset.columns[entry.tools]) if entry.tools else repeat([])
    if entry.completion:
        chats = zip(_turns(column, "user", dataset), _turns(entry.completion, ASSISTANT, dataset), strict=True)
    else:
        chats = zip(repeat([]), lists_in(column, dataset.columns[column]), strict=False)

    answers = entry.completion or column
    for row, ((prompt, rest), tools) in enumerate(zip(chats, offered, strict=False)):
        if not rest:
            yield Transcript("", [])
            continue
        try:
            messages = messages_of([*prompt, *rest])
            yield (for_tools if tools else plain).transcript(messages, tools or None, first=len(prompt))
        except BadMessage as fault:
            raise _refusal(answers, dataset.columns[answers], row, f"{fault}.", "bad_messages") from None
        except TemplateFailed as failure:
            why = f"the chat template fails: {failure}"
            raise _refusal(answers, dataset.columns[answers], row, why, "chat_template_fails") from None


def _turns(name: str, role: str, dataset: ColumnDataset) -> Iterator[list[Any]]:
    """Yield each row's messages. Plain text is one message of this role."""
    if holds_messages(dataset.columns[name]):
        return lists_in(name, dataset.columns[name])
    return ([{"role": role, "content": text}] if text else [] for text in _texts(name, dataset))


def _refusal(name: str, values: Column, row: int, why: str, code: str) -> InvalidSpec:
    return InvalidSpec(f"Column {name!r}, {place_of(values, row)}: {why}", code)


def _transcriber(source: str | None, tokenizer: Tokenizer, config: TextConfig) -> Transcriber:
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
