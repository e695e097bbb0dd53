"""What the files of transformers, sentence-transformers and onnxruntime-genai say about a model's text.

A chat template is only read here, and never rendered.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, RootModel

from onnxfit.graph.config_files import Fields, Length, read_json, read_text
from onnxfit.schemas import companions
from onnxfit.user_text import is_unicode

PLACEHOLDER_LENGTH = 10**9  # transformers writes 1e30 for a tokenizer with no limit, and some files have 2**31
OLD_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
POOLING_NAMES = {"cls": "first", "lasttoken": "last"}

Word = Annotated[str, Field(min_length=1, max_length=100)]
Template = Annotated[str, Field(min_length=0)]  # with a constraint, pydantic refuses lone surrogates


@dataclass(frozen=True)
class TextConfig:
    """What a model's files say about its text. A field is empty where they say nothing."""

    chat_template: str | None = None
    tool_template: str | None = None  # for a chat with tools, if that has a template of its own
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # by names such as `eos_token`
    eos_token_ids: tuple[int, ...] = ()
    max_length: int | None = None
    # "mean", "first", "last", "max", or sentence-transformers' word for another mode. Several are joined by "+".
    pooling: str | None = None
    has_dense: bool = False  # whether sentence-transformers runs a Dense module after the pooling


class _Open(Fields):
    model_config = ConfigDict(extra="allow")

    def tokens(self) -> dict[str, str]:
        """The special tokens, each of which is a string or an object with its `content`."""
        fields = self.model_extra or {}
        named = {name: value for name, value in fields.items() if name.endswith("_token")}
        if isinstance(extra := fields.get("extra_special_tokens"), dict):
            named |= extra
        plain = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
        return {name: token for name, token in plain.items() if isinstance(token, str) and is_unicode(name + token)}


class _NamedTemplate(Fields):
    name: str
    template: Template


class _TokenizerConfig(_Open):
    chat_template: Template | list[_NamedTemplate] | dict[str, Template] | None = None
    model_max_length: Annotated[float, Field(allow_inf_nan=True)] | None = None
    added_tokens_decoder: Any = None

    def templates(self) -> dict[str, str]:
        """The templates by name. A single one is the `default`."""
        if isinstance(self.chat_template, str):
            return {"default": self.chat_template}
        if isinstance(self.chat_template, list):
            return {entry.name: entry.template for entry in self.chat_template}
        return self.chat_template or {}

    def longest(self) -> int | None:
        length = self.model_max_length or 0
        return int(length) if 1 <= length < PLACEHOLDER_LENGTH else None


class _EndTokens(Fields):
    """A `generation_config.json`, a `config.json`, or a `genai_config.json`, which has them under `model`."""

    # Any value passes, since files mark a missing token in many ways, such as -1.
    eos_token_id: Any = None
    model: Any = None

    def ids(self) -> list[int]:
        given = self.eos_token_id
        if given is None and isinstance(self.model, dict):
            given = self.model.get("eos_token_id")
        values = given if isinstance(given, list) else [given]
        return [value for value in values if type(value) is int and 0 <= value < 2**31]


class _PoolingConfig(_Open):
    pooling_mode: Word | Annotated[list[Word], Field(max_length=10)] | None = None

    def mode(self) -> str:
        flags = self.model_extra or {}
        given = [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        modes = given or [mode for flag, mode in OLD_POOLING_FLAGS.items() if flags.get(flag)] or ["mean"]
        return "+".join(POOLING_NAMES.get(mode, mode) for mode in modes)


class _SentenceBertConfig(Fields):
    max_seq_length: Length | None = None


class _Module(Fields):
    type: str  # the class's full name


class _Modules(RootModel[list[_Module]]):
    def has_dense_after_pooling(self) -> bool:
        classes = [module.type.rpartition(".")[2] for module in self.root]
        return "Pooling" in classes and "Dense" in classes[classes.index("Pooling") :]


def read_text_config(files: Mapping[str, Path]) -> TextConfig:
    """Read those of a model's files that describe its text. Where two differ, their own library's choice holds."""
    tokenizer = read_json(_TokenizerConfig, companions.TOKENIZER_CONFIG, files)
    pooling = read_json(_PoolingConfig, companions.POOLING_CONFIG, files)
    sentence_bert = read_json(_SentenceBertConfig, companions.SENTENCE_BERT_CONFIG, files)
    modules = read_json(_Modules, companions.MODULES, files)
    templates = tokenizer.templates() if tokenizer else {}
    own_length = sentence_bert.max_seq_length if sentence_bert else None
    return TextConfig(
        chat_template=_template(companions.CHAT_TEMPLATE, files) or templates.get("default") or None,
        tool_template=_template(companions.TOOL_TEMPLATE, files) or templates.get("tool_use") or None,
        special_tokens=_special_tokens(tokenizer, files),
        eos_token_ids=_end_tokens(files),
        max_length=own_length or (tokenizer.longest() if tokenizer else None),
        pooling=pooling.mode() if pooling else None,
        has_dense=modules.has_dense_after_pooling() if modules else False,
    )


def _template(part: str, files: Mapping[str, Path]) -> str | None:
    """Read a template's own file. transformers opens it as text, so its line ends become newlines."""
    text = read_text(part, files)
    return text and text.replace("\r\n", "\n")


def _special_tokens(tokenizer: _TokenizerConfig | None, files: Mapping[str, Path]) -> dict[str, str]:
    token_map = read_json(_Open, companions.SPECIAL_TOKENS_MAP, files)
    mapped = token_map.tokens() if token_map else {}
    if tokenizer is None:
        return mapped
    # transformers reads the map only beside an old config, which it knows by the lack of this field.
    if tokenizer.added_tokens_decoder is None:
        return tokenizer.tokens() | mapped
    return tokenizer.tokens()


def _end_tokens(files: Mapping[str, Path]) -> tuple[int, ...]:
    """Every id that a file calls an end token. Those of the files that generation reads come first."""
    parts = (companions.GENERATION_CONFIG, companions.GENAI_CONFIG, companions.CONFIG)
    configs = [read_json(_EndTokens, part, files) for part in parts]
    return tuple(dict.fromkeys(id for config in configs if config for id in config.ids()))
