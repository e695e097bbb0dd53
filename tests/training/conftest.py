import pytest

from onnxfit.training import engine
from onnxfit.training.compiler import Compilation


@pytest.fixture(params=["eager", "traced", pytest.param("compiled", marks=pytest.mark.slow)])
def mode(request, monkeypatch):
    """The `compile` field for each way to run a step.

    `traced` runs the very graph that would be compiled, in torch's interpreter, since compiling takes many seconds.
    """

    class Interpreted(Compilation):
        def load(self):
            return lambda arguments: list(self.trace.graph(*arguments))

    if request.param == "traced":
        monkeypatch.setattr(engine, "Compilation", Interpreted)
    return "off" if request.param == "eager" else "on"
