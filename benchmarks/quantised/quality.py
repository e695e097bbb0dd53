"""Whole jobs with no settings, on a float file and on its quantised form, scored on rows that neither job sees."""

import time

import numpy as np
import onnxruntime
from PIL import Image

import onnxfit
from benchmarks._real_models import MiniLM
from benchmarks.quantised import models

ALLOWED_GAP = 0.01
TRAINING_IMAGES, TEST_IMAGES = 2000, 4000


def retrained(model, data, folder, **options):
    """Returns the new file's path and the job's seconds."""
    started = time.perf_counter()
    fitted = onnxfit.fit(model, data, head={}, progress=False, **options)
    fitted.save(path := folder / f"retrained-{model.name}")
    return path, time.perf_counter() - started


def report(name, scores):
    """`scores` has an accuracy and a job's seconds for each way. The quantised file's comes last."""
    print(name + "".join(f"\n  {way}: {score:.4f} in {seconds:.0f} s" for way, (score, seconds) in scores.items()))
    *_, (peer, _), (own, _) = scores.values()
    return own >= peer - ALLOWED_GAP


def text(messages, folder, seed):
    """`messages` has a label, a tab and a text on each line. Every fifth is kept for the test."""
    from tokenizers import Tokenizer

    labels, texts = np.array([line.split("\t", 1) for line in messages.read_text().splitlines()], object).T
    is_test = np.arange(len(labels)) % 5 == 0
    vocabulary = models.download(MiniLM.repository, "tokenizer.json", folder)
    tokenizer = Tokenizer.from_file(str(vocabulary))
    tokenizer.no_padding()
    data = {"text": texts[~is_test].astype(str), "label": labels[~is_test].astype(str)}

    def accuracy(path):
        session, hits = onnxruntime.InferenceSession(path), []
        for message, label in zip(texts[is_test], labels[is_test], strict=True):
            ids = np.array([tokenizer.encode(message).ids])
            feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
            hits.append(sorted(set(labels))[session.run(["logits"], feeds)[0].argmax()] == label)
        return np.mean(hits)

    scores = {}
    for way, model in zip(("the float file", "the int8 file"), models.minilm(folder), strict=True):
        path, seconds = retrained(model, data, folder, tokenizer=vocabulary, seed=seed)
        scores[way] = accuracy(path), seconds
    return report("MiniLM with a new head", scores)


def images(digits, folder, seed):
    """`digits` is a folder with MNIST's `train.npz` and `test.npz`."""
    (x, y), (test_x, test_y) = _digits(digits / "train.npz", TRAINING_IMAGES), _digits(digits / "test.npz", TEST_IMAGES)

    def accuracy(path):
        session = onnxruntime.InferenceSession(path)
        logits = [session.run(None, {"image": batch})[0] for batch in np.array_split(test_x, 40)]
        return np.mean(np.concatenate(logits).argmax(axis=1) == test_y)

    floats, small = models.resnet(folder)
    path, seconds = retrained(floats, {"image": x, "label": y}, folder, seed=seed)
    models.to_int8(path, afterwards := folder / "quantised-afterwards.onnx", x[:256])
    scores = {"the float file": (accuracy(path), seconds), "that, then quantised": (accuracy(afterwards), seconds)}
    path, seconds = retrained(small, {"image": x, "label": y}, folder, seed=seed)
    return report("ResNet-18 with a new head", scores | {"the int8 file": (accuracy(path), seconds)})


def _digits(path, count):
    with np.load(path) as file:
        pixels, labels = file["image"][:count].reshape(-1, 28, 28), file["label"][:count]
    larger = [Image.fromarray(each).convert("RGB").resize((models.SIDE, models.SIDE)) for each in pixels]
    return models.standardised(np.array(larger)), labels.astype(np.int64)
