"""Renders a model's chat template. The template is an upload, so it runs in a sandbox and under limits."""

import json
import secrets
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from onnxfit.data.messages import Message
from onnxfit.errors import first_line

Span = tuple[int, int]  # of characters
MOST_SECONDS = 5.0  # of the processor's time, for one chat
MOST_CHARACTERS = 2**24
# Random, so that no message can pass itself off as an answer.
_OPENING, _CLOSING = secrets.token_hex(16), secrets.token_hex(16)


class TemplateFailed(Exception):
    """The template cannot be compiled, or cannot render a chat. The message says why."""


class Rendered(NamedTuple):
    """A chat as text."""

    text: str
    marked: list[Span]  # what the template's own `generation` blocks wrote


class ChatTemplate:
    """A Jinja template, with the settings and the functions that transformers gives it."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._special_tokens = dict(special_tokens)
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals = {name: sandbox.globals[name] for name in ("range", "dict", "namespace")}
        sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        with _within_limits():
            self._template = sandbox.from_string(source)

    def render(self, messages: list[Message], tools: list[Any] | None, add_generation_prompt: bool = False) -> Rendered:
        """Raises `TemplateFailed` if the template refuses the chat, or breaks a rule or a limit."""
        values = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        pieces, length = [], 0
        with _within_limits():
            for piece in self._template.generate(self._special_tokens | values | {"documents": None}):
                pieces.append(piece)
                length += len(piece)
                if length > MOST_CHARACTERS:
                    raise TemplateError(f"it writes more than {MOST_CHARACTERS:,} characters")
        return _without_marks("".join(pieces))


class _Sandbox(ImmutableSandboxedEnvironment):
    """It has no loader, so it reads no file. Its only attributes are the harmless methods of plain data."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_plain = isinstance(obj, str | list | tuple | dict | Namespace | LoopContext)
        return is_plain and super().is_safe_attribute(obj, attr, value)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"a template may not use the attribute {attribute!r}")


class _Generation(Extension):
    """The block `{% generation %}`, with which some templates mark the answers themselves."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_marked"), [], [], body, lineno=line)

    def _marked(self, caller: Callable[[], str]) -> str:
        return _OPENING + caller() + _CLOSING


def _without_marks(text: str) -> Rendered:
    plain, *blocks = text.split(_OPENING)
    marked = []
    for block in blocks:
        inside, _, after = block.partition(_CLOSING)
        marked.append((len(plain), len(plain) + len(inside)))
        plain += inside + after.replace(_CLOSING, "")
    return Rendered(plain, marked)


@contextmanager
def _within_limits() -> Iterator[None]:
    """Stop a template that runs too long, and turn whatever it raises into `TemplateFailed`.

    The process's own limits would catch it too, but only after minutes, and could not name the cause.
    """

    def stop(*_: object) -> NoReturn:
        raise TemplateError(f"it takes more than {MOST_SECONDS:g} seconds")

    earlier = signal.signal(signal.SIGVTALRM, stop)
    try:
        # It repeats, since Jinja swallows errors while it works out constants.
        signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS, 0.1)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except MemoryError:
        raise TemplateFailed("it needs too much memory") from None
    except Exception as error:
        raise TemplateFailed(first_line(error)) from None
    finally:
        signal.signal(signal.SIGVTALRM, earlier)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Unlike Jinja's own filter, it does not escape HTML."""
    layout = {name: options[name] for name in ("separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)
