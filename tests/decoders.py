"""A small decoder in each form that exporters give one, and the same network in plain torch."""

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper
from torch.nn import functional

from tests.models import model_of, node, random, value

WIDTH, HEADS, POSITIONS = 16, 2, 40
LAYERS = ["query", "key", "value", "mixing", "wide", "narrow"]
CACHE = {f"past_key_values.0.{part}": f"present.0.{part}" for part in ("key", "value")}
FORMS = ["no cache", "cache", "open head size", "merged"]


def weights(vocabulary=24, inner=32):
    shapes = dict.fromkeys(LAYERS, (WIDTH, WIDTH)) | {"wide": (WIDTH, inner), "narrow": (inner, WIDTH)}
    shapes |= {"tokens": (vocabulary, WIDTH), "places": (POSITIONS, WIDTH), "last": (WIDTH, vocabulary)}
    return {
        name: random(seed, *shape, scale=min(0.4, 2 / shape[0] ** 0.5) if name in LAYERS else 0.4)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def _nodes(has_a_past):
    past = list(CACHE) if has_a_past else ["", ""]
    return [
        node("Gather", ["tokens", "input_ids"], ["looked_up"]),
        node("Gather", ["places", "position_ids"], ["placed"]),
        node("Add", ["looked_up", "placed"], ["x"]),
        *(node("MatMul", ["x", name], [f"{name}_of_x"]) for name in LAYERS[:3]),
        node("ReduceSum", ["attention_mask", "ones"], ["lengths"], keepdims=0),
        node("Sub", ["lengths", "ones"], ["ends"]),
        node("Cast", ["ends"], ["last_positions"], to=TensorProto.INT32),
        node("Shape", ["attention_mask"], ["shape"], start=1),
        node("Cast", ["shape"], ["total"], to=TensorProto.INT32),
        node(
            "GroupQueryAttention",
            ["query_of_x", "key_of_x", "value_of_x", *past, "last_positions", "total"],
            ["attended", *CACHE.values()],
            domain="com.microsoft",
            num_heads=HEADS,
            kv_num_heads=HEADS,
        ),
        node("MatMul", ["attended", "mixing"], ["mixed"]),
        node("Add", ["x", "mixed"], ["summed"]),
        node("MatMul", ["summed", "wide"], ["widened"]),
        node("Tanh", ["widened"], ["bent"]),
        node("MatMul", ["bent", "narrow"], ["narrowed"]),
        node("Add", ["summed", "narrowed"], ["features"]),
        node("MatMul", ["features", "last"], ["logits"]),
    ]


def decoder(form="cache", stored=None):
    stored = stored or weights()
    head = "kv_cache_dim" if form == "open head size" else WIDTH // HEADS
    lengths = {"input_ids": "length", "attention_mask": "total_length", "position_ids": "length"}
    inputs = [value(name, ["batch_size", length], TensorProto.INT64) for name, length in lengths.items()]
    outputs = [value("logits", ["batch_size", "length", len(stored["tokens"])])]
    nodes = _nodes(has_a_past=form != "no cache")
    if form != "no cache":
        inputs += [value(name, ["batch_size", HEADS, "past_length", head]) for name in CACHE]
        outputs += [value(name, ["batch_size", HEADS, "total_length", head]) for name in CACHE.values()]
    if form == "merged":
        inputs.append(value("use_cache_branch", [1], TensorProto.BOOL))
        branches = {"then_branch": nodes, "else_branch": _nodes(has_a_past=False)}
        branches = {name: helper.make_graph(each, name, [], outputs) for name, each in branches.items()}
        nodes = [node("If", ["use_cache_branch"], [each.name for each in outputs], **branches)]
    model = model_of(nodes, inputs, outputs, stored | {"ones": np.array([1])}, domains={"com.microsoft": 1})
    if form == "open head size":
        model.graph.value_info.append(value("attended", ["batch_size", "length", WIDTH]))
    return model


def torch_logits(stored, ids):
    """For rows that are padded on the right."""
    x = stored["tokens"][ids] + stored["places"][: ids.shape[1]]
    heads = ((x @ stored[name]).unflatten(2, (HEADS, -1)).transpose(1, 2) for name in LAYERS[:3])
    attended = functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
    summed = x + attended @ stored["mixing"]
    return (summed + (summed @ stored["wide"]).tanh() @ stored["narrow"]) @ stored["last"]


def torch_answer(stored, prompt, count, end=None):
    """The likeliest tokens after a prompt, each from a whole pass."""
    stored, ids = {name: torch.tensor(values) for name, values in stored.items()}, list(prompt)
    while len(ids) < len(prompt) + count and ids[len(prompt) :][-1:] != [end]:
        ids.append(int(torch_logits(stored, torch.tensor([ids]))[0, -1].argmax()))
    return ids[len(prompt) :]


def padded_rows(rows=24, width=19, vocabulary=24):
    """Rows of all lengths, whose last few tokens have labels."""
    generator = np.random.default_rng(0)
    ids, lengths = generator.integers(vocabulary, size=(rows, width)), generator.integers(5, width + 1, (rows, 1))
    mask = np.arange(width) < lengths
    is_labelled = mask & (np.arange(width) >= lengths - generator.integers(1, 5, (rows, 1)))
    return {"input_ids": ids * mask, "attention_mask": mask.astype(int), "labels": np.where(is_labelled, ids, -100)}


def logits_token_by_token(model, ids, cache_shape):
    """Feed one row to any exporter's file in onnxruntime: two tokens as a prompt, and the others through its cache."""
    session = onnxruntime.InferenceSession(model)
    types = {each.name: each.type for each in session.get_inputs()}
    cache = {
        name: np.zeros(cache_shape, np.float16 if "16" in kind else np.float32)
        for name, kind in types.items()
        if name.startswith("past")
    }
    renewing, found = [name.replace("past_key_values", "present") for name in cache], []
    for start, end in [(0, 2), *((at, at + 1) for at in range(2, len(ids)))]:
        feeds = {
            "input_ids": np.array([ids[start:end]]),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end)[None],
            "use_cache_branch": np.array([start > 0]),
        }
        logits, *presents = session.run(["logits", *renewing], {name: (feeds | cache)[name] for name in types})
        cache = dict(zip(cache, presents, strict=True))
        found.append(logits[0])
    return np.concatenate(found)
