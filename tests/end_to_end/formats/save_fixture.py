"""Fills a data directory through a real service, and saves it with what the API answered, for test_fixtures.py.

    python tests/end_to_end/formats/save_fixture.py 0.2.0

Run it once for each release. A fixture of a release is never saved again: it stands for what users have stored.
"""

import argparse
import hashlib
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import onnx

ROOT = Path(__file__).resolve().parents[3]
sys.path.insert(0, str(ROOT))

from tests import models  # noqa: E402
from tests.data.images import pictures  # noqa: E402
from tests.planning.inputs import tiny  # noqa: E402
from tests.service import PROGRAM, Service, as_bytes, environment, expect  # noqa: E402

FIXTURES = Path(__file__).with_name("fixtures")
MOST_BYTES = 300_000
QUICK = {"optimizer": {"learning_rate": 0.05}, "epochs": 2}
LONG = {"optimizer": {"learning_rate": 0.001}, "batch_size": 10, "validation": {"fraction": 0.2, "every_epochs": 10}}
LONG |= {"keep_best": True, "back_off": True}  # whose state a checkpoint holds


def save(archive):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _hide_the_host_name(folder)
        keys = {"default": None, "team": _keys(folder, "create", "--project", "team", "--json")["key"]}
        revoked = _keys(folder, "create", "--project", "team", "--json")
        _keys(folder, "revoke", revoked["id"])
        settings = {"cache_dir": folder / "cache", "threads": 1, "checkpoint_seconds": 0.05}
        with Service(folder, **settings) as service:
            _fill_the_team(service.with_key(keys["team"]))
            jobs = _fill_and_kill(service, folder)
        shutil.rmtree(folder / "data" / "storage" / "scratch")  # or the next start would queue the killed job again
        _let_time_pass(folder, "UPDATE workers SET expires_at = 1")  # or the queued job would have no `waiting` yet
        with Service(folder, workers=0, **settings) as service:
            assert {role: service.get(f"/v1/jobs/{id}")["status"] for role, id in jobs.items()} == {
                "succeeded": "succeeded",
                "failed": "failed",
                "cancelled": "cancelled",
                "interrupted": "running",
                "queued": "queued",
            }
            answers = {name: _answers(service.with_key(key) if key else service) for name, key in keys.items()}
        record = {"keys": keys, "revoked_key": revoked["key"], "jobs": jobs, "answers": answers}
        (folder / "record.json").write_text(json.dumps(record))
        _let_time_pass(folder, "UPDATE jobs SET lease_expires_at = 1 WHERE status = 'running'")
        _pack(folder, archive)


def answer_to(service, path):
    """JSON as it is, and a download by its hash."""
    response = expect(service.http.get(path), 200)
    if path.endswith(("/file", "/model", "/tokenizer")):
        return hashlib.sha256(response.content).hexdigest()
    return response.json()


def _hide_the_host_name(folder):
    (folder / "sitecustomize.py").write_text("import socket\nsocket.gethostname = lambda: 'fixture-host'\n")
    os.environ["PYTHONPATH"] = str(folder)


def _keys(folder, *arguments):
    command = [PROGRAM, "keys", *arguments, "--data-dir", folder / "data"]
    printed = subprocess.run(command, env=environment(), check=True, capture_output=True).stdout
    return json.loads(printed) if "--json" in arguments else None


def _fill_the_team(service):
    parts = {"file": ("text.onnx", as_bytes(tiny.language_model())), "tokenizer": ("t.json", tiny.tokenizer().to_str())}
    model = expect(service.http.post("/v1/models", files=parts), 201).json()
    reviews = tiny.reviews()
    rows = (f"{text},{label},{row or ''}" for row, (text, label) in enumerate(zip(*reviews.values(), strict=True)))
    table = service.upload_dataset("\n".join(["text,label,stars", *rows]).encode(), "critiques né.csv")
    service.train(model["id"], table["id"], head={}, ignore=["stars"], **QUICK)
    images = service.upload_dataset(pictures.zipped(pictures.tinted(8)), "tints.zip")
    service.train(pictures.classifier(), images["id"], preprocess=pictures.UNIT, **QUICK)


