"""Text becomes the tokens that the `tokenizers` library gives, and trains as those would."""

import json
import sys

import numpy as np
import pytest
from onnx import TensorProto

from onnxfit.data import tokens
from onnxfit.data.tokens import Tokenizer
from onnxfit.errors import InvalidInput, InvalidSpec
from onnxfit.planning.planner import make_plan
from onnxfit.schemas.companions import TOKENIZER
from onnxfit.schemas.tasks import InspectTokenizer
from onnxfit.spec import JobSpec
from tests.jobs import Job, predict
from tests.models import model_of, node, value
from tests.planning.inputs.tiny import BERT, VOCABULARY, WORDS, encoded, language_model, reviews, tokenizer

DATA = reviews()
PAIRS = DATA | {"reply": reviews(seed=1, longest=5)["text"]}
QUICK = {"optimizer": {"learning_rate": 0.1}, "epochs": 2}


def use(bench, made):
    bench.files[TOKENIZER] = bench.scratch() / "tokenizer.json"
    made.save(str(bench.files[TOKENIZER]))


@pytest.fixture
def bench(bench):
    use(bench, tokenizer())
    return bench


def text(column="text", **fields):
    return {"preprocess": {column: {"kind": "text", **fields}}}


def plan_of(bench, model, data, **spec):
    ids = {"model_id": bench.model_id(model), "dataset_id": bench.dataset_id(data)}
    return make_plan(JobSpec.model_validate(ids | {"head": {}} | spec), bench.files, bench.scratch())


@pytest.mark.parametrize("spec", [{}, text("messages")])
def test_messages_are_never_tokenised_as_their_json(bench, spec):
    rows = [{"messages": [{"role": "user", "content": word}], "label": at % 2} for at, word in enumerate(WORDS)]

    with pytest.raises(InvalidSpec, match="Column 'messages' holds lists") as refusal:
        plan_of(bench, language_model(), json.dumps(rows).encode(), **spec)

    assert refusal.value.code == "list_column"


def fed(examples):
    return examples.batch(examples.take(examples.rows)).inputs


def warnings_of(plan):
    return {notice.code: notice.detail for notice in plan.warnings}


def test_the_only_text_column_is_tokenised_unasked_across_chunks(bench, monkeypatch):
    monkeypatch.setattr(tokens, "_MOST_CHUNK_ROWS", 5)
    plan = plan_of(bench, language_model(), DATA | {"id": np.arange(24), "note": DATA["label"]}, ignore=["note"])

    np.testing.assert_equal(fed(plan.train), encoded(DATA["text"]))
    assert list(plan.spec.preprocess) == ["text"]
    assert not {"text_truncated", "padding_unmasked"} & warnings_of(plan).keys()


@pytest.mark.parametrize(
    "spec", [text(" Text", pair="REPLY", max_length=11), {"inputs": {"input_ids": ["text", "reply"]}}]
)
def test_a_pair_is_one_sequence_and_its_spec_can_be_posted_again(bench, spec):
    plan = plan_of(bench, language_model(), PAIRS, **spec)
    again = make_plan(JobSpec.model_validate_json(plan.spec.model_dump_json()), bench.files, bench.scratch())

    expected = encoded(zip(PAIRS["text"], PAIRS["reply"], strict=True), 11 if "preprocess" in spec else None)
    np.testing.assert_equal([fed(plan.train), fed(again.train)], [expected, expected])
    assert again.spec == plan.spec


@pytest.mark.parametrize("names", [("input_word_ids", "input_mask", "segment_ids"), ("x", "mask"), ("text",)])
def test_inputs_are_fed_under_their_own_names_and_types(bench, names):
    plan = plan_of(bench, language_model(names, kind=TensorProto.INT32), DATA)

    np.testing.assert_equal(fed(plan.train), dict(zip(names, encoded(DATA["text"]).values(), strict=False)))
    assert {each.dtype.name for each in fed(plan.train).values()} == {"int32"}
    assert ("padding_unmasked" in warnings_of(plan)) == (len(names) == 1)


