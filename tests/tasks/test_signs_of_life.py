"""Long phases that report nothing must not be taken to hang."""

import pytest

from onnxfit.system import liveness
from onnxfit.tasks.train import fit
from onnxfit.tasks.train import result as checking
from onnxfit.training import trunk
from onnxfit.training.evaluation import scoring
from onnxfit.training.execution import engine
from tests import models


@pytest.mark.parametrize(("module", "phase"), [(checking, "evaluate_file"), (fit, "without_trunk"), (fit, "search")])
def test_a_silent_phase_ticks_as_it_goes(bench, monkeypatch, module, phase):
    ticks, run = [], getattr(module, phase)

    def counting(*arguments):
        before, result = liveness.ticks(), run(*arguments)
        ticks.append(liveness.ticks() - before)
        return result

    monkeypatch.setattr(module, phase, counting)
    monkeypatch.setattr(trunk, "LEAST_WORK_SAVED", 0)
    monkeypatch.setattr(scoring, "steps_to_join", lambda *_, **__: 1)
    monkeypatch.setattr(engine, "evaluate_module", lambda *_: scoring.Measurement({"loss": 1.0}, {}, None, None))
    bench.train(
        models.mlp((10, 96, 96, 1)), models.regression(1000), train=["W2"], epochs=2, optimizer={"kind": "adam"}
    )

    assert min(ticks) >= 4
