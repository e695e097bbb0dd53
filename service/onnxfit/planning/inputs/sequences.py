"""Turns lists of different lengths into sequences, for a job whose rows go through a streaming model."""

from dataclasses import replace

from onnxfit.data.binding import columns_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import TextColumn
from onnxfit.data.lists import holds_lists
from onnxfit.data.sequences import PaddedSequences
from onnxfit.planning.inputs.roles import ColumnRoles
from onnxfit.planning.state_pairs import state_pairs
from onnxfit.spec import JobSpec


def with_sequences(dataset: ColumnDataset, roles: ColumnRoles, spec: JobSpec) -> ColumnDataset:
    """Pad the lists in use to the longest. `planning/streaming/lengths.py` keeps that padding out of every result."""
    lists = {name: each for name, each in dataset.columns.items() if isinstance(each, TextColumn) and holds_lists(each)}
    # Words and messages are prepared as text, and a transcript's loss would count the padding among a row's frames.
    if not lists or spec.preprocess or any(loss.target_type == "transcripts" for loss in spec.losses):
        return dataset
    if spec.state is None and not state_pairs(spec, roles.model, dataset):
        return dataset
    in_use = {name for source in (*roles.sources(dataset).values(), *roles.loss_targets) for name in columns_of(source)}
    padded = {name: PaddedSequences.of(name, column) for name, column in lists.items() if name in in_use}
    return replace(dataset, columns=dataset.columns | padded)
