"""Finds the answers in a rendered chat. A decoder learns those, and only reads the rest."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from onnxfit.data.chat_template import ChatTemplate, Rendered, Span, TemplateFailed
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
        chat = _Chat(self._template, messages, tools)
        text, marked = chat.whole
        turns = [at for at, message in enumerate(messages) if message["role"] == ASSISTANT]
        wanted = [at for at in turns if at >= first and is_answer(messages[at])]
        for at in wanted:
            if chat.leaves_out(at):
                raise TemplateFailed(f"it does not write the text or the `tool_calls` of message {at + 1}")
        if marked and wanted == turns:
            return Transcript(text, marked)
        return Transcript(text, [(chat.start_of(at), chat.end_of(at, self._end_of_turn)) for at in wanted])


@dataclass
class _Chat:
    """One chat, whose answers are found by rendering variants of it.

    An answer runs from the end of the prompt that asks for it to the end of a chat that stops with it. But some
    templates write a chat's last turns in another way than its earlier ones. Then it is what changes with the message,
    up to the next special token.
    """

    template: ChatTemplate
    messages: list[Message]
    tools: list[Any] | None

    @cached_property
    def whole(self) -> Rendered:
        return self.template.render(self.messages, self.tools)

    def start_of(self, at: int) -> int:
        if at:
            prompt = self.template.render(self.messages[:at], self.tools, add_generation_prompt=True).text
            if self.whole.text.startswith(prompt):
                return len(prompt)
            if self.whole.text.startswith(self._up_to(at)):  # only the prompt's last words differ, as `<think>` may
                return _shared_start(self.whole.text, prompt)
        return self._content(at)[0]

    def end_of(self, at: int, end_of_turn: re.Pattern[str]) -> int:
        through = self._up_to(at + 1)
        if self.whole.text.startswith(through):
            return len(through)
        _, last = self._content(at)
        closing = end_of_turn.search(self.whole.text, last)
        return closing.end() if closing else last

    def leaves_out(self, at: int) -> bool:
        """Whether the template ignores this message's calls or its text, so that an empty answer would be learned."""
        message, text = self.messages[at], self.whole.text
        without_calls = {name: value for name, value in message.items() if name != "tool_calls"}
        if without_calls != message:
            try:
                return self._with(at, without_calls) == text
            except TemplateFailed:  # it misses them
                return False
        return message["content"].strip() not in text and self._with(at, message | {"content": ""}) == text

    def _content(self, at: int) -> Span:
        """Find a message's own text and calls, as the part of the whole that differs without them."""
        text, other = self.whole.text, self._with(at, {"role": ASSISTANT, "content": _STAND_IN})
        start = _shared_start(text, other)
        return start, len(text) - _shared_start(text[start:][::-1], other[start:][::-1])

    def _up_to(self, count: int) -> str:
        if count == len(self.messages):
            return self.whole.text
        return self.template.render(self.messages[:count], self.tools).text

    def _with(self, at: int, message: Message) -> str:
        """Render the chat with another message in this place."""
        return self.template.render([*self.messages[:at], message, *self.messages[at + 1 :]], self.tools).text


def _shared_start(one: str, other: str) -> int:
    """Count the characters up to the first that differs."""
    differing = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differing, min(len(one), len(other)))
