"""onnxfit is not on PyPI, so advice to install it by name could fetch a stranger's package."""

import re
import sys
from pathlib import Path

import pytest

from onnxfit.errors import InvalidInput
from onnxfit.settings import Settings
from onnxfit.store import Store

ROOT = Path(__file__).parents[2]
FOLDERS = (".ci", "benchmarks", "docker", "docs", "examples", "service", "tests")
NOT_TEXT = (".pyc", ".png", ".xz", ".onnx", ".npz")
INSTALLER = r"\b(?:(?:pip3?|pipx|uv tool)\s+install|(?:uv|poetry|pdm)\s+add|uvx)"
BY_NAME = re.compile(rf"""{INSTALLER}(?:\s+-[\w-]+)*\s+["'\\]*onnxfit(?![\w/-])|\bonnxfit\[[a-z]""")


def test_no_message_or_page_installs_onnxfit_by_name():
    files = [*ROOT.glob("*.md"), ROOT / "Makefile", *(path for name in FOLDERS for path in (ROOT / name).rglob("*"))]
    texts = [path for path in files if path.is_file() and path.suffix not in NOT_TEXT and path != Path(__file__)]

    assert ROOT / "service" / "onnxfit" / "settings.py" in texts
    assert all(map(BY_NAME.search, ["pip\n install -U 'onnxfit>=0.1'", "uv add onnxfit", "It needs onnxfit[text]."]))
    assert [path for path in texts if BY_NAME.search(path.read_text(errors="replace"))] == []


@pytest.mark.parametrize(
    ("module", "setting", "extra"),
    [
        ("psycopg", {"database_url": "postgresql://127.0.0.1/onnxfit"}, "postgres"),
        ("s3fs", {"storage_url": "s3://onnxfit"}, "s3"),
    ],
)
def test_missing_driver_is_installed_from_the_clone(module, setting, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    places = {"data_dir": tmp_path, "database_url": None, "storage_url": None} | setting

    with pytest.raises(InvalidInput, match=re.escape(f"pip install '.[{extra}]'")):
        Store(Settings(**places))
