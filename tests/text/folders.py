"""A small model's folder and a data file for each kind of text job."""

import json

import numpy as np
import onnx
import pandas as pd

from tests.text import tiny


def _table(*names, **others):
    generator = np.random.default_rng(0)
    texts = {name: [tiny.sentence(generator) for _ in range(60)] for name in names}
    return pd.DataFrame(texts | others)


def _csv(table):
    return "data.csv", table.to_csv(index=False).encode()


def _conll():
    lines = [[f"{word} {'B-X' if word < 'w15' else 'O'}\n" for word in text.split()] for text in _table("text").text]
    return "data.conll", "\n".join(map("".join, lines)).encode()


def _chats():
    turns = [[("user", text), ("assistant", "yes")] for text in _table("text").text]
    return "data.jsonl", tiny.jsonl({"messages": [{"role": a, "content": b} for a, b in chat]} for chat in turns)


def _completions():
    return "data.jsonl", tiny.jsonl({"prompt": text, "completion": " yes"} for text in _table("text").text)


def _judged():
    return _csv(
        _table("passage", query=np.repeat(tiny.WORDS[:20], 3), label=[1, 0, 0] * 20)[["query", "passage", "label"]]
    )


JOBS = {
    "tagging": lambda: (tiny.encoder(), _conll()),
    "chats": lambda: (tiny.decoder(), _chats()),
    "completions": lambda: (tiny.decoder(), _completions()),
    "pairs": lambda: (tiny.encoder(), _csv(_table("anchor", "positive"))),
    "triples": lambda: (tiny.encoder(), _csv(_table("anchor", "positive", "negative"))),
    "scored pairs": lambda: (tiny.encoder(), _csv(_table("sentence1", "sentence2", score=np.linspace(0, 1, 60)))),
    "reranking": lambda: (tiny.scorer(1), _judged()),
}


def write_job(name, folder):
    """Gives the model's folder and the data's file."""
    model, (file, content) = JOBS[name]()
    (folder / "model" / "onnx").mkdir(parents=True)
    onnx.save(model, folder / "model" / "onnx" / "model.onnx")
    tiny.tokenizer().save(str(folder / "model" / "tokenizer.json"))
    (folder / "model" / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": tiny.TEMPLATE, "eos_token": "</s>"})
    )
    (folder / file).write_bytes(content)
    return folder / "model", folder / file
