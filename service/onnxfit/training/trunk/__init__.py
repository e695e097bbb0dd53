"""Caches the output of a model's frozen layers (its trunk) for each row, so that a job trains only the rest.

Sizes decide whether to cache, and never timing, since the choice changes the rounding.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import LazyColumn
from onnxfit.planning.examples import Examples
from onnxfit.planning.length import USUAL_EPOCHS
from onnxfit.planning.plan import Plan
from onnxfit.planning.sizes import ValueSizes
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.training.trunk.cache import allocate, reading_from
from onnxfit.training.trunk.cut import TrunkCut, find_cut, has_frozen_layers
from onnxfit.training.trunk.forward import NotRowWise, TrunkRunner

MOST_BYTES = 2**34
_MOST_BYTES_OF_WINDOWS = 2**27  # which overlap, so that their results may be many times the size of their table
LEAST_WORK_SAVED = 2e9  # multiplications; a smaller job would lose more by the checks
_MOST_WORK_LEFT = 0.8  # of the work without a cache
_FEWEST_ROWS = 4  # to tell whether rows affect each other


def without_trunk(
    plan: Plan, module: OnnxModule, scratch: Path, should_stop: Callable[[], bool]
) -> tuple[Plan, OnnxModule]:
    """Cache the trunk's results, and return a plan and a module for the rest of the graph, with the same tensors.

    The arguments come back unchanged if caching is not safe, does not pay or has no room, and after a request to stop.
    """
    if not _may_cache(plan):
        return plan, module
    try:
        rest = _plan_for_rest(plan, module, scratch, should_stop)
    except (NotRowWise, NodeFailed):  # if the model is at fault, training will say so
        return plan, module
    if rest is None:
        return plan, module
    return rest, module.part(rest.program.graph)


def _may_cache(plan: Plan) -> bool:
    """Whether the plan allows a cache at all. This runs nothing."""
    return (
        plan.spec.precision == "fp32"  # otherwise steps and validation round the trunk differently
        and plan.train.binding.fixed_rows in (None, 1)
        and plan.train.binding.stream is None  # the cache has one call's values for each row
        and plan.train.binding.clips is None  # of one shape
        and plan.length.steps >= plan.length.steps_per_epoch
        and len(plan.train.rows) >= _FEWEST_ROWS
        and not any(isinstance(each, LazyColumn) and each.varies for each in plan.train.dataset.columns.values())
        and not any(term.views for term in plan.train.terms)
        and plan.following.tail is None  # it needs the whole model
        and has_frozen_layers(plan)
    )


def _plan_for_rest(plan: Plan, module: OnnxModule, scratch: Path, should_stop: Callable[[], bool]) -> Plan | None:
    """Find the cut, fill the caches, and return a plan that reads from them. Returns None if it gives up."""
    cut = find_cut(plan, ValueSizes(plan.program, plan.train, module))
    if cut is None or not _pays(plan, cut):
        return None
    trunk = TrunkRunner(plan, module, cut)
    if not _pays(plan, cut, trunk.share_of_tokens, trunk.skips_padding):
        return None
    trunk.check_rows_independent()

    parts = [plan.train, *filter(None, [plan.validation, plan.preserved])]
    datasets = {id(part.dataset): part.dataset for part in parts}
    most_bytes = _MOST_BYTES_OF_WINDOWS if plan.spec.window else MOST_BYTES
    if cut.row_bytes * sum(dataset.rows for dataset in datasets.values()) > most_bytes:
        return None
    caches: dict[int, ColumnDataset] = {}
    for key, dataset in datasets.items():
        if (cache := allocate(cut, dataset.rows, scratch)) is None:
            return None
        caches[key] = cache
    if not all(trunk.fill(caches[id(part.dataset)], part, should_stop) for part in parts):
        return None
    trunk.check_filled(caches[id(plan.train.dataset)])

    def cached(examples: Examples) -> Examples:
        return reading_from(caches[id(examples.dataset)], examples, cut)

    validation = cached(plan.validation) if plan.validation else None
    preserved = cached(plan.preserved) if plan.preserved else None
    train = cached(plan.train)
    return replace(plan, program=cut.rest, train=train, validation=validation, preserved=preserved, whole=plan)


def _pays(plan: Plan, cut: TrunkCut, share_of_tokens: float = 1, skips_padding: bool = False) -> bool:
    """Whether caching saves enough work.

    The whole network skips the padding that no row of a batch needs, and the rest of the graph on a cache never does.
    """
    # One epoch counts as two, as it does with rate trials. Whether there are any must not decide: a resumed job has
    # its rate, and has to choose as its first attempt did.
    passes = max(plan.length.steps / plan.length.steps_per_epoch, 2)
    if plan.spec.keep_best:  # nor must the length that trials chose
        passes = USUAL_EPOCHS
    if skips_padding:  # the trunk pools the tokens, so the rest sees none
        trunk, rest = cut.trunk_work * share_of_tokens, cut.rest_work
    else:
        trunk, rest = cut.trunk_work, cut.rest_work * share_of_tokens
    without = passes * (cut.trunk_work * share_of_tokens + rest)
    cached = trunk + passes * (cut.rest_work + cut.row_bytes)
    return cached <= _MOST_WORK_LEFT * without and (without - cached) * len(plan.train.rows) >= LEAST_WORK_SAVED
