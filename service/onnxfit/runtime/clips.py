"""Runs a batch of padded clips so that each gives what it would alone, in torch or in onnxruntime.

Padding would change the results of most models: a mean or a norm over time counts it, and a convolution sees it at the
clip's end. So only clips of one length share a call, and no padding is computed.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.data.clips import LENGTHS, Clips
from onnxfit.data.lazy import Array
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import to_numpy

Run = Callable[[Mapping[str, Any], int], dict[str, Any]]  # from inputs and their number of rows to outputs
WHY_NOT_RECORDABLE = "each clip runs at its own length. Give `length` in `preprocess` to cut and pad all to one"


def at_own_lengths(run: Run, clips: Clips, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Run each row at its own length. The outputs keep the rows' order, and are padded with zeros."""
    lengths = to_numpy(inputs[LENGTHS])
    if clips.ignores_padding:
        lengths = np.full_like(lengths, lengths.max())
    groups = [np.flatnonzero(lengths == length) for length in np.unique(lengths)]
    results = []
    for group in groups:
        cut = clips.cut(inputs, int(lengths[group[0]]))
        outputs = run({name: _picked(values, group) for name, values in cut.items()}, len(group))
        results.append({name: _by_row(values, len(group)) for name, values in outputs.items()})
    places = np.concatenate(groups).argsort()
    return {
        name: _picked(_joined([result[name] for result in results], clips.frames.get(name)), places)
        for name in results[0]
    }


def as_trained(clips: Clips, inputs: Mapping[str, Any], module: OnnxModule) -> tuple[Clips, Mapping[str, Any]]:
    """Let more rows share a call, where training may pad them. Returns the arguments for `at_own_lengths`."""
    if clips.trains_together:
        return replace(clips, ignores_padding=True), inputs
    if _moves_statistics(module):
        return replace(clips, ignores_padding=True), _looped(clips, inputs)
    if not clips.training_lengths:
        return clips, inputs
    allowed = np.array(clips.training_lengths)
    return clips, {**inputs, LENGTHS: allowed[allowed.searchsorted(to_numpy(inputs[LENGTHS]))]}


def _moves_statistics(module: OnnxModule) -> bool:
    nodes = (node for node in module.interpreter.graph.walk() if node.op_type == "BatchNormalization")
    return any(node not in module.options.inference_nodes for node in nodes)


def _looped(clips: Clips, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Repeat each clip up to the batch's longest. BatchNorm needs all rows in one call, and would count any zeros."""
    looped, lengths = dict(inputs), inputs[LENGTHS]
    places = torch.arange(int(lengths.max()), device=lengths.device) % lengths[:, None]
    for name, axis in clips.input_axes.items():
        if name in inputs:
            by_step = inputs[name].movedim(1 + axis, 1)
            rows = torch.arange(len(places), device=places.device)[:, None]
            looped[name] = by_step[rows, places].movedim(1, 1 + axis)
    return looped


def _picked(values: Any, rows: Array) -> Any:
    first = int(rows[0])
    if (rows == np.arange(first, first + len(rows))).all():  # a view costs neither a copy nor a transfer of indices
        return values[first : first + len(rows)]
    return values[rows.tolist()]


def _by_row(values: Any, rows: int) -> Any:
    """Give an output a first axis for the rows, where the graph has merged that with the frames."""
    if values.shape[:1] == (rows,):
        return values
    return values.reshape(rows, -1, *values.shape[1:])


def _joined(pieces: list[Any], frames: tuple[int, int] | None) -> Any:
    """Put the groups' outputs after each other, with zeros at the end of any axis that is too short."""
    rank = max(piece.ndim for piece in pieces)
    # Where rows and frames share an axis, a clip of a single frame looked like one with none.
    pieces = [piece if piece.ndim == rank else piece[:, None] for piece in pieces]
    shape = np.max([piece.shape[1:] for piece in pieces], axis=0).astype(int)
    if frames:
        axis, count = frames
        shape[axis] = count
    padded = [_padded(piece, (shape - piece.shape[1:]).tolist()) for piece in pieces]
    return torch.cat(padded) if isinstance(padded[0], Tensor) else np.concatenate(padded)


def _padded(values: Any, lacking: list[int]) -> Any:
    if not any(lacking):
        return values
    if isinstance(values, Tensor):
        return F.pad(values, [size for count in reversed(lacking) for size in (0, count)])
    return np.pad(values, [(0, count) for count in (0, *lacking)])
