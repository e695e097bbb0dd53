"""`fit` and `Client.local`, which need no server."""

import os
import subprocess
import sys

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

import onnxfit
from tests.service import environment, eventually, is_gone


@pytest.fixture
def variables(tmp_path, pytestconfig):
    (tmp_path / "tmp").mkdir()
    places = {"TMPDIR": tmp_path / "tmp", "XDG_CACHE_HOME": tmp_path / "cache", "PYTHONPATH": pytestconfig.rootpath}
    team = {"database_url": f"sqlite:///{tmp_path / 'team.db'}", "require_keys": "true", "key": "onnxfit_0000"}
    return environment(**team) | {name: str(path) for name, path in places.items()}


def left_in(folder):
    return list(folder.glob("onnxfit-*"))


@pytest.mark.slow
def test_fit_in_a_notebook_shows_a_bar_and_then_the_result_with_its_plot(tmp_path, variables):
    cells = [
        "import onnxfit, psutil; from tests import models",
        "fitted = onnxfit.fit(models.mlp(), models.regression(), epochs=3, compile='off'); fitted",
        "fitted.plot",
        "len(fitted.model.graph.node), psutil.Process().children()",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in cells])
    updates = []
    runner = NotebookClient(notebook, timeout=300)
    runner._update_display_id = lambda _, message: updates.append(message["content"]["data"]["text/html"])

    runner.execute(env=variables)

    _, summary, plot, rest = (cell.outputs[-1]["data"] if cell.outputs else None for cell in notebook.cells)
    assert any(each.startswith("<progress") for each in updates)
    assert [each for cell in notebook.cells for each in cell.outputs if each.output_type == "stream"] == []
    assert summary["text/html"].startswith("<p>On the cross-validation rows: loss ")
    assert plot["image/svg+xml"].startswith("<svg")
    assert rest["text/plain"] == "(9, [])"
    assert not (tmp_path / "team.db").exists()


@pytest.mark.slow
def test_local_service_opens_no_port_and_ends_with_a_killed_program(tmp_path, variables):
    (script := tmp_path / "script.py").write_text(
        "import onnxfit\n"
        "from tests import models\n"
        "client = onnxfit.Client.local()\n"
        "try: client.fit(models.mlp(), models.regression(), device='cuda:99')\n"
        "except onnxfit.InvalidInput as refusal: print(refusal.code)\n"
        "job = client.submit(models.mlp(), models.regression(), epochs=10**6, compile='off')\n"
        "print(next(each.name for each in client.events(job) if each.name == 'epoch'), flush=True)\n"
        "client.wait(job)\n"
    )
    with psutil.Popen([sys.executable, script], env=variables, stdout=subprocess.PIPE) as program:
        try:
            assert program.stdout.readline() == b"no_suitable_worker\n"  # no other could ever join
            assert program.stdout.readline() == b"epoch\n"
            family = program.children(recursive=True)
            assert program.children()[0].net_connections("inet") == []
            assert {each.stat().st_mode & 0o777 for each in left_in(tmp_path / "tmp")} == {0o700}
        finally:
            program.kill()

    eventually(lambda: all(map(is_gone, family)))
    assert list((tmp_path / "tmp").iterdir()) == []


def test_local_service_that_cannot_start_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", environment(threads="many") | {"XDG_CACHE_HOME": str(tmp_path)})

    with onnxfit.Client.local() as client, pytest.raises(onnxfit.Unavailable, match="stopped: ONNXFIT_THREADS"):
        list(client.jobs())


def test_service_ends_and_leaves_nothing_if_its_program_dies_before_opening_it(tmp_path, variables):
    script = "from onnxfit.client.local import LocalService; kept = LocalService('datasets'); input('\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", script], env=variables, **pipes) as program:
        program.stdout.readline()
        (service,) = program.children()
        assert left_in(tmp_path / "tmp")
        program.kill()

    eventually(lambda: is_gone(service))
    assert list((tmp_path / "tmp").iterdir()) == []
