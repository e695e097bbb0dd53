"""What `compile: auto` decides, on a clock that only the steps and the compiler move."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.planning.planner import make_plan
from onnxfit.runtime.values import CPU
from onnxfit.training.compiling.forecast import StepProfile
from onnxfit.training.compiling.loading import CompiledStep
from onnxfit.training.execution import compile_policy
from onnxfit.training.execution.compile_policy import CompileState
from onnxfit.training.objective.module import build_module
from onnxfit.training.step.step import Step
from tests import models

EAGER, TRACING, COMPILING = 1e-3, 0.2, 12.0


class Machine:
    """A step's speed once compiled is `truly`, though the profile says `expected`."""

    def __init__(self, bench, monkeypatch, truly, expected):
        self.bench, self.truly, self.now, self.compiler_left = bench, truly, 0.0, None
        self.cache = CodeCache(bench.scratch(), 2**20)
        monkeypatch.setattr(compile_policy, "time", SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(compile_policy, "trace", self.trace)
        monkeypatch.setattr(compile_policy, "Compilation", self.compilation)
        monkeypatch.setattr(compile_policy.forecast, "compiling_seconds", lambda _: COMPILING)
        monkeypatch.setattr(StepProfile, "compiled_seconds", lambda *_: expected)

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
            job.run(SimpleNamespace(places=numbers, lengths=None), numbers, None)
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


def test_a_recurrent_layer_that_unrolls_counts_as_slow_to_trace_and_a_gpu_compiles_none(bench):
    def plan_with(**settings):
        nodes = [
            models.node("Transpose", ["X"], ["steps"], perm=[1, 0, 2]),
            models.node("RNN", ["steps", "W", "R"], ["", "last"], hidden_size=2, **settings),
            models.node("Squeeze", ["last", "axes"], ["output"]),
        ]
        stored = {"W": models.random(0, 1, 2, 3), "R": models.random(1, 1, 2, 2), "axes": np.array([0])}
        model = models.model_of(nodes, {"X": ["N", 200, 3]}, {"output": ["N", 2]}, stored)
        spec = bench.check(model, {"X": models.random(2, 8, 200, 3), "target": models.random(3, 8, 2)}).spec
        return make_plan(spec, bench.files, bench.scratch())

    plain, clipped = plan_with(), plan_with(clip=1.0)

    assert compile_policy.forecast.tracing_seconds(clipped) > 50 * compile_policy.forecast.tracing_seconds(plain)
    assert compile_policy.forecast.may_gain(plain, CPU)
    assert not compile_policy.forecast.may_gain(plain, torch.device("cuda"))


@pytest.mark.parametrize("when", ["loaded", "called"])
def test_a_compiled_step_that_fails_at_once_leaves_the_job_to_the_eager_one(bench, monkeypatch, when):
    def load(compilation):
        def step(flat):
            compilation.trace.graph(*flat)  # so the weights and the optimizer's state have changed
            raise AssertionError("wrong strides")

        if when == "loaded":
            raise OSError("wrong strides")
        return CompiledStep(step)

    monkeypatch.setattr(compile_policy.Compilation, "load", load)
    spec = {"epochs": 2, "optimizer": {"learning_rate": 0.01}}
    eager, job = (bench.train(models.mlp(), models.regression(), compile=mode, **spec) for mode in ("off", "on"))

    assert "wrong strides" in job.warnings["not_compiled"]
    assert not job.progress.compiled
    np.testing.assert_equal(models.initializers(job.model), models.initializers(eager.model))


def test_a_pause_during_the_profile_does_not_keep_a_long_job_eager(bench, monkeypatch):
    by_the_profile, pauses = StepProfile.compiled_seconds, [1.0]
    machine = Machine(bench, monkeypatch, truly=EAGER / 10, expected=None)

    def paused_once(*arguments):
        profile = StepProfile(*arguments)
        profile.in_libraries = pauses.pop() if pauses else 0
        return profile

    monkeypatch.setattr(StepProfile, "compiled_seconds", by_the_profile)
    monkeypatch.setattr(compile_policy, "StepProfile", paused_once)

    assert machine.job(300_000, cores=2) < 300_000 * EAGER / 4
