import json
import socket

import pytest
from typer.testing import CliRunner

from onnxfit.cli.commands import app
from tests.service import expect, refusal


@pytest.fixture
def keys(public):
    def run(*arguments):
        variables = {"ONNXFIT_DATABASE_URL": None, "ONNXFIT_STORAGE_URL": None, "COLUMNS": "120"}
        return CliRunner().invoke(app, ["keys", *arguments, "--data-dir", str(public.data_dir)], env=variables)

    return run


def test_service_says_how_to_make_a_key(public):
    answer = public.http.get("/v1/jobs")

    assert "onnxfit keys create" in refusal(answer, 401)["detail"]
    assert answer.headers["www-authenticate"] == "Bearer"
    assert "onnxfit keys create" in public.log.read_text()


def test_key_works_under_any_host_name_until_it_is_revoked(public, keys):
    secret = keys("create", "--project", "rotating").stdout.strip()
    headers = {"Authorization": f"Bearer {secret}", "Host": "trainer.example"}
    expect(public.http.get("/v1/jobs", headers=headers), 200)

    [listed] = json.loads(keys("list", "--project", "rotating", "--json").stdout)
    assert keys("revoke", listed["id"]).exit_code == 0

    assert refusal(public.http.get("/v1/jobs", headers=headers), 401)["code"] == "invalid_key"
    assert json.loads(keys("list", "--project", "rotating", "--json").stdout)[0]["revoked_at"]


def test_secret_is_kept_nowhere(public, keys):
    made = json.loads(keys("create", "--name", "[bold]nightly :rocket:", "--json").stdout)
    expect(public.http.delete("/v1/jobs/job_0", headers={"Authorization": f"Bearer {made['key']}"}), 404)

    listing = keys("list").stdout
    assert made["id"] in listing
    assert "[bold]nightly :rocket:" in listing
    kept = [file.read_bytes() for file in [public.log, *public.data_dir.glob("onnxfit.db*")]]
    assert any(made["id"].encode() in each for each in kept)
    assert not any(made["key"][8:-4].encode() in each for each in [*kept, listing.encode()])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["create", "--project", "Two Words"], "cannot name a project"),
        (["create", "--project", ""], "cannot name a project"),
        (["create", "--name", "red\x1b[31m"], "printable"),
        (["revoke", "key_0"], "There is no key"),
        (["revoke", "onnxfit_0123"], "Give its id"),
    ],
)
def test_mistake_gets_one_message(keys, arguments, cause):
    result = keys(*arguments)

    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_upload_without_a_key_is_refused_before_its_body(public):
    head = b"POST /v1/models HTTP/1.1\r\nHost: trainer.example\r\nContent-Length: 1000000000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", public.port), timeout=60) as connection:
        connection.sendall(head)
        assert connection.recv(12) == b"HTTP/1.1 401"
