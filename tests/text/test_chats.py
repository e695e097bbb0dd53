"""Chats and completions: which tokens a decoder reads, and which it learns."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

from onnxfit.errors import InvalidSpec
from tests.jobs import Job
from tests.text import tiny
from tests.text.tiny import TEMPLATE, VOCABULARY, decoder, first_batch, give, jsonl, plan_of

RATE = {"optimizer": {"learning_rate": 0.02}, "epochs": 1}


@pytest.fixture
def bench(bench):
    config = {"chat_template": TEMPLATE, "eos_token": "</s>"}
    give(bench, tokenizer=tiny.tokenizer(brackets=False).to_str(), tokenizer_config=config)
    return bench


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(contents)]


def shown(plan):
    """Each row's tokens, with a star before those that are learned."""
    batch, rows = first_batch(plan), []
    for ids, mask, following in zip(*batch.inputs.values(), batch.targets[0], strict=True):
        labels = np.r_[-100, following[:-1]]
        assert ((labels == ids) | (labels == -100)).all()
        rows.append(
            " ".join("*" * int(label >= 0) + VOCABULARY[id] for id, label in zip(ids[mask > 0], labels, strict=False))
        )
    return rows


CHAT = "<user> w1 w2 <assistant> *yes *</s> <user> w3 <assistant> *no *w4 *</s>"
LAST_ONLY = "<user> w1 w2 <assistant> yes </s> <user> w3 <assistant> *no *w4 *</s>"
MESSAGES = turns("w1 w2", "yes", "w3", "no w4")
FORMS = {
    "messages": ({"messages": MESSAGES}, CHAT),
    "beside other columns": ({"prompt": "w9", "id": "a", "label": 1, "messages": MESSAGES}, CHAT),
    "content in parts": (
        {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in MESSAGES]},
        CHAT,
    ),
    "ShareGPT": (
        {
            "conversations": [
                {"from": {"user": "human", "assistant": "gpt"}[each["role"]], "value": each["content"]}
                for each in MESSAGES
            ]
        },
        CHAT,
    ),
    "a weight of 0": ({"messages": [MESSAGES[0], MESSAGES[1] | {"weight": 0}, *MESSAGES[2:]]}, LAST_ONLY),
    "a prompt of messages": ({"prompt": MESSAGES[:3], "completion": MESSAGES[3:]}, LAST_ONLY),
    "a last question": ({"messages": MESSAGES[:3]}, "<user> w1 w2 <assistant> *yes *</s> <user> w3"),
    "text": ({"prompt": "w1 w2", "completion": " yes"}, "w1 w2 *yes *</s>"),
    "text with its end token": ({"prompt": "w1 ", "completion": "w2 w3</s>"}, "w1 *w2 *w3 *</s>"),
    "an answer within a word": ({"prompt": "w1 w2", "completion": "x w3"}, "w1 w2 *##x *w3 *</s>"),
}


@pytest.mark.parametrize("form", FORMS)
def test_only_the_answers_and_their_end_tokens_are_learned(bench, form):
    row, expected = FORMS[form]

    assert shown(plan_of(bench, decoder(), jsonl([row] * 2), **RATE)) == [expected] * 2


def test_messages_that_pandas_saved_as_csv_are_the_same(bench):
    table = pd.DataFrame({"messages": [MESSAGES] * 2}).to_csv(index=False).encode()

    assert shown(plan_of(bench, decoder(), table, **RATE)) == [CHAT] * 2


@pytest.mark.parametrize(
    ("table", "spec"),
    [
        (b"q,a\nw1,yes\nw1,yes\n", {"target": "a"}),
        (b"id,question,answer\nx,w1,yes\ny,w1,yes\n", {}),
        (jsonl([{"prompt": turns("w1"), "completion": "yes"}] * 2), {}),
    ],
)
def test_a_question_and_its_answer_are_two_turns(bench, table, spec):
    assert shown(plan_of(bench, decoder(), table, **spec, **RATE)) == ["<user> w1 <assistant> *yes *</s>"] * 2


