"""Whichever way round a mask is, and whatever it is called, the real tokens count and the padding does not."""

import numpy as np
import pytest
from onnx import TensorProto

from onnxfit.planning.planner import make_plan
from tests.jobs import predict
from tests.models import model_of, node, random, value

WORDS, WIDTH = 7, 20
RANDOM = np.random.default_rng(0)
IS_REAL = np.arange(WIDTH) < RANDOM.integers(2, WIDTH + 1, size=(40, 1))
IDS = RANDOM.integers(1, WORDS, size=IS_REAL.shape) * IS_REAL
TABLE = random(0, WORDS, WORDS, scale=1)
SPEC = {"optimizer": {"kind": "sgd", "learning_rate": 0.05}, "epochs": 1}

# The input's name, and whether it is set on the padding. torch and Keras mean opposite things by `padding_mask`.
MASKS = [
    ("attention_mask", False),
    ("src_mask", False),
    ("padding_mask", True),
    ("padding_mask", False),
    ("src_key_padding_mask", True),
    ("src_mask", True),
]


def masked_table(name, marks_padding, pooled=False):
    """It looks each token up, and gives zeros for the padding."""
    nodes = [
        node("Gather", ["table", "input_ids"], ["found"]),
        node("Not" if marks_padding else "Identity", [name], ["is_real"]),
        node("Cast", ["is_real"], ["kept"], to=TensorProto.FLOAT),
        node("Einsum", ["found", "kept"], ["logits"], equation="ntw,nt->nw" if pooled else "ntw,nt->ntw"),
    ]
    inputs = [value("input_ids", ["N", "T"], TensorProto.INT64), value(name, ["N", "T"], TensorProto.BOOL)]
    return model_of(nodes, inputs, {"logits": ["N", WORDS] if pooled else ["N", "T", WORDS]}, {"table": TABLE})


def next_token_loss(ids, is_real):
    scores = TABLE[ids[:, :-1]].astype(float)
    losses = np.log(np.exp(scores).sum(-1)) - np.take_along_axis(scores, ids[:, 1:, None], -1)[..., 0]
    return losses[is_real[:, :-1] & is_real[:, 1:]].mean()


@pytest.mark.parametrize(("name", "marks_padding"), MASKS)
def test_the_loss_is_over_the_real_tokens(bench, name, marks_padding):
    data = {"input_ids": IDS, name: marks_padding != IS_REAL}

    job = bench.train(masked_table(name, marks_padding), data, losses=[{"kind": "next_token"}], **SPEC)

    assert job.result.before.loss == pytest.approx(next_token_loss(IDS, IS_REAL), rel=1e-5)


@pytest.mark.parametrize("marks_padding", [False, True])
def test_rows_with_no_padding_count_whole(bench, marks_padding):
    ids, is_real = IDS.clip(1), np.ones_like(IS_REAL)
    data = {"input_ids": ids, "padding_mask": marks_padding != is_real}

    job = bench.train(masked_table("padding_mask", marks_padding), data, losses=[{"kind": "next_token"}], **SPEC)

    assert job.result.before.loss == pytest.approx(next_token_loss(ids, is_real), rel=1e-5)


@pytest.mark.parametrize("marks_padding", [False, True])
@pytest.mark.parametrize("layout", ["right", "left", "no full row"])
def test_padding_that_holds_leftover_tokens_is_told_by_its_position(bench, marks_padding, layout):
    ids = np.random.default_rng(1).integers(1, WORDS, size=IS_REAL.shape)
    with_a_full_row = np.vstack([np.ones(WIDTH, bool), IS_REAL[1:]])
    is_real = {
        "right": with_a_full_row,
        "left": with_a_full_row[:, ::-1],
        "no full row": IS_REAL & (np.arange(WIDTH) < 15),
    }[layout]
    data = {"input_ids": ids, "padding_mask": marks_padding != is_real}

    job = bench.train(masked_table("padding_mask", marks_padding), data, losses=[{"kind": "next_token"}], **SPEC)

    assert job.result.before.loss == pytest.approx(next_token_loss(ids, is_real), rel=1e-5)


def with_an_idle_input(model, name):
    """The input is read, and changes nothing."""
    model.graph.node[-1].output[0] = "plain"
    model.graph.input.append(value(name, ["N", f"{name}_width"]))
    nodes = [
        node("Sub", [name, name], ["zeros"]),
        node("ReduceSum", ["zeros"], ["zero"]),
        node("Add", ["plain", "zero"], ["logits"]),
    ]
    model.graph.node.extend(nodes)
    return model


def test_of_two_masks_the_one_that_covers_the_padding_is_taken(bench):
    model = with_an_idle_input(masked_table("src_mask", False), "loss_mask")
    model.graph.input.reverse()
    data = {"input_ids": IDS, "src_mask": IS_REAL, "loss_mask": 1.0 * IS_REAL * (np.arange(WIDTH) > 3)}

    job = bench.train(model, data, losses=[{"kind": "next_token"}], **SPEC)

    assert job.result.before.loss == pytest.approx(next_token_loss(IDS, IS_REAL), rel=1e-5)


def test_a_model_with_a_cache_of_an_unusual_name_still_predicts_the_next_token(bench):
    model = with_an_idle_input(masked_table("attention_mask", False), "past")
    data = {"input_ids": IDS, "attention_mask": IS_REAL}

    assert bench.check(model, data, inputs={"past": {"value": [[0]]}}).spec.losses[0].kind == "next_token"


def test_a_new_head_does_not_pool_by_a_mask_of_something_else(bench):
    data = {
        "input_ids": IDS,
        "span_mask": np.broadcast_to(np.arange(WIDTH) % 2 == 0, IDS.shape),
        "label": np.arange(40) % 2,
    }

    job = bench.train(masked_table("span_mask", False), data, head={"kind": "add", "pooling": "mean"}, **SPEC)

    assert "ReduceMean" in {each.op_type for each in job.model.graph.node}


@pytest.mark.parametrize(("name", "marks_padding"), MASKS)
def test_a_batch_is_cut_after_its_real_tokens(bench, name, marks_padding):
    data = {"input_ids": IDS, name: marks_padding != IS_REAL, "label": np.arange(40) % WORDS}
    spec = bench.check(masked_table(name, marks_padding, pooled=True), data, **SPEC).spec
    examples = make_plan(spec, bench.files, bench.scratch()).train

    lengths = examples.padding.lengths(examples.take(np.arange(40)))

    assert (lengths >= IS_REAL.sum(1)).all()
    assert lengths.min() == 8


@pytest.mark.parametrize(("name", "marks_padding"), MASKS)
def test_a_new_head_pools_over_the_real_tokens(bench, name, marks_padding):
    data = {"input_ids": IDS, name: marks_padding != IS_REAL, "label": np.arange(40) % 2}
    job = bench.train(masked_table(name, marks_padding), data, head={"kind": "add", "pooling": "mean"}, **SPEC)
    length, output = IS_REAL[0].sum(), job.spec.losses[0].output
    assert length < WIDTH

    alone = predict(job.model, {key: data[key][:1, :length] for key in ("input_ids", name)}, output)

    np.testing.assert_allclose(predict(job.model, data, output)[:1], alone, rtol=1e-4, atol=1e-6)
