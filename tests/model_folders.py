"""Writes a model's folder as a repository on Hugging Face has it."""

import json

import onnx
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from tests import models

FILES = {
    "tokenizer": ("tokenizer.json", Tokenizer(WordLevel({"a": 0}, "a")).to_str()),
    "config": ("config.json", json.dumps({"eos_token_id": 0})),
    "tokenizer_config": ("tokenizer_config.json", '{"eos_token": "a"}'),
    "special_tokens_map": ("special_tokens_map.json", '{"pad_token": "a"}'),
    "chat_template": ("chat_template.jinja", "{{ messages }}"),
    "tool_template": ("additional_chat_templates/tool_use.jinja", "{{ tools }}"),
    "generation_config": ("generation_config.json", '{"eos_token_id": [0]}'),
    "genai_config": ("genai_config.json", '{"model": {"eos_token_id": 0}}'),
    "pooling_config": ("1_Pooling/config.json", '{"pooling_mode": "cls"}'),
    "sentence_bert_config": ("sentence_bert_config.json", '{"max_seq_length": 8}'),
    "modules": ("modules.json", "[]"),
}
PARTS = {part: text for part, (_, text) in FILES.items()}


def repository(folder, *names):
    """Each model has its own width, and its weights in a file beside it."""
    for name, text in FILES.values():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for width, name in enumerate(names, 4):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        outside = {"save_as_external_data": True, "location": f"{path.name}_data", "size_threshold": 0}
        onnx.save(models.mlp((10, width, 1)), path, **outside)
    return folder
