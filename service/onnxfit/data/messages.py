"""Brings chat messages, as OpenAI, TRL and ShareGPT write them, into the form that chat templates take."""

import json
from contextlib import suppress
from typing import Any

Message = dict[str, Any]
ASSISTANT = "assistant"
_OTHER_ROLES = {"human": "user", "gpt": ASSISTANT, "model": ASSISTANT, "bot": ASSISTANT}


class BadMessage(Exception):
    """A chat cannot be read. The message says why."""


def messages_of(listed: list[Any]) -> list[Message]:
    """Check a chat's messages, and give each a `role` and a `content` that is text."""
    return [_message(number, given) for number, given in enumerate(listed, 1)]


def is_answer(message: Message) -> bool:
    """Whether a model is to learn this message. In OpenAI's form, a `weight` of 0 says that it is not."""
    return message["role"] == ASSISTANT and message.get("weight") != 0


def _message(number: int, given: Any) -> Message:
    if not isinstance(given, dict):
        raise BadMessage(f"message {number} is not an object with a `role` and a `content`")
    message = _without_nulls(given)
    if "from" in message and "role" not in message:
        message["role"], message["content"] = message.pop("from"), message.pop("value", "")
    if not isinstance(message.get("role"), str):
        raise BadMessage(f"message {number} has no `role`")
    if not message.keys() & {"content", "tool_calls"}:
        raise BadMessage(f"message {number} has no `content`")
    role = message["role"].strip().lower()
    message["role"] = _OTHER_ROLES.get(role, role)
    message["content"] = _text(number, message.get("content", ""))
    calls = message.get("tool_calls")
    if isinstance(calls, list) and calls:
        message["tool_calls"] = list(map(_with_parsed_arguments, calls))
    elif not calls:
        message.pop("tool_calls", None)
    return message


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives every message the fields that any has, and templates ask whether a field is there."""
    return {name: value for name, value in fields.items() if value is not None}


def _text(number: int, content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):  # a number, or what a tool returned
        return json.dumps(content, ensure_ascii=False, default=str)
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise BadMessage(f"message {number} has a part that is not text")
    return "".join(part["text"] for part in content)


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI stores a call's arguments as JSON in a string, and a template would quote that a second time."""
    function = call.get("function") if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        with suppress(ValueError, RecursionError):
            return call | {"function": function | {"arguments": json.loads(function["arguments"])}}
    return call
