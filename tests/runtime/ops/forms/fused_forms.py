"""Nodes of com.microsoft, as results of `one_node`."""

from itertools import product

import numpy as np

from tests.runtime.ops.forms.one_node import Constant, floats, one_node

BATCH, HEADS, LENGTH = 2, 2, 3


def fused(op_type, *inputs, **node):
    return one_node(op_type, list(inputs), opset=1, domain="com.microsoft", **node)


def masks(keys):
    """Every form, hiding some keys but never the first."""
    flags = (floats(BATCH, LENGTH, keys) > 0) | (np.arange(keys) == 0)
    forms = [[keys, 2], [keys, 2, 0, 0], [keys, 2, 0, 3, 6, 0, 3, 6], flags[:, 0], flags]
    return [None, *map(np.int32, forms)]


def attention_forms():
    x = floats(BATCH, LENGTH, 5)
    for past, causal, biased in product((0, 2), (0, 1), (False, True)):
        keys, node = past + LENGTH, {"num_heads": HEADS, "unidirectional": causal}
        bias = floats(1, HEADS, LENGTH, keys) if biased else None
        cache = floats(2, BATCH, HEADS, past, 4) if past else None
        for mask in masks(keys):
            if not (past and biased):  # onnxruntime refuses that
                projection = floats(5, 24) / 2, floats(24)
                yield fused("Attention", x, *projection, mask, cache, bias, n_outputs=2 if past else 1, **node)
            if mask is None or mask.shape != (2 * BATCH,):
                inputs = [*floats(3, BATCH, LENGTH, 8), floats(24), mask, bias, *(cache if past else ())]
                yield fused("MultiHeadAttention", *inputs, n_outputs=3, **node)
    yield fused("Attention", x, floats(5, 22), floats(22), num_heads=HEADS, qkv_hidden_sizes=[8, 8, 6], scale=0.2)
    yield fused("Attention", x, floats(5, 12), floats(12), np.int32([3, 3, 1, 2]), num_heads=1, mask_filter_value=-1.0)
    query = floats(BATCH, LENGTH, 8)
    yield fused("MultiHeadAttention", query, floats(BATCH, 5, 8), floats(BATCH, 5, 6), floats(22), num_heads=HEADS)
    yield fused("MultiHeadAttention", query, *floats(2, BATCH, HEADS, 5, 4), floats(24), num_heads=HEADS, scale=0.9)


