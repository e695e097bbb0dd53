import json
import re
import signal
import socket
import subprocess
import sys

from tests import models


def test_job_is_watched_listed_shown_downloaded_and_deleted(shell, service):
    id = service.submit(models.mlp(), models.regression(), epochs=2, name="[red]\x1b[2J")

    watched, _ = shell.run("watch", id)
    listed, _ = shell.run("list", "--status", "succeeded", "--limit", "1")
    shown, _ = shell.run("show", id)
    shell.run("download", id, "-o", "got.onnx")

    job = service.get(f"/v1/jobs/{id}")
    before, after = (f"{job['result'][each]['loss']:.4g}" for each in ("before", "after"))
    assert all(re.search(rf"\nloss +{before} +{after}\n", each) for each in (watched, shown))
    assert re.search(rf"\n{id} .* succeeded +loss {before} to {after} +\[red\]\\x1b\[2J\n", listed)
    assert json.loads(shell.run("show", id, "--json")[0]) == job
    assert json.loads(shell.run("list", "models", "--json")[0])["items"][0]["id"] == job["result"]["model_id"]
    assert (shell.folder / "got.onnx").read_bytes() == service.http.get(f"/v1/jobs/{id}/model").content
    shell.run("delete", id)
    assert json.loads(shell.run("show", id, "--json", code=2)[0])["error"]["code"] == "not_found"


def test_ctrl_c_in_watch_leaves_the_job_and_cancel_stops_it(shell, service):
    id = service.submit(models.mlp(), models.regression(), epochs=10**6, optimizer={"learning_rate": 0.01})
    try:
        service.wait(id, until=lambda job: job["progress"]["step"])
        with shell.start("watch", id) as watching:
            watching.stdout.readline()
            watching.send_signal(signal.SIGINT)
            _, err = watching.communicate()
        assert (watching.returncode, service.get(f"/v1/jobs/{id}")["status"]) == (130, "running")
        assert f"The job goes on. `onnxfit watch {id}`" in err
    finally:
        out, _ = shell.run("cancel", id)

    assert f"--resume-from {id}" in out
    assert "was cancelled" in shell.run("watch", id, code=1)[1]


def test_service_that_is_away_or_refuses_the_key_gives_exit_code_4(shell):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        assert shell.run("list", "--url", url, code=4)[1].startswith(f"onnxfit: No answer from {url}")

    shell.variables["ONNXFIT_KEY"] = "onnxfit_0000"
    assert "The key is not known" in shell.run("list", code=4)[1]


def test_help_loads_neither_the_client_nor_the_service():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "onnxfit", "--help"], capture_output=True, text=True
    )

    assert "onnxfit train model.onnx data.csv" in done.stdout
    assert not re.search(r"\| +(pydantic|httpx|numpy|sqlalchemy|fastapi|torch|onnx)$", done.stderr, re.MULTILINE)
