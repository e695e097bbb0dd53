"""Chats with SmolLM2's tokenizer and template, against TRL, on a small Llama that onnxruntime-genai exports."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from onnxfit.planning.planner import make_plan
from onnxfit.schemas.companions import COMPANIONS
from onnxfit.schemas.tasks import ReadDataset
from tests.decoders import logits_token_by_token
from tests.jobs import predict
from tests.service import environment

pytestmark = pytest.mark.slow

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [
    ("Where is my card?", "It is on its way."),
    ("Add 2 and 2.\n\nBe brief.", "4"),
    ("Traduis « thé », s'il te plaît 🍵", "tea 🍵"),
    ("Write code.", "def f():\n    return 1\n"),
    ("  Spaces around  ", "are kept, as are <b>tags</b>"),
]
SYSTEM = {"role": "system", "content": "You are a bank's clerk."}
QUICK = {"lora": {}, "optimizer": {"learning_rate": 0.01}, "epochs": 3, "batch_size": 4, "validation": None}


def turn(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


FORMS = {
    "messages": [
        *({"messages": turn(*pair)} for pair in PAIRS),
        {"messages": [SYSTEM, *turn(*PAIRS[0]), *turn(*PAIRS[1])]},
    ],
    "prompts as text": [{"prompt": f"Q: {question}\nA:", "completion": f" {answer}"} for question, answer in PAIRS],
    "prompts as messages": [
        {"prompt": [*turn(*earlier), turn(*pair)[0]], "completion": turn(*pair)[1:]}
        for earlier, pair in zip(PAIRS[::-1], PAIRS, strict=True)
    ],
}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    folder, tokenizer = tmp_path_factory.mktemp("llama"), AutoTokenizer.from_pretrained(REPOSITORY)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    others = {"num_hidden_layers": 2, "tie_word_embeddings": True, "initializer_range": 0.15, "pad_token_id": 2}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes, **others)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def export(pretrained, tmp_path_factory):
    def exported(precision):
        folder = tmp_path_factory.getbasetemp() / f"llama-{precision}"
        if not folder.exists():
            options = ["-i", pretrained, "-o", folder, "-p", precision, "-e", "cpu", "-c", folder / "cache"]
            subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *options], check=True)
        return folder

    return exported


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train(bench, folder, rows, **spec):
    bench.files |= {name: folder / each.path for name, each in COMPANIONS.items() if (folder / each.path).exists()}
    bench.read = lambda path: ReadDataset(path, path.name, bench.scratch()).run()
    return bench.train(folder / "model.onnx", write_lines(bench.scratch() / "chats.jsonl", rows), **QUICK | spec)


def trl_batch_and_loss(pretrained, rows, folder):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    tokenizer, has_turns = AutoTokenizer.from_pretrained(pretrained), "messages" in rows[0]
    if has_turns:  # TRL finds the answers only by these tags, which the published template lacks
        start = "'<|im_start|>' + message['role'] + '\n'"
        rest = "message['content'] + '<|im_end|>' + '\n'"
        tagged = "{% if message['role'] == 'assistant' %}{% generation %}R{% endgeneration %}{% else %}R{% endif %}"
        whole = "{{" + f"{start} + {rest}" + "}}"
        assert whole in tokenizer.chat_template
        parts = "{{" + start + "}}" + tagged.replace("R", "{{" + rest + "}}")
        tokenizer.chat_template = tokenizer.chat_template.replace(whole, parts)
    settings = SFTConfig(folder, use_cpu=True, bf16=False, assistant_only_loss=has_turns, report_to="none")
    data = Dataset.from_list(rows)
    trainer = SFTTrainer(str(pretrained), settings, train_dataset=data, eval_dataset=data, processing_class=tokenizer)
    return trainer.data_collator(list(trainer.eval_dataset)), trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("form", FORMS)
def test_the_tokens_the_labels_and_the_loss_are_trls(bench, pretrained, export, tmp_path, form):
    job = train(bench, export("fp32"), FORMS[form])
    theirs, loss = trl_batch_and_loss(pretrained, FORMS[form], tmp_path / "trl")

    examples = make_plan(job.spec, bench.files, bench.scratch()).train
    ours, is_real = examples.batch(examples.take(examples.rows)), theirs["attention_mask"].numpy() == 1
    np.testing.assert_array_equal(ours.inputs["attention_mask"], is_real)
    np.testing.assert_array_equal(ours.inputs["input_ids"][is_real], theirs["input_ids"].numpy()[is_real])
    np.testing.assert_array_equal(ours.targets[0][:, :-1], theirs["labels"][:, 1:])
    assert job.result.before.loss == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(("precision", "merge"), [("fp32", True), ("int4", True), ("int4", False)])
def test_the_retrained_file_generates_in_onnxruntime_genai(bench, export, tmp_path, precision, merge):
    import onnxruntime_genai as genai

    job = train(bench, export(precision), FORMS["prompts as text"], lora={"merge": merge}, epochs=40)
    assert job.result.after.loss < 0.5 * job.result.before.loss
    assert "weights_unreached" not in job.warnings
    folder = shutil.copytree(export(precision), tmp_path / "retrained", ignore=shutil.ignore_patterns("*.onnx*"))
    shutil.copyfile(job.path, folder / "model.onnx")

    model, answer = genai.Model(str(folder)), job.result.answers[0]
    tokenizer, settings = genai.Tokenizer(model), genai.GeneratorParams(model)
    prompt = tokenizer.encode(answer.prompt).tolist()
    settings.set_search_options(do_sample=False, max_length=len(prompt) + 4)
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    ids = generator.get_sequence(0).tolist()
    said = tokenizer.decode(ids[len(prompt) :]).strip()
    assert said
    assert answer.after.startswith(said)

    cache = {each.name: np.zeros((1, 2, 0, 16), np.float32) for each in job.model.graph.input}
    at_once = predict(job.model, cache | {"input_ids": [ids], "attention_mask": [[1] * len(ids)]}, "logits")[0]
    tolerance = 1e-3 if precision == "fp32" else 0.1  # 4-bit products round their inputs to 8 bits
    np.testing.assert_allclose(logits_token_by_token(job.path, ids, (1, 2, 0, 16)), at_once, atol=tolerance)


def test_the_example_tunes_a_decoder_and_prints_its_answers(service, export, tmp_path):
    rows = [{"messages": turn(f"What is {number} like?", ["even", "odd"][number % 2])} for number in range(40)]
    script, chats = Path(__file__).parents[3] / "examples/chat.py", write_lines(tmp_path / "chats.jsonl", rows)
    command = [sys.executable, script, chats, "--model", export("fp32"), "--epochs", "2", "--out", tmp_path]
    done = subprocess.run(command, env=environment(url=service.url), capture_output=True, text=True, timeout=600)

    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\nAfter: ") == 4
    assert (tmp_path / "model.onnx").exists()
