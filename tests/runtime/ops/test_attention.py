from itertools import product

import numpy as np
import pytest
import torch

from onnxfit.runtime.ops.attention.attention import attention
from tests.runtime.ops.forms.one_node import assert_matches_onnxruntime, floats

LOWEST = np.finfo(np.float32).min


def masks(keys):
    """By name. In each, the second query sees no key."""
    flags = (floats(2, 1, 3, keys) > -0.5) | (np.arange(keys) == 0)
    flags[:, :, 1] = False
    return {
        "none": None,
        "flags": flags,
        "shared flags": flags[0, 0],
        "infinite": np.where(flags, floats(2, 4, 3, keys), np.float32(-np.inf)),
        "lowest": np.where(flags, np.float32(0), LOWEST),
        "huge": np.where(flags, np.float32(0), LOWEST / 2),
    }


@pytest.mark.parametrize("mask", masks(1))
@pytest.mark.parametrize(("past", "causal", "softcap"), list(product((0, 2), (0, 1), (0.0, 1.5))))
def test_attention_matches_onnxruntime(mask, past, causal, softcap):
    for shared_heads, packed in [(4, False), (2, True), (1, False)]:
        inputs = [floats(2, 4, 3, 8), floats(2, shared_heads, 3, 8, seed=1), floats(2, shared_heads, 3, 6)]
        node = {"opset": 23, "is_causal": causal, "softcap": softcap, "n_outputs": 3 if past else 1}
        if packed:
            inputs = [each.swapaxes(1, 2).reshape(2, 3, -1) for each in inputs]
            node |= {"q_num_heads": 4, "kv_num_heads": shared_heads, "scale": 0.2}
        cache = [floats(2, shared_heads, past, 8), floats(2, shared_heads, past, 6)] if past else []
        assert_matches_onnxruntime("Attention", [*inputs, masks(past + 3)[mask], *cache], **node)


@pytest.mark.parametrize("causal", [0, 1])
def test_lengths_of_an_external_cache_match_onnxruntime(causal):
    inputs = [floats(3, 2, 2, 4), *floats(2, 3, 1, 5, 4), None, None, None, np.int64([5, 3, 1])]
    assert_matches_onnxruntime("Attention", inputs, opset=24, is_causal=causal)


@pytest.mark.parametrize(("interleaved", "rotated"), list(product((0, 1), (0, 4))))
def test_rotary_embedding_matches_onnxruntime(interleaved, rotated):
    node, pairs = {"opset": 23, "interleaved": interleaved, "rotary_embedding_dim": rotated}, (rotated or 8) // 2
    ids = np.int64([[0, 1, 2], [4, 4, 1]])
    assert_matches_onnxruntime("RotaryEmbedding", [floats(2, 2, 3, 8), *floats(2, 5, pairs), ids], **node)
    assert_matches_onnxruntime("RotaryEmbedding", [floats(2, 3, 16), *floats(2, 2, 3, pairs)], num_heads=2, **node)


@pytest.mark.parametrize("mask", masks(1))
@pytest.mark.parametrize("softcap", [0.0, 1.5])
def test_gradient_is_right_even_for_a_query_that_sees_no_key(mask, softcap):
    mask = None if mask == "none" else torch.from_numpy(masks(3)[mask])
    inputs = [torch.from_numpy(each).requires_grad_() for each in floats(3, 2, 4, 3, 8, dtype=np.float64)]
    if softcap and mask is not None and (mask == LOWEST / 2).any():
        mask = mask.clamp(min=-1e4)  # finite differences cannot see scores that the mask drowns
    assert torch.autograd.gradcheck(
        lambda *each: attention(*each, mask, used=[True], softcap=softcap)[0], inputs, fast_mode=True
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mask", masks(1))
def test_groups_of_rows_share_one_call_of_the_fused_kernel(mask):
    mask = None if mask == "none" else torch.from_numpy(masks(3)[mask])
    groups = torch.from_numpy(floats(5, 2, 4, 3, 8))

    def attend(x):
        return attention(x, x, x, mask, used=[True], is_causal=1)[0]

    torch.testing.assert_close(torch.func.vmap(attend)(groups), torch.stack([attend(each) for each in groups]))