@pytest.mark.parametrize(
    ("length", "given", "limit", "width"),
    [("n", None, 6, 6), ("n", 5, 5, 5), ("n", 99, 99, 10), (8, None, 8, 8), (16, 7, 7, 16)],
)
def test_max_length_and_a_fixed_length_override_the_files_own_settings(bench, length, given, limit, width):
    saved = tokenizer()
    saved.enable_truncation(6)
    saved.enable_padding(direction="left", pad_id=0, length=40)
    use(bench, saved)
    plan = plan_of(bench, language_model(length=length), DATA, **text(max_length=given))

    np.testing.assert_equal(fed(plan.train), encoded(DATA["text"], limit, width, pad=0))
    assert plan.spec.preprocess["text"].max_length == limit
    cut = (encoded(DATA["text"])["attention_mask"].sum(axis=1) > limit).sum()
    assert warnings_of(plan).get("text_truncated", "0 of 24 ").startswith(f"{cut} of 24 ")


@pytest.mark.parametrize(("side", "length"), [("left", None), ("left", 16), ("right", 16)])
def test_a_model_with_no_mask_is_padded_as_its_tokenizer_pads(bench, side, length):
    saved = tokenizer()
    saved.enable_padding(direction=side, pad_id=0, length=length)
    use(bench, saved)
    plan = plan_of(bench, language_model(("input_ids",)), DATA)

    expected = [row.ids for row in saved.encode_batch(list(DATA["text"]))]
    assert fed(plan.train)["input_ids"].tolist() == expected


@pytest.mark.parametrize(("positions", "most"), [("bert", 12), ("gpt", 12), ("sliced", 12), ("roberta", 10)])
def test_rows_are_cut_to_what_the_table_of_positions_allows(bench, positions, most):
    model, data = language_model(positions=positions), reviews(longest=20)
    plan = plan_of(bench, model, data)

    assert predict(model, fed(plan.train)).shape[1] == most
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        predict(model, encoded(data["text"], most + 1))
    with pytest.raises(InvalidSpec, match=f"at most {most} tokens"):
        plan_of(bench, model, data, **text(max_length=most + 1))


def test_text_is_tokenised_once_and_not_again_by_an_attempt(bench, monkeypatch):
    encode, calls = Tokenizer.rows_of, []
    monkeypatch.setattr(Tokenizer, "rows_of", lambda *arguments: calls.append(1) or encode(*arguments))
    other = {name: column[::-1][:-1] for name, column in PAIRS.items()}
    spec = {"head": {}, "validation": {"dataset_id": bench.dataset_id(other)}, **text("reply"), **QUICK}

    job = bench.train(language_model(), PAIRS, **spec)

    assert len(calls) == 2  # once for each dataset
    without_them = bench.attempt(Job(job.spec, {}))
    assert len(calls) == 4
    assert without_them.path.read_bytes() == job.path.read_bytes()


def test_text_trains_as_its_tokens_do_and_the_result_remembers_how(bench):
    from_text = bench.train(language_model(), PAIRS, head={}, **text("reply", max_length=6), **QUICK)
    ready = encoded(PAIRS["reply"], 6) | PAIRS
    from_tokens = bench.train(language_model(), ready, head={}, **QUICK)

    assert from_text.model.graph == from_tokens.model.graph
    assert from_tokens.spec.preprocess == {}
    recorded = {entry.key: entry.value for entry in from_text.model.metadata_props}["onnxfit.preprocess"]
    assert json.loads(recorded) == {"reply": {"kind": "text", "pair": None, "max_length": 6}}
    for data in (PAIRS, {"renamed": PAIRS["reply"], "label": PAIRS["label"]}):
        plan = plan_of(bench, from_text.path, data, head=None)
        np.testing.assert_equal(fed(plan.train), encoded(PAIRS["reply"], 6))


