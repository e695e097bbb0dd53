"""A job on chats shows a few held-out prompts, with the answers that plain torch gives before and after it."""

import numpy as np
import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

from onnxfit.graph.files import open_model
from onnxfit.runtime.generation import GreedyDecoder
from onnxfit.schemas.companions import TOKENIZER
from tests.decoders import FORMS, POSITIONS, decoder, padded_rows, torch_answer, weights
from tests.models import initializers

WORDS = ["<eos>", "<unk>", "yes", "no", "\0", *(f"w{number}" for number in range(19))]
SPEC = {"optimizer": {"learning_rate": 0.02}, "epochs": 20, "validation": {"fraction": 0.1}, "compile": "off"}


@pytest.fixture
def prompts(bench):
    tokenizer = Tokenizer(WordLevel({word: id for id, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[:2])
    bench.files[TOKENIZER] = bench.scratch() / "tokenizer.json"
    tokenizer.save(str(bench.files[TOKENIZER]))
    generator = np.random.default_rng(0)
    asked = [" ".join(generator.choice(WORDS[5:], generator.integers(3, 7))) for _ in range(120)]
    return {"prompt": np.array(asked), "completion": np.array([f" {answer_to(each)}" for each in asked])}


def answer_to(prompt):
    return "yes" if prompt.endswith(tuple("13579")) else "no no"


def as_shown(stored, prompt):
    ids = torch_answer(stored, [WORDS.index(word) for word in prompt.split()], 32, end=0)
    text = " ".join(WORDS[id] for id in ids if id).replace("\0", r"\x00")
    return text if 0 in ids else f"{text}…"


@pytest.mark.parametrize("form", FORMS)
def test_the_answers_are_those_of_plain_torch(bench, prompts, form):
    job = bench.train(decoder(form), prompts, **SPEC)

    assert len({answer.prompt for answer in job.result.answers}) == 4
    for answer in job.result.answers:
        assert answer.prompt in prompts["prompt"]
        assert answer.reference == answer_to(answer.prompt)
        assert answer.before == as_shown(weights(), answer.prompt)
        assert answer.after == as_shown(initializers(job.model), answer.prompt)


@pytest.mark.parametrize("form", FORMS)
def test_prompts_of_unlike_lengths_are_continued_together_up_to_the_last_position(bench, form):
    model, prompts = open_model(bench.inspect(decoder(form)).path), [[3, 1], [4, 1, 5, 9, 2], [6] * 35]
    generator = GreedyDecoder(model, "logits", {})

    assert generator.has_a_cache == (form != "no cache")
    wanted = [torch_answer(weights(), prompt, min(7, POSITIONS - len(prompt))) for prompt in prompts]
    assert generator.continued(prompts, stops=(), most=7) == wanted


def test_a_model_that_cannot_generate_is_still_returned(bench, prompts):
    model = decoder()
    next(each for each in model.graph.node if "present.0.key" in each.output).output[1] = "keys"
    model.graph.node.add(op_type="Flatten", input=["keys"], output=["present.0.key"])  # it no longer fits its input
    model.graph.output[1].type.tensor_type.ClearField("shape")
    job = bench.train(model, prompts, **SPEC)

    assert job.result.improved
    assert job.result.answers is None


def test_a_job_on_arrays_has_no_answers(bench):
    assert bench.train(decoder(), padded_rows(), **SPEC | {"epochs": 1}).result.answers is None
