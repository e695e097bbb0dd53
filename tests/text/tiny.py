"""Small language models, with their twins in plain torch, and the files that go with them."""

import json

import numpy as np
import torch
from onnx import TensorProto
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from onnxfit.planning.planner import make_plan
from onnxfit.spec import JobSpec
from tests.models import initializers, model_of, node, random, value

SPECIAL = ["<unk>", "<s>", "</s>", "<pad>", "<user>", "<assistant>", "<system>"]
WORDS = [f"w{number}" for number in range(24)]
VOCABULARY = [*SPECIAL, *WORDS, "yes", "no", "##x"]
IDS = {token: id for id, token in enumerate(VOCABULARY)}
WIDTH = 12
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} "
    "{% if message.role == 'assistant' %}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def tokenizer(brackets=True):
    """Each word is a token, and each `x` after it one more. With `brackets`, a text lies between <s> and </s>."""
    made = Tokenizer(models.WordPiece(IDS, unk_token="<unk>"))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens(SPECIAL)
    if brackets:
        made.post_processor = processors.BertProcessing(("</s>", IDS["</s>"]), ("<s>", IDS["<s>"]))
    return made


def give(bench, **parts):
    """Puts files beside the bench's models, each as text or as JSON."""
    for name, content in parts.items():
        bench.files[name] = bench.scratch() / name
        bench.files[name].write_text(content if isinstance(content, str) else json.dumps(content))


def jsonl(rows):
    return "\n".join(map(json.dumps, rows)).encode()


def plan_of(bench, model, data, **spec):
    ids = {"model_id": bench.model_id(model), "dataset_id": bench.dataset_id(data)}
    return make_plan(JobSpec.model_validate(ids | spec), bench.files, bench.scratch())


def first_batch(plan):
    return plan.train.batch(plan.train.take(np.arange(plan.train.dataset.rows)))


def _model(nodes, outputs, stored):
    embedding = [
        node("Gather", ["words", "input_ids"], ["vectors"]),
        node("Cast", ["attention_mask"], ["kept"], to=TensorProto.FLOAT),
        node("Unsqueeze", ["kept", "two"], ["factor"]),
        node("Mul", ["vectors", "factor"], ["masked"]),
    ]
    stored |= {"words": random(1, len(VOCABULARY), WIDTH, scale=1), "mix": random(2, WIDTH, WIDTH)}
    stored |= {"two": [2], "one": [1]}
    inputs = [value(name, ["batch", "tokens"], TensorProto.INT64) for name in ("input_ids", "attention_mask")]
    used = {name for each in [*embedding, *nodes] for name in each.input}
    return model_of(
        [*embedding, *nodes], inputs, outputs, {name: each for name, each in stored.items() if name in used}
    )


def _in_context(output):
    return [
        node("ReduceSum", ["masked", "one"], ["total"]),
        node("MatMul", ["total", "mix"], ["context"]),
        node("Mul", ["context", "tenth"], ["weak"]),
        node("Add", ["vectors", "weak"], ["summed"]),
        node("Tanh", ["summed"], [output]),
    ]


def encoder(pooled=None):
    """Each token sees the sum of all. `pooled` names a further output, which is the first token's, scaled."""
    nodes, outputs = _in_context("last_hidden_state"), {"last_hidden_state": ["batch", "tokens", WIDTH]}
    if pooled:
        nodes += [
            node("Gather", ["last_hidden_state", "zero"], ["first"], axis=1),
            node("MatMul", ["first", "dense"], [pooled]),
        ]
        outputs[pooled] = ["batch", WIDTH]
    return _model(nodes, outputs, {"tenth": np.float32(0.1), "zero": 0, "dense": random(3, WIDTH, WIDTH)})


def encoded_by_torch(weights, texts):
    """What `encoder` gives for each text, as [tokens, WIDTH]."""
    rows = [weights["words"][tokenizer().encode(text).ids] for text in texts]
    return [torch.tanh(vectors + 0.1 * vectors.sum(0) @ weights["mix"]) for vectors in rows]


def scorer(width, per_token=False):
    """The encoder with `width` logits, for its first token or for each."""
    nodes = _in_context("hidden")
    if not per_token:
        nodes.append(node("Gather", ["hidden", "zero"], ["first"], axis=1))
    nodes.append(node("MatMul", ["hidden" if per_token else "first", "out"], ["logits"]))
    shape = ["batch", "tokens", width] if per_token else ["batch", width]
    return _model(nodes, {"logits": shape}, {"tenth": np.float32(0.1), "zero": 0, "out": random(4, WIDTH, width)})


def decoder():
    """Each token sees the sum of those up to it."""
    nodes = [
        node("CumSum", ["masked", "axis"], ["so_far"]),
        node("MatMul", ["so_far", "mix"], ["context"]),
        node("Add", ["vectors", "context"], ["summed"]),
        node("Tanh", ["summed"], ["hidden"]),
        node("MatMul", ["hidden", "out"], ["logits"]),
    ]
    stored = {"axis": 1, "out": random(4, WIDTH, len(VOCABULARY))}
    return _model(nodes, {"logits": ["batch", "tokens", len(VOCABULARY)]}, stored)


def torch_weights(model):
    floats = {name: each for name, each in initializers(model).items() if each.ndim == 2}
    return {name: torch.tensor(each, dtype=torch.float64, requires_grad=True) for name, each in floats.items()}


def sentence(generator, longest=9):
    return " ".join(generator.choice(WORDS, generator.integers(2, longest + 1)))
