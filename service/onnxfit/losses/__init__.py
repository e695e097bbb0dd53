"""The losses, one module for each kind. `base.py` says what a loss must provide.

A kind's module is found by its name in `spec.losses.LOSS_KINDS`.
"""

from dataclasses import replace
from importlib import import_module

import torch

from onnxfit.errors import InvalidSpec
from onnxfit.losses.base import CLASSES_BY_KIND, LossFunction
from onnxfit.spec.losses import LOSS_KINDS
from onnxfit.targets import defaults
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm

for _kind in LOSS_KINDS:
    import_module(f"{__name__}.{_kind}")


def fit_loss(pair: OutputAndTarget) -> LossTerm:
    """Make a term of a loss, its output and its target. Raises `InvalidSpec` if they do not go together."""
    loss, output = pair.loss, pair.output
    if output.row_shape is None and pair.columns:
        raise pair.mismatch("it is one number for the whole batch")
    kind, warning = loss.kind, None
    if kind is None:
        kind, warning = defaults.loss_kind(loss, pair)

    function = CLASSES_BY_KIND[kind]
    term = LossTerm(loss, output.reading, pair.shape, output.needs_single_rows, couples_rows=function.couples_rows)
    term = term.choosing(warning, kind=kind, output=output.name, name=loss.name or output.name[:200])
    if field := term.spec.foreign_field():
        raise InvalidSpec(f"The loss chosen for the output {output.name!r} is `{kind}`, which takes no `{field}`.")
    if pair.is_sampled and not pair.decisions:
        keeps_noise = term.spec.keeps_noise()
        term = replace(term.choosing(keep_noise=keeps_noise), reading=replace(term.reading, keeps_noise=keeps_noise))
    return function.fit(term, pair)


def loss_class(term: LossTerm) -> type[LossFunction]:
    assert term.spec.kind is not None
    return CLASSES_BY_KIND[term.spec.kind]


def build_loss(term: LossTerm, device: torch.device, absent: tuple[int, ...] = ()) -> LossFunction:
    """The function that computes a term. The `absent` classes are left out, so that nothing pushes them down."""
    return loss_class(term)(term, device, absent)
