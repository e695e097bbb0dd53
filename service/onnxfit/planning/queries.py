"""Recognises a reranker's job, whose rows are passages that compete for a query."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.hashing import row_hashes
from onnxfit.spec import Preprocess, Text
from onnxfit.targets.terms import LossTerm, Queries


def with_queries(term: LossTerm, preprocess: Mapping[str, Preprocess], dataset: ColumnDataset) -> LossTerm:
    """Give a term its queries, if it scores pairs of texts with one number or as one of two classes."""
    column = next((name for name, entry in preprocess.items() if isinstance(entry, Text) and entry.pair), None)
    is_one_score = term.row_shape == () or (term.labels_rows and term.class_count == 2)
    if column is None or term.target is None or not is_one_score:
        return term
    _, numbers, counts = np.unique(row_hashes(dataset.columns[column]), return_inverse=True, return_counts=True)
    rows_with_rivals = counts[counts > 1].sum()
    queries = Queries(column, numbers, bool(2 * rows_with_rivals >= len(numbers)))
    # Only the order of a reranker's scores counts, so it is no guess to take them for logits.
    warnings = tuple(each for each in term.warnings if each.code != "loss_guessed" or not queries.are_shared)
    return replace(term, queries=queries, warnings=warnings)
