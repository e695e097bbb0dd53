import platform

import pytest

from onnxfit.cpp.tape import FLAGS, SOURCE
from onnxfit.cpp.toolchain import build_library, load_library
from onnxfit.runtime.tape.player import Player
from tests.toolchains import ODD, using

ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these instructions are those of x86")
BUILDS = [
    pytest.param((None, ["-march=native"]), id="usual", marks=ON_X86),
    pytest.param((None, []), id="generic", marks=pytest.mark.slow),
    pytest.param((None, ["-mavx2", "-mfma"]), id="avx2", marks=[pytest.mark.slow, ON_X86]),
    pytest.param(("clang++", ["-march=native"]), id="clang++", marks=[pytest.mark.slow, ON_X86]),
]


@pytest.fixture(scope="session", params=BUILDS)
def player(request, tmp_path_factory):
    """The library for each width of vector and each compiler, built where the path has odd characters."""
    compiler, instructions = request.param
    (scratch := tmp_path_factory.mktemp("player") / ODD).mkdir()
    with using(compiler):
        return Player(load_library(build_library([SOURCE], [*FLAGS, *instructions], scratch), scratch))