def grouped_query_forms():
    # The rows, the new tokens, the room in the past, and each row's last position.
    steps = [(2, 4, None, [3, 3]), (2, 4, 0, [3, 1]), (2, 1, 3, [3, 1]), (1, 2, 3, [4]), (2, 1, 6, [3, 2])]
    options = [{}, {"local_window_size": 2}, {"softcap": 1.5, "scale": 0.4}, {"smooth_softmax": 1}, {"causal": 0}]
    for batch, length, room, last in steps:
        total, heads = max(last) + 1, {"num_heads": 4, "kv_num_heads": 2, "n_outputs": 3}
        new = [floats(batch, length, 64), *floats(2, batch, length, 32)]
        past = [None, None] if room is None else list(floats(2, batch, 2, room, 16))
        state = [*past, np.int32(last), Constant(np.int32(total))]
        for node in options:
            yield fused("GroupQueryAttention", *new, *state, **heads, **node)
        yield fused("GroupQueryAttention", np.concatenate(new, 2), None, None, *state, **heads)
        bias_and_sinks = floats(batch, 1, length, total), floats(4)
        yield fused("GroupQueryAttention", *new, *state, None, None, None, *bias_and_sinks, **heads)
        for interleaved, ids in product((0, 1), [None, np.arange(batch * length)[::-1].reshape(batch, length) // 2]):
            rotary = {"do_rotary": 1, "rotary_interleaved": interleaved}
            yield fused("GroupQueryAttention", *new, *state, *floats(2, 9, 8) / 2, ids, **heads, **rotary)


def rotary_forms():
    for interleaved, ids in product((0, 1), [np.int64([2]), np.int64([[0, 1, 2], [5, 3, 3]])]):
        for x in (floats(BATCH, LENGTH, 16), floats(BATCH, HEADS, LENGTH, 8)):
            yield fused("RotaryEmbedding", x, ids, *floats(2, 6, 4), interleaved=interleaved, scale=2.0)
            partly = {"num_heads": HEADS, "rotary_embedding_dim": 4}
            yield fused("RotaryEmbedding", x, ids, *floats(2, 6, 2), interleaved=interleaved, **partly)


def normalisation_forms():
    x, (scale, shift, bias) = floats(BATCH, LENGTH, 8), floats(3, 8)
    for skip in (floats(BATCH, LENGTH, 8, seed=1), floats(1, LENGTH, 8), floats(LENGTH, 8)):
        yield fused("SkipLayerNormalization", x, skip, scale)
        yield fused("SkipLayerNormalization", x, skip, scale, shift, bias, epsilon=0.1, n_outputs=4)
        yield fused("SkipSimplifiedLayerNormalization", x, skip, scale)
        yield fused("SkipSimplifiedLayerNormalization", x, skip, scale, bias, epsilon=0.1, n_outputs=4)
    ids, flags = np.int32([[4, 0, 2], [1, 1, 3]]), np.int32([[1, 1, 0], [0, 1, 0]])
    for segmented, mask, places in product((True, False), (flags, None), (None, ids, ids[:1])):
        tables = floats(5, 8), floats(6, 8), floats(2, 8) if segmented else None
        inputs = [ids, flags if segmented else None, *tables, scale, shift, mask, places]
        yield fused("EmbedLayerNormalization", *inputs, epsilon=0.01, n_outputs=3)


def layer_forms():
    x, bias = floats(3, 4), floats(4)
    yield from (fused(name, x) for name in ("Gelu", "FastGelu", "QuickGelu"))
    yield from (fused(name, x, bias) for name in ("BiasGelu", "FastGelu"))
    yield fused("QuickGelu", x, alpha=1.0)
    shared = {"Relu": [], "Tanh": [], "Sigmoid": [], "LeakyRelu": [0.2], "HardSigmoid": [0.3, 0.4]}
    for name, parameters in (shared | {"Clip": [-0.5, 2.0], "HardSwish": []}).items():
        node = {"activation": name, "activation_params": parameters or None, "pads": [1, 0, 1, 0], "group": 2}
        for residual in (None, floats(2, 4, 4, 3)):
            yield fused("FusedConv", floats(2, 2, 4, 4), floats(4, 1, 3, 2), bias, residual, **node)
    further = {"Elu": [0.7], "ThresholdedRelu": [0.4], "Softplus": [], "Softsign": [], "Selu": [1.2, 0.8]}
    for name, parameters in (shared | further | {"ScaledTanh": [2.0, 0.3], "ParametricSoftplus": [2.0, 0.3]}).items():
        keys = ["activation_alpha", "activation_gamma" if name == "Selu" else "activation_beta"]
        node = dict(zip(keys, parameters, strict=False), activation=name, alpha=0.5, beta=2.0, transB=1)
        yield fused("FusedGemm", x, floats(4, 4), bias, **node)
    for flags in product((0, 1), repeat=4):
        node = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), flags, strict=True))
        yield fused("FusedMatMul", *floats(2, 3, 3, 3, 3), alpha=0.5, **node)
    yield fused("FusedMatMul", bias, x, transA=1, transB=1)
    yield fused("TransposeMatMul", floats(2, 3, 5), x, transA=1)


def forerunner_forms():
    yield fused("GatherND", floats(3, 4), np.int32([[2], [0]]))
    yield fused("Trilu", floats(3, 4), Constant(np.int64(1)), upper=0)
    for mode in ("bilinear", "bicubic"):
        yield fused("GridSample", floats(1, 2, 4, 4), floats(1, 3, 3, 2), mode=mode)
    for past, activation in [(None, "none"), (floats(2, 3, 4), "silu")]:
        node = {"activation": activation, "dilation": 2, "ndim": 1, "n_outputs": 2}
        yield fused("CausalConvWithState", floats(2, 3, 5), floats(3, 1, 3), floats(3), past, **node)
    for heads, decays in product((1, 2, 4), (2, 8)):
        gates = -abs(floats(2, 3, decays)), abs(floats(2, 3, 2)) / 4
        inputs = [floats(2, 3, 4 * heads), floats(2, 3, 8, seed=1), floats(2, 3, 6), floats(2, 2, 4, 3), *gates]
        yield fused("LinearAttention", *inputs, q_num_heads=heads, kv_num_heads=2, n_outputs=2)


FUSED_FORMS = [
    *attention_forms(),
    *grouped_query_forms(),
    *rotary_forms(),
    *normalisation_forms(),
    *layer_forms(),
    *forerunner_forms(),
]
