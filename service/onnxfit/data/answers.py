"""Finds the answers in a rendered chat. A decoder learns those, and only reads the rest."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from onnxfit.data.chat_template import ChatTemplate, Span, TemplateFailed
from onnxfit.data.messages import ASSISTANT, Message, is_answer

_STAND_IN = "\N{OBJECT REPLACEMENT CHARACTER}"


class Transcript(NamedTuple):
    """The text that a decoder reads, and where its answers lie. Each includes its end token."""

    text: str
    answers: list[Span]


class Transcriber:
    """Writes out chats with a template, whether or not that marks the answers."""

    def __init__(self, template: ChatTemplate, special_tokens: Iterable[str]) -> None:
        self._template = template
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._end_of_turn = re.compile(rf"({'|'.join(map(re.escape, longest_first))})\s*")

    def transcript(self, messages: list[Message], tools: list[Any] | None, first: int = 0) -> Transcript:
        """Render a chat. The messages before `first` are a prompt, even those of the assistant."""
        if any("tool_calls" in message for message in messages) and "tool_call" not in self._template.source:
            raise TemplateFailed("it cannot write `tool_calls`, so the model would learn an empty answer")
        text, marked = self._template.render(messages, tools)
        turns = [at for at, message in enumerate(messages) if message["role"] == ASSISTANT]
        wanted = [at for at in turns if at >= first and is_answer(messages[at])]
        if marked and wanted == turns:
            return Transcript(text, marked)
        return Transcript(text, [self._span(text, messages, tools, at) for at in wanted])

    def _span(self, text: str, messages: list[Message], tools: list[Any] | None, at: int) -> Span:
        """An answer runs from the end of the prompt that asks for it to the end of a chat that stops with it.

        Some templates write a chat's last turns in another way than its earlier ones. Then the answer is what changes
        with the message, up to the next special token.
        """
        prompt = self._template.render(messages[:at], tools, add_generation_prompt=True).text if at else None
        through = self._template.render(messages[: at + 1], tools).text if at + 1 < len(messages) else text
        start = len(prompt) if prompt is not None and text.startswith(prompt) else None
        end = len(through) if text.startswith(through) else None
        if start is None or end is None:
            first, last = self._content(text, messages, tools, at)
            closing = self._end_of_turn.search(text, last)
            start = first if start is None else start
            end = end or (closing.end() if closing else last)
        return start, end

    def _content(self, text: str, messages: list[Message], tools: list[Any] | None, at: int) -> Span:
        """Find a message's own text and calls, as the part of `text` that differs without them."""
        stand_in: Message = {"role": ASSISTANT, "content": _STAND_IN}
        other = self._template.render([*messages[:at], stand_in, *messages[at + 1 :]], tools).text
        start = _shared_start(text, other)
        return start, len(text) - _shared_start(text[start:][::-1], other[start:][::-1])


def _shared_start(one: str, other: str) -> int:
    """Count the characters up to the first that differs."""
    differing = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differing, min(len(one), len(other)))
