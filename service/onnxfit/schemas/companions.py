"""The files that may come with a model. Each has one name in a request, in the store and among a job's files."""

from typing import NamedTuple

TOKENIZER = "tokenizer"
CONFIG = "config"
PREPROCESSOR_CONFIG = "preprocessor_config"
TOKENIZER_CONFIG = "tokenizer_config"
SPECIAL_TOKENS_MAP = "special_tokens_map"
CHAT_TEMPLATE = "chat_template"
TOOL_TEMPLATE = "tool_template"
GENERATION_CONFIG = "generation_config"
GENAI_CONFIG = "genai_config"
POOLING_CONFIG = "pooling_config"
SENTENCE_BERT_CONFIG = "sentence_bert_config"
MODULES = "modules"
VOCABULARY = "vocabulary"


class Companion(NamedTuple):
    path: str  # in a model's folder on Hugging Face
    purpose: str


COMPANIONS = {
    TOKENIZER: Companion("tokenizer.json", "to train it on text"),
    CONFIG: Companion("config.json", "for its class names, its end tokens, and a timm model's preprocessing"),
    PREPROCESSOR_CONFIG: Companion("preprocessor_config.json", "for how its images are prepared"),
    TOKENIZER_CONFIG: Companion("tokenizer_config.json", "for its chat template, special tokens and longest text"),
    SPECIAL_TOKENS_MAP: Companion("special_tokens_map.json", "for the special tokens of an older tokenizer"),
    CHAT_TEMPLATE: Companion("chat_template.jinja", "which goes before the template in `tokenizer_config`"),
    TOOL_TEMPLATE: Companion("additional_chat_templates/tool_use.jinja", "for chats with tools"),
    GENERATION_CONFIG: Companion("generation_config.json", "for its end tokens"),
    GENAI_CONFIG: Companion("genai_config.json", "for the end tokens of a decoder from onnxruntime-genai"),
    POOLING_CONFIG: Companion("1_Pooling/config.json", "for how sentence-transformers pools its tokens"),
    SENTENCE_BERT_CONFIG: Companion("sentence_bert_config.json", "for its longest text in sentence-transformers"),
    MODULES: Companion("modules.json", "for the layers that sentence-transformers runs after the pooling"),
    VOCABULARY: Companion("vocab.json", "or a `tokens.txt` or a dictionary of characters, for a recogniser's alphabet"),
}
# These mean nothing without a tokenizer, so they are only looked for in a folder that has one.
TEXT_PARTS = COMPANIONS.keys() - {CONFIG, PREPROCESSOR_CONFIG, VOCABULARY}
# What transformers saves when it saves a tokenizer.
TOKENIZER_PARTS = {TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, CHAT_TEMPLATE, TOOL_TEMPLATE}
