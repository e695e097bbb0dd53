"""The package as users install it, away from the checkout. Only its dependencies are borrowed from this environment."""

import ast
import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import numpy as np
import onnx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests import models
from tests.service import environment

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "service" / "onnxfit"
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
IN_EXTRAS = {"tokenizers": "text", "psycopg": "postgres", "s3fs": "s3", "fsspec": "s3", "botocore": "s3", "ray": "ray"}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What git would keep of the checkout as it is now."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "service", "alembic"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    author = ["-c", "user.name=onnxfit", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "All"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_package_is_whole_and_retrains_a_model(way, repository, tmp_path):
    venv.create(prefix := tmp_path / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # its own .pth files are not followed
    pip = [prefix / "bin" / "python", "-m", "pip"]
    source = f"git+{repository.as_uri()}"
    if way == "wheel":
        run(*pip, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository)
        (source,) = tmp_path.glob("*.whl")
    run(*pip, "install", *OFFLINE, "--ignore-installed", "--no-compile", source)
    onnx.save(models.mlp(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **models.regression())

    train = [prefix / "bin" / "onnxfit", "train", "model.onnx", "data.npz", "-o", "better.onnx", "--json"]
    job = json.loads(run(*train, cwd=tmp_path, env=environment() | {"XDG_CACHE_HOME": str(tmp_path / "cache")}))

    assert job["result"]["after"]["loss"] < job["result"]["before"]["loss"] / 2
    assert onnx.load(tmp_path / "better.onnx").graph.node == models.mlp().graph.node
    assert run(pip[0], "-c", "import onnxfit; print(onnxfit.__file__)", cwd=tmp_path).startswith(str(packages))
    expected = files_in(SOURCE) | {"migrations" / each for each in files_in(ROOT / "alembic")}
    assert files_in(packages / "onnxfit") == expected
    assert {Path("py.typed"), Path("api/dashboard/static/index.html")} <= expected
    (metadata,) = packages.glob("onnxfit-*.dist-info")
    assert "License-Expression: Apache-2.0" in (metadata / "METADATA").read_text()
    assert (metadata / "licenses" / "LICENSE").exists()


def files_in(folder):
    return {each.relative_to(folder) for each in folder.rglob("*") if each.is_file() and each.suffix != ".pyc"}


def test_source_imports_only_what_a_plain_install_or_an_extra_brings():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    plain, providers, lacking = brought_by(project["dependencies"]), packages_distributions(), set()
    for path in SOURCE.rglob("*.py"):
        for name in imported_by(path) - {"onnxfit", *sys.stdlib_module_names}:
            extra = brought_by(project["optional-dependencies"].get(IN_EXTRAS.get(name), []))
            if not {canonicalize_name(each) for each in providers.get(name, ())} & (plain | extra):
                lacking.add((path.name, name))

    assert lacking == set()


def imported_by(path):
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            found.update([node.module] if isinstance(node, ast.ImportFrom) else (each.name for each in node.names))
    return {name.partition(".")[0] for name in found}


def brought_by(requirements):
    found, waiting = set(), list(requirements)
    while waiting:
        each = Requirement(waiting.pop())
        if (name := canonicalize_name(each.name)) not in found and (not each.marker or each.marker.evaluate()):
            found.add(name)
            waiting += requires(name) or []
    return found
