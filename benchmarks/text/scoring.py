"""Runs both tools' results on the same tokens. Import it only after the race, since it loads large libraries."""

import onnxruntime
import torch
from transformers import AutoTokenizer

from benchmarks.text.race import torch_folder

_BATCH_SIZE = 64


def batches(texts, **options):
    """Yield the texts as padded batches of arrays."""
    tokenizer = AutoTokenizer.from_pretrained(torch_folder())
    for start in range(0, len(texts), _BATCH_SIZE):
        yield tokenizer(texts[start : start + _BATCH_SIZE], padding=True, return_tensors="np", **options)


def in_onnxruntime(path, output):
    """Return a function from a batch to this output of an ONNX file."""
    session = onnxruntime.InferenceSession(path)
    return lambda batch: session.run([output], dict(batch))[0]


def in_torch(network, output):
    """Return a function from a batch to this output of a model from `transformers`."""

    @torch.inference_mode()
    def run(batch):
        return network.eval()(**{name: torch.from_numpy(values) for name, values in batch.items()})[output].numpy()

    return run