@pytest.mark.parametrize("names", [BERT[:1], BERT[:2]])
@pytest.mark.parametrize("longest", [3, 11])
def test_next_token_ignores_padding_without_a_pad_token_whatever_the_validation_sets_length(bench, names, longest):
    words, other = ["<|endoftext|>", *WORDS], {"text": reviews(seed=2, longest=longest)["text"]}
    use(bench, tokenizer(words))
    model, validation = language_model(names, width=len(VOCABULARY)), {"dataset_id": bench.dataset_id(other)}
    job = bench.train(model, {"text": DATA["text"]}, losses=[{"kind": "next_token"}], validation=validation, **QUICK)

    batch = encoded(other["text"], by=tokenizer(words), pad=0)
    scores = predict(job.model, batch)[:, :-1].astype(np.float64)
    picked = np.take_along_axis(scores, batch["input_ids"][:, 1:, None], 2)[..., 0]
    expected = (np.log(np.exp(scores).sum(axis=2)) - picked)[batch["attention_mask"][:, 1:] == 1].mean()
    assert job.result.after.loss == pytest.approx(expected, rel=1e-5)
    assert job.curves["validation/loss"][-1] == pytest.approx(expected, rel=1e-5)


def test_a_row_without_tokens_is_a_missing_value(bench):
    use(bench, tokenizer(WORDS))
    data = DATA | {"text": np.array([*DATA["text"][:-1], "  "])}

    with pytest.raises(InvalidSpec, match="row 24"):
        plan_of(bench, language_model(), data)
    plan = plan_of(bench, language_model(), data, missing="drop")
    np.testing.assert_equal(fed(plan.train), encoded(DATA["text"][:-1], by=tokenizer(WORDS), pad=0))


def test_a_model_with_a_string_input_takes_the_text_as_it_is(bench):
    coder = node("LabelEncoder", ["text"], ["id"], domain="ai.onnx.ml", keys_strings=["good"], values_int64s=[1])
    nodes, inputs = [coder, node("Gather", ["scores", "id"], ["logits"])], [value("text", ["N"], TensorProto.STRING)]
    stored = {"scores": np.array([[0.1, 0.7], [0.3, -0.2]], np.float32) / 3}
    model = model_of(nodes, inputs, {"logits": ["N", 2]}, stored, domains={"ai.onnx.ml": 2})

    assert plan_of(bench, model, DATA, head=None).spec.preprocess == {}
    with pytest.raises(InvalidSpec, match="takes the text as it is"):
        plan_of(bench, model, DATA, head=None, **text())


@pytest.mark.parametrize(
    ("data", "spec", "named"),
    [
        (PAIRS, {}, '"preprocess": {"text": {"kind": "text", "pair": "reply"}}'),
        (PAIRS, {"preprocess": {"text": {"kind": "text"}, "reply": {"kind": "text"}}}, "only one sequence"),
        (DATA, text("body"), "'body', which the dataset lacks"),
        (DATA, text(pair="body"), "'body', which the dataset lacks"),
        (DATA | {"id": np.arange(24)}, text("id"), "'id', which does not hold one text"),
        (DATA, text() | {"ignore": ["text"]}, "`ignore`"),
        (DATA, text(max_length=2), "no room for text"),
        (DATA, text() | {"inputs": {"input_ids": {"value": 1}}}, "Both `inputs` and the text"),
        (DATA | encoded(DATA["text"]), text(), "already has"),
    ],
)
def test_what_is_unclear_or_impossible_is_refused_by_name(bench, data, spec, named):
    with pytest.raises(InvalidSpec) as refusal:
        plan_of(bench, language_model(), data, **spec)
    assert named in refusal.value.detail


def test_another_models_tokenizer_is_refused_even_if_these_rows_fit(bench):
    with pytest.raises(InvalidSpec, match="'token_type_ids' values up to 1"):
        plan_of(bench, language_model(types=1), PAIRS, **text(pair="reply"))
    use(bench, tokenizer([*VOCABULARY, "unused"]))
    with pytest.raises(InvalidSpec, match="'input_ids' values up to 12, but the model takes only up to 11"):
        plan_of(bench, language_model(), DATA)


def test_without_the_package_the_error_gives_the_install_command(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InvalidInput, match=r"pip install '\.\[text\]'"):
        InspectTokenizer(bench.files[TOKENIZER]).run()
