"""A tokenizer, text and language models small enough to build in a test."""

import numpy as np
from onnx import TensorProto
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.models import model_of, node, random, value

WORDS = ["good", "bad", "the", "film", "was", "very", "plot", "né"]
VOCABULARY = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", *WORDS]
PAD = VOCABULARY.index("[PAD]")
BERT = ("input_ids", "attention_mask", "token_type_ids")


def tokenizer(vocabulary=VOCABULARY):
    """It adds BERT's special tokens if the vocabulary has them."""
    made = Tokenizer(models.WordLevel({word: id for id, word in enumerate(vocabulary)}, unk_token=vocabulary[0]))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    if "[CLS]" in vocabulary:
        made.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return made


def reviews(rows=24, seed=0, longest=7):
    """The first word is the label."""
    generator, labels = np.random.default_rng(seed), np.resize(WORDS[:2], rows)
    texts = [" ".join([label, *generator.choice(WORDS[2:], 1 + row % longest)]) for row, label in enumerate(labels)]
    return {"text": np.array(texts), "label": labels}


def encoded(texts, max_length=None, width=None, by=None, pad=PAD):
    """The library's own padded batch."""
    oracle = by or tokenizer()
    oracle.enable_padding(pad_id=pad, length=width)
    if max_length:
        oracle.enable_truncation(max_length)
    rows = oracle.encode_batch(list(texts))
    fields = zip(BERT, ("ids", "attention_mask", "type_ids"), strict=True)
    return {name: np.array([getattr(row, field) for row in rows]) for name, field in fields}


def language_model(names=BERT, length="tokens", kind=TensorProto.INT64, positions=None, width=6, types=2):
    """Gives `last_hidden_state`. `names` are those of the ids, the mask and the types, as far as it takes them."""
    stored = {"words": random(1, len(VOCABULARY), 8), "projection": random(2, 8, width)}
    nodes = [node("Gather", ["words", names[0]], [last := "vectors"])]
    if positions:
        nodes += [node("Shape", [names[0]], ["length"], start=1), *POSITIONS[positions]]
        nodes.append(node("Add", [last, "places"], [last := "placed"]))
        stored |= {"table": random(3, 12, 8), "counted": np.arange(12)[None], "one": 1, "zero": 0}
        stored |= {"start": [0], "axis": [1]}
    if len(names) > 2:
        stored["types"] = random(4, types, 8)
        nodes += [node("Gather", ["types", names[2]], ["kinds"]), node("Add", [last, "kinds"], [last := "typed"])]
    if len(names) > 1:
        stored["last_axis"] = [2]
        nodes += [
            node("Cast", [names[1]], ["kept"], to=TensorProto.FLOAT),
            node("Unsqueeze", ["kept", "last_axis"], ["factor"]),
            node("Mul", [last, "factor"], [last := "masked"]),
        ]
    nodes.append(node("MatMul", [last, "projection"], ["last_hidden_state"]))
    inputs = [value(name, ["batch", length], kind) for name in names]
    return model_of(nodes, inputs, {"last_hidden_state": ["batch", length, width]}, stored)


# The ways in which exporters read a table of 12 positions.
POSITIONS = {
    "bert": [
        node("Slice", ["counted", "start", "length", "axis"], ["indices"]),
        node("Gather", ["table", "indices"], ["places"]),
    ],
    "gpt": [
        node("Squeeze", ["length"], ["count"]),
        node("Range", ["zero", "count", "one"], ["indices"]),
        node("Gather", ["table", "indices"], ["places"]),
    ],
    "roberta": [
        node("CumSum", ["attention_mask", "one"], ["sums"]),
        node("Mul", ["sums", "attention_mask"], ["real"]),
        node("Add", ["real", "one"], ["indices"]),
        node("Gather", ["table", "indices"], ["places"]),
    ],
    "sliced": [node("Slice", ["table", "start", "length", "start"], ["places"])],
}