def _fill_and_kill(service, folder):
    onnx.save(models.mlp(), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    parts = {
        part: (name, (folder / name).read_bytes()) for part, name in (("file", "m.onnx"), ("external_data", "m.data"))
    }
    ids = (
        expect(service.http.post("/v1/models", files=parts), 201).json()["id"],
        service.upload_dataset(models.regression())["id"],
    )
    old_rows = service.upload_dataset(models.regression(40, seed=1))["id"]
    service.train(*ids, validation={"folds": 2}, preserve={"dataset_id": old_rows, "weights": 0.01}, **QUICK)
    jobs = {
        "succeeded": service.train(*ids, **QUICK)[0]["id"],
        "failed": service.wait(service.submit(*ids, optimizer={"kind": "sgd", "learning_rate": 1e6}))["id"],
        "cancelled": _with_a_checkpoint(service, service.submit(*ids, epochs=100_000, **LONG)),
    }
    expect(service.http.post(f"/v1/jobs/{jobs['cancelled']}/cancel"), 200)
    service.wait(jobs["cancelled"])
    jobs["interrupted"] = _with_a_checkpoint(service, service.submit(*ids, epochs=250, **LONG))
    service.tasks()[0].suspend()
    jobs["queued"] = service.submit(*ids, **QUICK)
    service.kill()
    return jobs


def _with_a_checkpoint(service, id):
    def has_one(job):
        lines = service.get(f"/v1/jobs/{id}/logs")["items"]
        return sum("checkpoint was saved" in line["message"] for line in lines) > 1

    return service.wait(id, has_one)["id"]


def _answers(service):
    paths = []
    for kind in ("models", "datasets", "jobs"):
        paths.append(f"/v1/{kind}")
        for item in service.get(paths[-1])["items"]:
            views = {
                "models": ["/file", *["/tokenizer"] * bool(item.get("tokenizer_sha256"))],
                "datasets": ["/preview?rows=5"],
                "jobs": ["/curves", "/curves?per=step", "/logs", *["/model"] * bool(item.get("result"))],
            }
            paths += [f"/v1/{kind}/{item['id']}{view}" for view in ["", *views[kind]]]
    return {path: answer_to(service, path) for path in paths}


def _let_time_pass(folder, statement):
    """By hand, since the clock of a machine that opens the fixture may be behind this one's."""
    with closing(sqlite3.connect(folder / "data" / "onnxfit.db")) as database, database:
        database.execute(statement)


def _pack(folder, archive):
    def anonymous(entry):
        entry.uid = entry.gid = entry.mtime = 0
        entry.uname = entry.gname = ""
        return entry

    packed = folder / "fixture.tar.xz"
    with tarfile.open(packed, "w:xz") as tar:
        for name in ("record.json", "data"):
            tar.add(folder / name, name, filter=anonymous)
    # A very short host name turns up in any binary file by chance.
    private = [text for text in (str(folder), str(ROOT), sys.prefix, socket.gethostname()) if len(text) > 4]
    for file in (folder / "record.json", *(folder / "data").rglob("*")):
        if file.is_file() and (found := [text for text in private if text.encode() in file.read_bytes()]):
            sys.exit(f"{file.name} holds {found}, which must not be published.")
    if packed.stat().st_size > MOST_BYTES:
        sys.exit(
            f"The fixture has {packed.stat().st_size:,} bytes, more than {MOST_BYTES:,}. Try on a quieter machine."
        )
    archive.write_bytes(packed.read_bytes())
    print(f"Saved {archive}, {archive.stat().st_size:,} bytes.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="the release")
    parser.add_argument("--replace", action="store_true", help="overwrite a fixture that has not been released")
    options = parser.parse_args()
    target = FIXTURES / f"{options.name}.tar.xz"
    if target.exists() and not options.replace:
        parser.error(f"{target} exists. If it has not been released, add --replace.")
    save(target)
