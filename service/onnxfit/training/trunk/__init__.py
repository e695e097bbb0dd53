"""A frozen trunk's output is computed once for each row, and the job then trains only the rest of the graph.

Sizes decide whether, and never timing, since the choice changes the rounding.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import LazyColumn
from onnxfit.planning.length import USUAL_EPOCHS
from onnxfit.planning.plan import Plan
from onnxfit.planning.sizes import ValueSizes
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.training.trunk.cache import allocate, reading_from
from onnxfit.training.trunk.cut import Cut, find_cut, has_frozen_layers
from onnxfit.training.trunk.forward import NotRowWise, Trunk, part_of

MOST_BYTES = 2**34
LEAST_WORK_SAVED = 2e9  # multiplications; a smaller job would lose more by the checks
_MOST_WORK_LEFT = 0.8
_FEWEST_ROWS = 4  # to tell whether rows affect each other


def without_trunk(
    plan: Plan, module: OnnxModule, scratch: Path, should_stop: Callable[[], bool]
) -> tuple[Plan, OnnxModule]:
    """What to train in place of these: the rest of the graph, with the same weight tensors, on the trunk's results.

    They come back as they are where that is not safe, does not pay or has no room, and after a request to stop.
    """
    try:
        rest = _plan_for_rest(plan, module, scratch, should_stop) if _may_cache(plan) else None
    except (NotRowWise, NodeFailed):  # if the model is at fault, training will say so
        rest = None
    return (rest, part_of(module, rest.program.graph)) if rest else (plan, module)


def _may_cache(plan: Plan) -> bool:
    return (
        plan.spec.precision == "fp32"  # otherwise steps and validation round the trunk differently
        and plan.train.binding.fixed_rows in (None, 1)
        and plan.length.steps >= plan.length.steps_per_epoch
        and len(plan.train.rows) >= _FEWEST_ROWS
        and not any(isinstance(each, LazyColumn) and each.varies for each in plan.train.dataset.columns.values())
        and not any(term.views for term in plan.train.terms)
        and has_frozen_layers(plan)
    )


def _plan_for_rest(plan: Plan, module: OnnxModule, scratch: Path, should_stop: Callable[[], bool]) -> Plan | None:
    cut = find_cut(plan, ValueSizes(plan.program, plan.train, module))
    if cut is None or not _pays(plan, cut):
        return None
    trunk = Trunk(plan, module, cut)
    if not _pays(plan, cut, trunk.share_of_tokens, trunk.skips_padding):
        return None
    trunk.check_rows_stay_apart()

    parts = [plan.train, *filter(None, [plan.validation, plan.preserved])]
    datasets = {id(part.dataset): part.dataset for part in parts}
    if cut.row_bytes * sum(dataset.rows for dataset in datasets.values()) > MOST_BYTES:
        return None
    caches: dict[int, ColumnDataset] = {}
    for key, dataset in datasets.items():
        if (cache := allocate(cut, dataset.rows, scratch)) is None:
            return None
        caches[key] = cache
    if not all(trunk.fill(caches[id(part.dataset)], part, should_stop) for part in parts):
        return None
    trunk.check_filled(caches[id(plan.train.dataset)])
    train = reading_from(caches[id(plan.train.dataset)], plan.train, cut)
    validation, preserved = (
        reading_from(caches[id(part.dataset)], part, cut) if part else None
        for part in (plan.validation, plan.preserved)
    )
    return replace(plan, program=cut.rest, train=train, validation=validation, preserved=preserved, whole=plan)


def _pays(plan: Plan, cut: Cut, share_of_tokens: float = 1, skips_padding: bool = False) -> bool:
    """The whole network skips the padding that no row of a batch needs. The rest never does."""
    # One epoch counts as two, as it does with rate trials. Whether there are any must not decide: a resumed job has
    # its rate, and has to choose as its first attempt did.
    passes = max(plan.length.steps / plan.length.steps_per_epoch, 2)
    if plan.spec.keep_best:  # nor must the length that trials chose
        passes = USUAL_EPOCHS
    trunk = cut.trunk_work * (share_of_tokens if skips_padding else 1)
    rest = cut.rest_work * (1 if skips_padding else share_of_tokens)
    without = passes * (cut.trunk_work * share_of_tokens + rest)
    cached = trunk + passes * (cut.rest_work + cut.row_bytes)
    return cached <= _MOST_WORK_LEFT * without and (without - cached) * len(plan.train.rows) >= LEAST_WORK_SAVED
