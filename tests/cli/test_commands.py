import subprocess
import sys
from pathlib import Path

import pytest

from onnxfit.settings import Settings
from tests import models
from tests.service import PROGRAM, environment


def run(folder, *arguments, **settings):
    command = [PROGRAM, *arguments]
    return subprocess.run(command, cwd=folder, env=environment(**settings), capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("arguments", "settings", "named"),
    [
        (["serve"], {"storage_url": "gs://bucket"}, "ONNXFIT_STORAGE_URL"),
        (["serve"], {"database_url": "mysql://127.0.0.1/onnxfit"}, "ONNXFIT_DATABASE_URL"),
        (["serve"], {"lease_seconds": "soon"}, "ONNXFIT_LEASE_SECONDS"),
        (["worker", "--device", "gpu"], {}, "--device"),
    ],
)
def test_bad_setting_is_named_without_a_traceback(tmp_path, arguments, settings, named):
    result = run(tmp_path, *arguments, **settings)

    assert result.returncode == 2
    assert result.stderr.startswith(f"onnxfit: {named}")


def test_service_listens_on_loopback_only(service):
    listening = [each.laddr for each in service.process.net_connections() if each.status == "LISTEN"]

    assert listening == [("127.0.0.1", service.port)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the loaded libraries from /proc")
def test_torch_is_preloaded_in_the_forkserver_and_never_loaded_in_the_service(service):
    def libraries(process):
        return Path(f"/proc/{process.pid}/maps").read_text()

    service.train(models.mlp(), models.regression(), epochs=1)

    (forkserver,) = [child for child in service.process.children() if "onnxfit.processes" in child.cmdline()]
    assert "libtorch" in libraries(forkserver)
    assert "The forkserver" not in service.log.read_text()
    assert not any(name in libraries(service.process) for name in ("libtorch", "onnx_cpp2py", "onnxruntime_pybind"))


@pytest.mark.parametrize("url", ["/srv/my files", "file:///srv/my%20files"])
def test_storage_is_a_path_or_a_file_url(url):
    assert Settings(storage_url=url).storage_folder == Path("/srv/my files")
