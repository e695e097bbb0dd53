"""Runs what each page shows, in order, in a folder with the files of `make demo`."""

import runpy
import shutil
import subprocess
import sys
from itertools import pairwise

import onnx
import pytest

from tests.end_to_end.manual.pages import PAGES, ROOT, blocks, name_of
from tests.planning.inputs import tiny
from tests.service import PROGRAM, Service, environment
from tests.text import tiny as text
from tests.transcripts.samples import write_recognisers

SLOW_PAGES = ("cli", "graphs", "onnxruntime-training", "python")
STRICT_SHELL = 'set -euo pipefail\ncurl() { command curl --silent --show-error --noproxy "*" --fail "$@"; }\n'


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        runpy.run_path(f"{ROOT}/examples/demo.py")["write_model_and_data"](folder)
        runpy.run_path(f"{ROOT}/examples/forecaster.py")["write_model_and_data"](folder)
        for example in ("clip_classifier", "denoiser"):
            runpy.run_path(f"{ROOT}/examples/{example}.py")["write_model_and_data"](folder, clips=18)
        runpy.run_path(f"{ROOT}/examples/voice_detector.py")["write_model_and_data"](folder, recordings=12)
    sys.modules.pop("_service")  # benchmarks/ has one too
    rows = (folder / "data.csv").read_text().splitlines(keepends=True)
    (folder / "data.csv").write_text("".join(rows[:801]))
    (folder / "prices.csv").write_text("Prices\n\nitem;price\ntea;1,250\n")
    onnx.save(tiny.language_model(), folder / "encoder.onnx")
    tiny.tokenizer().save(str(folder / "tokenizer.json"))
    reviews = "".join(f"{text},{label}\n" for text, label in zip(*tiny.reviews().values(), strict=True))
    (folder / "reviews.csv").write_text(f"text,label\n{reviews}", encoding="utf-8")
    write_text_jobs(folder)
    write_recognisers(folder)
    return folder


def write_text_jobs(folder):
    models = {"encoder": text.encoder(), "decoder": text.decoder(), "reranker": text.scorer(1)}
    for name, model in models.items():
        (folder / name).mkdir()
        onnx.save(model, folder / name / "model.onnx")
        text.tokenizer().save(str(folder / name / "tokenizer.json"))
    (folder / "decoder/chat_template.jinja").write_text(text.TEMPLATE)
    pairs = list(pairwise(text.WORDS))
    chats = [[{"role": "user", "content": one}, {"role": "assistant", "content": other}] for one, other in pairs]
    (folder / "chats.jsonl").write_bytes(text.jsonl({"messages": chat} for chat in chats))
    (folder / "pairs.csv").write_text("query,passage\n" + "".join(f"{one},{other}\n" for one, other in pairs))
    judged = "".join(f"{one},{other},1\n{one},no,0\n" for one, other in pairs)
    (folder / "judged.csv").write_text(f"query,passage,label\n{judged}")
    (folder / "train.conll").write_text("".join(f"{one} B-PER\n{other} O\nno O\n\n" for one, other in pairs))


@pytest.fixture(scope="module")
def own_service(tmp_path_factory):
    """Pages back it up, and leave jobs on it."""
    with Service(tmp_path_factory.mktemp("service")) as running:
        yield running


@pytest.fixture(scope="module")
def ids(own_service, samples):
    data = own_service.upload_dataset(samples / "data.csv")["id"]
    job, _ = own_service.train(samples / "model.onnx", data, epochs=2)
    return {"JOB": job["id"], "MODEL": job["spec"]["model_id"], "DATASET": data}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(each, id=name_of(each), marks=[pytest.mark.slow] if each.stem in SLOW_PAGES else [])
        for each in PAGES
        if blocks(each, "sh") + blocks(each, "python")
    ],
)
def test_page_runs(page, own_service, samples, ids, tmp_path):
    folder = shutil.copytree(samples, tmp_path / "work")
    (folder / "onnxfit-data").symlink_to(own_service.data_dir)
    (folder / "serve.log").symlink_to(own_service.log)
    variables = environment(url="" if page.name == "README.md" else own_service.url) | ids  # a URL spares each a start
    variables |= {"PATH": f"{PROGRAM.parent}:{variables['PATH']}", "XDG_CACHE_HOME": str(tmp_path / "cache")}

    for language, program, prelude in (("sh", "bash", STRICT_SHELL), ("python", sys.executable, "")):
        code = "".join(blocks(page, language)).replace("localhost:8000", f"localhost:{own_service.port}")
        done = subprocess.run(
            [program, "-c", prelude + code], cwd=folder, env=variables, capture_output=True, timeout=600
        )

        assert done.returncode == 0, done.stderr.decode()
