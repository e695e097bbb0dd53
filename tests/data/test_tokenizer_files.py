"""A tokenizer's way through the service."""

import hashlib
import json
import subprocess
import sys

import pytest

from tests.jobs import predict
from tests.planning.inputs.tiny import VOCABULARY, encoded, language_model, reviews, tokenizer
from tests.service import Service, as_bytes, environment, eventually, expect, refusal

MODEL, DATA = ("model.onnx", as_bytes(language_model())), reviews()
SAVED = tokenizer().to_str().encode()
SPEC = {"head": {}, "optimizer": {"learning_rate": 0.1}, "epochs": 10, "compile": "off"}


def table(data):
    rows = zip(data["text"], data["label"], strict=True)
    return "".join(f"{text},{label}\n" for text, label in [("text", "label"), *rows]).encode()


def test_one_request_trains_on_a_table_of_text_and_the_result_inherits_the_tokenizer(service):
    saved = tokenizer([*VOCABULARY[:-1], "only-here"]).to_str().encode()
    parts = {"model": MODEL, "tokenizer": ("tokenizer.json", saved), "dataset": ("reviews.csv", table(DATA))}
    posted = expect(service.http.post("/v1/jobs", files=parts, data={"spec": json.dumps(SPEC)}), 202)
    job = service.wait(posted.json()["id"])
    assert job["status"] == "succeeded", job["error"]
    parent, child = job["spec"]["model_id"], job["result"]["model_id"]

    chosen = predict(service.download(job["id"]), encoded(DATA["text"]), "logits").argmax(axis=1)
    assert [job["spec"]["classes"][each] for each in chosen] == DATA["label"].tolist()
    expect(service.http.get(f"/v1/jobs/{job['id']}/graphs/step.txt"), 200)

    expect(service.http.delete(f"/v1/models/{parent}"), 204)
    sha256 = service.get(f"/v1/models/{child}")["tokenizer_sha256"]
    assert sha256 == hashlib.sha256(saved).hexdigest()
    assert expect(service.http.get(f"/v1/models/{child}/tokenizer"), 200).content == saved
    again, _ = service.train(child, DATA, epochs=1, optimizer={"learning_rate": 0.01})
    assert again["result"]["before"]["loss"] == pytest.approx(job["result"]["after"]["loss"])

    for id in (child, again["result"]["model_id"]):
        assert sha256 in {path.name.partition("-")[0] for path in service.stored_files()}
        expect(service.http.delete(f"/v1/models/{id}"), 204)
    assert sha256 not in {path.name.partition("-")[0] for path in service.stored_files()}


def test_a_job_holds_its_tokens_until_it_ends_and_survives_their_damage(tmp_path):
    parts = {"model": MODEL, "tokenizer": ("tokenizer.json", SAVED), "dataset": ("reviews.csv", table(DATA))}
    with Service(tmp_path, workers=0) as service:
        posted = [service.http.post("/v1/jobs", files=parts, data={"spec": json.dumps(SPEC)}) for _ in range(2)]
        cancelled, kept = (expect(each, 202).json()["id"] for each in posted)
        expect(service.http.post(f"/v1/jobs/{cancelled}/cancel"), 200)
        (tokens,) = [path for path in service.stored_files() if b"longest_uncut" in path.read_bytes()]
    tokens.chmod(0o600)
    tokens.write_bytes(bytes(tokens.stat().st_size))

    with Service(tmp_path) as service:
        assert service.wait(kept)["status"] == "succeeded"
        eventually(lambda: not tokens.exists())


def test_the_tokens_of_queued_jobs_fill_no_quota(tmp_path):
    with Service(tmp_path, workers=0, project_storage=100_000) as service:
        parts = {"file": MODEL, "tokenizer": ("tokenizer.json", SAVED)}
        ids = {
            "model_id": expect(service.http.post("/v1/models", files=parts), 201).json()["id"],
            "dataset_id": service.upload_dataset(DATA)["id"],
        }

        for _ in range(12):
            expect(service.http.post("/v1/jobs", json=SPEC | ids), 202)

        (tokens,) = [path for path in service.stored_files() if b"longest_uncut" in path.read_bytes()]
        assert 12 * tokens.stat().st_size > 100_000


def test_an_uploaded_tokenizer_comes_back_as_it_was_sent(service):
    parts = {"file": MODEL, "tokenizer": ("tokenizer.json", SAVED)}
    model = expect(service.http.post("/v1/models", files=parts), 201).json()

    assert expect(service.http.get(f"/v1/models/{model['id']}/tokenizer"), 200).content == SAVED


def test_text_for_a_model_without_a_tokenizer_is_refused_with_the_remedy(service):
    model = service.upload_model(language_model())

    assert model["tokenizer_sha256"] is None
    refusal(service.http.get(f"/v1/models/{model['id']}/tokenizer"), 404)
    assert "-F tokenizer=@tokenizer.json" in refusal(service.post_job(model["id"], DATA, head={}))["detail"]


def test_a_file_that_is_no_tokenizer_or_has_no_model_is_refused(service):
    parts = {"file": MODEL, "tokenizer": ("vocab.txt", b"the\nfilm\n")}
    assert refusal(service.http.post("/v1/models", files=parts))["code"] == "invalid_tokenizer"
    alone = service.http.post("/v1/jobs", files={"tokenizer": ("tokenizer.json", SAVED)})
    assert "'tokenizer' needs the part 'model'" in refusal(alone)["detail"]


@pytest.mark.slow
def test_the_example_makes_minilm_a_classifier(service, pytestconfig, tmp_path):
    (path := tmp_path / "reviews.csv").write_bytes(table(reviews(60)))
    script = pytestconfig.rootpath / "examples" / "text_classifier.py"
    command = [sys.executable, script, path, "--epochs", "10", "--compile", "off", "--out", tmp_path]
    variables = environment(url=service.url) | {"no_proxy": "127.0.0.1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)

    assert done.returncode == 0, done.stderr
    assert "Validation accuracy  1.0000" in done.stdout
    assert (tmp_path / "classifier.onnx").exists()
