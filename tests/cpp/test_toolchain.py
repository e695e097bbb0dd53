"""Finding the C++ compiler, and calling it."""

import shlex
import shutil

import pytest

from onnxfit.cpp.toolchain import BuildFailed, build_library, compiler, load_library
from tests.toolchains import ODD, installed


@pytest.fixture
def odd(tmp_path):
    (folder := tmp_path / ODD).mkdir()
    (folder / "answer.h").write_text("#define ANSWER 42")
    (folder / "answer.cpp").write_text('#include <answer.h>\nextern "C" int answer() { return ANSWER; }')
    return folder


def answer(folder):
    return load_library(build_library([folder / "answer.cpp"], [f"-I{folder}"], folder), folder).answer()


@pytest.mark.parametrize("name", ["g++", "clang++"])
@pytest.mark.parametrize("form", ["path", "quoted", "with a launcher and a flag"])
def test_cxx_is_a_path_or_a_command_and_any_path_will_do(odd, monkeypatch, name, form):
    (program := odd / name).write_text(f'#!/bin/sh\nexec {shlex.quote(installed(name))} "$@"')
    program.chmod(0o755)
    quoted = shlex.quote(str(program))
    monkeypatch.setenv("CXX", {"path": str(program), "quoted": quoted}.get(form, f"env {quoted} -O1"))
    monkeypatch.setenv("TMPDIR", str(odd / "removed"))

    assert answer(odd) == 42


def test_clang_is_found_where_it_is_the_only_compiler(odd, monkeypatch):
    (odd / "clang++").symlink_to(installed("clang++"))
    (odd / "ld").symlink_to(shutil.which("ld"))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(odd))

    assert compiler() == [str(odd / "clang++")]
    assert answer(odd) == 42


@pytest.mark.parametrize("named", ["no-such-compiler", "it's missing"])
def test_a_missing_compiler_is_named_and_no_other_takes_its_place(monkeypatch, named):
    monkeypatch.setenv("CXX", named)

    with pytest.raises(BuildFailed, match=f"no C.. compiler was found; install {named},"):
        compiler()


def test_a_failure_starts_with_the_compilers_own_reason(odd):
    (odd / "answer.h").write_text("#warning harmless\n#include <absent.h>")

    with pytest.raises(BuildFailed, match=r"^the C\+\+ compiler failed: '?absent\.h"):
        answer(odd)
