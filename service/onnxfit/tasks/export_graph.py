"""Writes one of a job's graphs, from its spec and its input files."""

from dataclasses import replace
from pathlib import Path

import torch

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.export.loss import loss_graph
from onnxfit.export.refusal import NotExportable
from onnxfit.export.step_views import TracedStep, tape_listing
from onnxfit.export.update import penalty_graph, update_graph
from onnxfit.planning.plan import Plan
from onnxfit.planning.planner import make_plan
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.values import CPU
from onnxfit.schemas.tasks import ExportGraph
from onnxfit.spec import Sgd
from onnxfit.training import resuming
from onnxfit.training.execution.engine import Engine
from onnxfit.training.initialisation import initialise
from onnxfit.training.loop import Trainer
from onnxfit.training.objective.module import build_module
from onnxfit.training.step.step import Step
from onnxfit.training.torch_setup import fastest_kernels, make_repeatable, useful_threads


@ExportGraph.implementation
def export_graph(task: ExportGraph) -> Path:
    name, files, scratch = task.graph, task.files, task.scratch
    make_repeatable()
    torch.set_num_threads(1)
    plan = make_plan(task.spec, files, scratch)
    if plan.is_solved:
        plan = _as_gradient_job(name, plan)
    step = Step(plan, build_module(plan, CPU))
    if plan.spec.resume_from:
        trainer = Trainer(plan, Engine(plan, step))
        # The job was accepted, so if it resumes after a last step, the earlier job was cut short.
        resuming.resume(trainer, plan.source.sha256(), files[plan.spec.resume_from], was_cut_short=True)
    else:
        initialise(plan, step.module)
    path = scratch / "graph"
    try:
        path.write_bytes(_content(name, plan, step, task.threads, CodeCache(task.cache_dir, task.cache_bytes), scratch))
    except NodeFailed as failure:
        raise NotExportable(f"the model fails on this data, at {failure}") from failure
    return path


def _as_gradient_job(name: str, plan: Plan) -> Plan:
    """Recast an `lbfgs` job with `sgd`, since it takes a `Step` to export the loss, gradients and penalty."""
    if name not in ("loss.onnx", "gradient.onnx", "penalty.onnx"):
        raise NotExportable("`lbfgs` searches along a line over all rows, so it has no single step or update to show")
    groups = [replace(group, optimizer=Sgd(kind="sgd")) for group in plan.groups]
    return replace(plan, groups=groups, spec=plan.spec.model_copy(update={"resume_from": None}))


def _content(name: str, plan: Plan, step: Step, threads: int, cache: CodeCache, scratch: Path) -> bytes:
    """Return the bytes of the graph with this file name."""
    match name:
        case "loss.onnx" | "gradient.onnx":
            return loss_graph(plan, step.module, with_gradients=name == "gradient.onnx")
        case "penalty.onnx":
            return penalty_graph(step)
        case "update.onnx":
            return update_graph(step)
    torch.set_num_threads(useful_threads(plan, step.module, threads))
    with fastest_kernels(cache, scratch):
        if name == "step.optimized.txt":
            return tape_listing(plan, step).encode()
        traced = TracedStep(plan, step)
    if name == "step.dot":
        return traced.dot().encode()
    return traced.listing().encode()