@pytest.mark.parametrize(("answer", "token"), [(7, "7"), (2.5, "2.5"), ("2026-01-31", "2026-01-31"), (["a"], '["a"]')])
def test_an_answer_that_looks_like_something_else_is_text(bench, answer, token):
    give(bench, tokenizer=tiny.tokenizer(brackets=False).to_str().replace('"w9"', json.dumps(token)))

    plan = plan_of(bench, decoder(), jsonl([{"prompt": "w1 ", "completion": answer, "tools": None}] * 2), **RATE)

    assert shown(plan) == ["w1 *w9 *</s>"] * 2


def test_a_second_text_that_few_prompts_have_is_not_dropped(bench):
    rows = [{"instruction": word, "input": "w1 w2" if word == "w5" else "", "output": "yes"} for word in tiny.WORDS]

    with pytest.raises(InvalidSpec, match="'instruction', 'input'"):
        bench.check(decoder(), jsonl(rows))


def test_completions_that_run_into_their_prompts_are_warned_of(bench):
    checked = bench.check(decoder(), jsonl([{"prompt": "w1", "completion": "w2"}] * 2), **RATE)

    assert "no_separator" in [each.code for each in checked.warnings]


def test_a_prompt_with_several_answers_stays_on_one_side(bench):
    rows = [{"prompt": word, "completion": answer} for word in tiny.WORDS for answer in (" yes", " no", " w1")]

    plan = plan_of(bench, decoder(), jsonl(rows), validation={"fraction": 0.25})

    assert {at // 3 for at in plan.train.rows}.isdisjoint(plan.validation.rows // 3)


TEMPLATES = {
    "its own marks": (
        "{% for m in messages %}<{{ m.role }}> {% if m.role == 'user' %}{{ m.content }} {% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %} </s>{% endif %}{% endfor %}",
        "<user> w1 w2 <assistant> *yes </s> <user> w3 <assistant> *no *w4 </s>",
    ),
    "more in the last answer": (
        "{% for m in messages %}<{{ m.role }}> {% if loop.last and m.role == 'assistant' %}w9 {% endif %}"
        "{{ m.content }} </s>{% endfor %}{% if add_generation_prompt %}<assistant> {% endif %}",
        "<user> w1 w2 </s> <assistant> *yes *</s> <user> w3 </s> <assistant> *w9 *no *w4 *</s>",
    ),
    "more in the last question": (
        "{% for m in messages %}<{{ m.role }}> {% if m.role == 'user' and loop.revindex <= 2 %}w9 {% endif %}"
        "{{ m.content }} </s>{% endfor %}{% if add_generation_prompt %}<assistant> {% endif %}",
        "<user> w1 w2 </s> <assistant> *yes *</s> <user> w9 w3 </s> <assistant> *no *w4 *</s>",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_answers_are_found_however_the_template_writes_its_turns(bench, name):
    template, expected = TEMPLATES[name]
    give(bench, chat_template=template)

    assert shown(plan_of(bench, decoder(), jsonl([{"messages": MESSAGES}] * 2), **RATE)) == [expected] * 2


def test_tools_and_their_calls_reach_the_template(bench):
    said = "message.tool_calls[0].function.arguments.word if message.tool_calls else message.content"
    give(bench, chat_template="{{ tools[0].name if tools }} " + TEMPLATE.replace("message.content", said))
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"word": "w7"}'}}]}
    rows = [{"messages": [MESSAGES[0], call], "tools": [{"name": "w5"}]}, {"messages": MESSAGES}]

    assert shown(plan_of(bench, decoder(), jsonl(rows), **RATE)) == ["w5 <user> w1 w2 <assistant> *w7 *</s>", CHAT]


def questions(rows=40):
    generator = np.random.default_rng(0)
    prompts = [tiny.sentence(generator) for _ in range(rows)]
    return [{"prompt": each, "completion": " yes" if "w1" in each else " no w3"} for each in prompts]


def test_the_loss_is_torchs_on_the_answers_and_the_resolved_spec_repeats_the_job(bench):
    model, rows = decoder(), questions()
    job = bench.train(model, jsonl(rows), batch_size=7, **RATE)

    weights, losses = tiny.torch_weights(model), []
    for row in rows:
        ids = torch.tensor([tiny.IDS[word] for word in (row["prompt"] + row["completion"] + " </s>").split()])
        vectors, asked = weights["words"][ids], len(row["prompt"].split())
        logits = torch.tanh(vectors + vectors.cumsum(0) @ weights["mix"]) @ weights["out"]
        losses.append(F.cross_entropy(logits[asked - 1 : -1], ids[asked:], reduction="none"))
    assert job.result.before.loss == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)
    assert job.result.after.loss < job.result.before.loss
    again = bench.attempt(Job(bench.check(model, jsonl(rows), **job.spec.model_dump(mode="json")).spec, {}))
    assert again.path.read_bytes() == job.path.read_bytes()


def test_answers_that_are_cut_off_are_counted_and_named(bench):
    rows = [{"prompt": prompt, "completion": " yes no"} for prompt in ("w1", "w1 w2 w3", "w1 w2 w3 w4 w5", "w2")]
    entry = {"prompt": {"kind": "chat", "completion": "completion", "max_length": 5}}

    warnings = {each.code: each.detail for each in bench.check(decoder(), jsonl(rows), preprocess=entry).warnings}

    assert (
        "in 2 of 4 rows of 'completion': row 2, row 3. 1 of them have no answer left" in warnings["answers_truncated"]
    )
    with pytest.raises(InvalidSpec, match="cuts off every answer"):
        bench.check(decoder(), jsonl(rows[2:3] * 2), preprocess=entry)


def test_chats_with_no_answer_are_named(bench):
    rows = [{"messages": MESSAGES}, {"messages": MESSAGES[:1]}]

    warnings = {each.code: each.detail for each in bench.check(decoder(), jsonl(rows), **RATE).warnings}

    assert warnings["no_answer"].endswith(": row 2.")


@pytest.mark.parametrize(
    ("row", "code", "said"),
    [
        ({"messages": [{"content": "w1"}]}, "bad_messages", "row 2: message 1 has no `role`"),
        ({"messages": ["w1"]}, "bad_messages", "row 2: message 1 is not an object"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "bad_messages", "not text"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
            "chat_template_fails",
            "or the `tool_calls` of message 1",
        ),
        ({"messages": "w1 w2"}, "type_mismatch", "row 2: 'w1 w2' is not a list"),
        ({"messages": None, "other": 1}, "missing_values", "'messages', row 2"),
    ],
)
def test_a_bad_chat_is_refused_by_its_row(bench, row, code, said):
    with pytest.raises(InvalidSpec, match=said) as refusal:
        bench.check(decoder(), jsonl([{"messages": MESSAGES}, row, {"messages": MESSAGES}]))

    assert refusal.value.code == code


def test_messages_need_a_template(bench):
    give(bench, tokenizer_config={})

    with pytest.raises(InvalidSpec, match="no chat template"):
        bench.check(decoder(), jsonl([{"messages": MESSAGES}] * 2))


def test_a_model_that_sees_ahead_is_refused(bench):
    with pytest.raises(InvalidSpec) as refusal:
        bench.check(tiny.scorer(len(VOCABULARY), per_token=True), jsonl(questions()))

    assert refusal.value.code == "not_a_decoder"


def test_damaged_chats_are_trained_on_or_refused(bench):
    generator, junk = np.random.default_rng(0), [None, 1, 1.5, True, "", "w1", [], {}, [[]], [{"text": 1}], {"a": []}]
    model_id, refused = bench.model_id(decoder()), 0
    for _ in range(60):
        messages = json.loads(json.dumps(MESSAGES))
        field = generator.choice(["role", "content", "weight", "tool_calls", "from"])
        messages[generator.integers(4)][field] = junk[generator.integers(len(junk))]
        try:
            plan = plan_of(
                bench, decoder(), jsonl([{"messages": MESSAGES}, {"messages": messages}]), model_id=model_id, **RATE
            )
        except InvalidSpec:
            refused += 1
        else:
            assert shown(plan)[0] == CHAT
    assert 0 < refused < 60
