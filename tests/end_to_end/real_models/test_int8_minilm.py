"""A publisher's own int8 file, whose float original the job never sees."""

import numpy as np
import onnx
import pytest

from benchmarks._real_models import MiniLM
from benchmarks.quantised.models import download
from tests.jobs import predict
from tests.models import initializers

pytestmark = pytest.mark.slow


def rows(count, seed):
    """Every other word shows the label. Most of each row is padding."""
    random = np.random.default_rng(seed)
    ids, labels = random.integers(2000, 2200, (count, 32)), random.integers(2, size=count)
    ids[:, ::2] = 3000 + 500 * labels[:, None] + random.integers(4, size=(count, 16))
    mask = (np.arange(32) < random.integers(3, 12, (count, 1))).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * ids, "target": labels}


@pytest.mark.parametrize("freeze", [[], ["*"]], ids=["all layers", "only the head"])
def test_it_learns_with_a_new_head(bench, tmp_path, freeze):
    path = download(MiniLM.repository, "onnx/model_quantized.onnx", tmp_path)
    rate = 0.02 if freeze else 1e-4
    job = bench.train(path, rows(512, 0), head={}, freeze=freeze, optimizer={"learning_rate": rate}, epochs=4)

    unseen = rows(200, 1)
    assert (predict(job.model, unseen, "logits").argmax(axis=1) == unseen["target"]).mean() > 0.9
    old, new = initializers(onnx.load(path)), initializers(job.model)
    matrices = [name for name in old if name.startswith("onnx::MatMul") and old[name].ndim == 2]
    assert len(matrices) == 36
    assert all(np.array_equal(old[name], new[name]) == bool(freeze) for name in matrices)
    assert job.path.stat().st_size < 1.001 * path.stat().st_size
