"""What `compile: auto` decides on a GPU, by a clock that only the steps and the compiler move."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.planning.planner import make_plan
from onnxfit.runtime.values import CPU
from onnxfit.training.execution import compile_policy
from onnxfit.training.execution.compile_policy import CompileState
from onnxfit.training.objective.module import build_module
from onnxfit.training.step.step import Step
from tests import models

EAGER, TRACING, COMPILING = 1e-3, 0.2, 12.0


class Machine:
    """A step's speed once compiled is `truly`, though the forecast says `expected`."""

    def __init__(self, bench, monkeypatch, truly, expected):
        self.bench, self.truly, self.now, self.compiler_left = bench, truly, 0.0, None
        self.cache = CodeCache(bench.scratch(), 2**20)
        monkeypatch.setattr(compile_policy, "time", SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(compile_policy, "trace", self.trace)
        monkeypatch.setattr(compile_policy, "Compilation", self.compilation)
        monkeypatch.setattr(compile_policy.forecast, "compiling_seconds", lambda _: COMPILING)
        monkeypatch.setattr(compile_policy.forecast, "compiled_seconds", lambda *_: expected)

    def trace(self, *_):
        self.now += TRACING
        return SimpleNamespace(key="step", seconds=TRACING)

    def compilation(self, trace, *_):
        def start():
            made.process, self.compiler_left = True, COMPILING

        def wait(seconds):
            self.now += min(seconds, max(self.compiler_left, 0))
            self.compiler_left -= seconds
            if self.compiler_left <= 0:
                self.cache.put("step", {})
            return self.compiler_left <= 0

        made = SimpleNamespace(trace=trace, process=None, start=start, wait=wait, stop=lambda: None)
        made.load = lambda: self.cache.has("step") or None
        return made

    def runner(self, seconds):
        def run(batches, steps, rates):
            self.now += seconds * len(steps)
            if self.compiler_left and self.compiler_left > 0 and self.cores > 1:
                self.compiler_left -= seconds * len(steps)

        return SimpleNamespace(run=run)

    def job(self, steps, cores):
        """Run a job and return its seconds. `states` then lists those that it was in between its runs."""
        spec = self.bench.check(
            models.mlp(), models.regression(320), compile="auto", epochs=steps // 10, validation=None
        ).spec
        plan = make_plan(spec, self.bench.files, self.bench.scratch())
        context = compile_policy.CompileContext(self.cache, self.bench.scratch(), cores)
        step = Step(plan, build_module(plan, CPU))
        job = compile_policy.CompilePolicy(plan, step, self.runner(EAGER), context, lambda *_: self.runner(self.truly))
        start, done, count, self.cores = self.now, 0, 1, cores
        self.states = [job.state]
        while done < steps:
            numbers = np.arange(done, min(done + count, steps))
            job.run(SimpleNamespace(rows_of_all=plan.length.rows_per_step), numbers, None)
            if job.state is not self.states[-1]:
                self.states.append(job.state)
            done, count = done + count, min(4 * count, 50)
        job.close()
        return self.now - start


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.parametrize("seconds", [0.1, 1, 10, 30, 300])
@pytest.mark.parametrize("share", [0.02, 0.5, 0.95, 1.5])
def test_it_is_within_a_tenth_of_the_better_choice(bench, monkeypatch, cores, seconds, share):
    machine, steps = Machine(bench, monkeypatch, share * EAGER, share * EAGER), int(seconds / EAGER)

    assert machine.job(steps, cores) <= 1.1 * min(seconds, TRACING + COMPILING + share * seconds)


@pytest.mark.parametrize("seconds", [0.1, 1, 30])
def test_it_takes_an_earlier_jobs_step_as_soon_as_that_pays(bench, monkeypatch, seconds):
    machine = Machine(bench, monkeypatch, 0.02 * EAGER, 0.1 * EAGER)
    machine.job(60_000, 2)

    assert machine.job(int(seconds / EAGER), 2) <= 1.1 * min(seconds, TRACING + 0.02 * seconds)


def test_it_goes_back_from_a_step_that_turns_out_slower_and_remembers(bench, monkeypatch):
    machine = Machine(bench, monkeypatch, 2 * EAGER, 0.1 * EAGER)

    assert 60 + TRACING < machine.job(60_000, 2) < 61
    assert machine.job(60_000, 2) == pytest.approx(60)


@pytest.mark.parametrize(
    ("steps", "truly", "expected", "after_deciding"),
    [
        pytest.param(100, 0.1, 0.1, [], id="too short to risk a trace"),
        pytest.param(60_000, 1.5, 1.5, ["EAGER"], id="no gain in sight"),
        pytest.param(60_000, 0.1, 0.1, ["COMPILING", "COMPARING", "COMPILED"], id="faster"),
        pytest.param(60_000, 2, 0.1, ["COMPILING", "COMPARING", "EAGER"], id="slower than expected"),
    ],
)
def test_the_states_that_a_job_goes_through(bench, monkeypatch, steps, truly, expected, after_deciding):
    machine = Machine(bench, monkeypatch, truly * EAGER, expected * EAGER)
    machine.job(steps, 2)

    assert machine.states == [CompileState[name] for name in ("WARMING_UP", "DECIDING", *after_deciding)]


def test_a_recurrent_layer_is_left_to_cudnn(bench):
    nodes = [
        models.node("Transpose", ["X"], ["steps"], perm=[1, 0, 2]),
        models.node("RNN", ["steps", "W", "R"], ["", "last"], hidden_size=2),
        models.node("Squeeze", ["last", "axes"], ["output"]),
    ]
    stored = {"W": models.random(0, 1, 2, 3), "R": models.random(1, 1, 2, 2), "axes": np.array([0])}
    recurrent = models.model_of(nodes, {"X": ["N", 200, 3]}, {"output": ["N", 2]}, stored)
    data = {"X": models.random(2, 8, 200, 3), "target": models.random(3, 8, 2)}
    specs = bench.check(recurrent, data).spec, bench.check(models.mlp(), models.regression()).spec

    gains = [compile_policy.forecast.may_gain(make_plan(spec, bench.files, bench.scratch())) for spec in specs]

    assert gains == [False, True]
