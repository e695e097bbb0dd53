"""LoRA on a published encoder, picked by the names that its exporter gave the nodes."""

import numpy as np
import onnx
import pytest

from benchmarks._real_models import MiniLM
from tests.jobs import without_numbers
from tests.models import initializers

pytestmark = pytest.mark.slow


def test_lora_lowers_the_loss_and_changes_only_the_matrices_picked(bench, tmp_path):
    source = MiniLM()
    path, lora = source.export(tmp_path), {"match": ["*.query.MatMul", "*.value.MatMul"], "rank": 4}
    job = bench.train(path, source.data(4, 12), lora=lora, optimizer={"learning_rate": 1e-3}, epochs=10, batch_size=4)

    assert job.result.after.loss < 0.9 * job.result.before.loss
    before, after = onnx.load(path), job.model
    picked = {node.input[1] for node in before.graph.node if node.name.endswith(("/query/MatMul", "/value/MatMul"))}
    old, new = initializers(before), initializers(after)
    assert {name for name in old if not np.array_equal(old[name], new[name])} == picked
    assert [np.linalg.matrix_rank(new[name] - old[name], tol=1e-5) for name in picked] == [4] * 12
    same = without_numbers(before) == without_numbers(after)  # outside the assertion, or pytest would print both graphs
    assert same
