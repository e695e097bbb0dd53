"""Audio files and their words, against each clip by itself in onnxruntime."""

import jiwer
import numpy as np
import pytest

from onnxfit.errors import InvalidSpec
from onnxfit.planning.planner import make_plan
from tests.jobs import predict
from tests.models import initializers, model_of, node, random
from tests.text.tiny import give
from tests.transcripts import tiny
from tests.transcripts.tiny import RATE, VOCABULARY, recordings, tones

LINES = tiny.texts(12)


def listener(order=(0, 2, 1), hidden=8):
    """Like wav2vec2: strided convolutions, a norm over time that any padding would change, and attention."""
    nodes = [
        node("Unsqueeze", ["input_values", "one"], ["wave"]),
        node("Conv", ["wave", "first"], ["bands"], strides=[20]),
        node("InstanceNormalization", ["bands", "gain", "shift"], ["normal"]),
        node("Abs", ["normal"], ["loudness"]),
        node("Conv", ["loudness", "second"], ["slower"], strides=[2]),
        node("Conv", ["slower", "third"], ["features"], strides=[2]),
        node("Transpose", ["features"], ["frames"], perm=[0, 2, 1]),
        node("MatMul", ["frames", "features"], ["likeness"]),
        node("Softmax", ["likeness"], ["shares"]),
        node("MatMul", ["shares", "frames"], ["mixed"]),
        node("MatMul", ["mixed", "up"], ["wide"]),
        node("Tanh", ["wide"], ["hidden"]),
        node("MatMul", ["hidden", "head"], ["raw"]),
        node("Softmax", ["raw"], ["chances"]),
        node("Transpose", ["chances"], ["scores"], perm=[[0, 2, 1][axis] for axis in order]),
    ]
    stored = {"first": random(0, 8, 1, 40), "second": random(1, 8, 8, 2), "third": random(2, 8, 8, 2), "one": [1]}
    stored |= {"gain": 1 + random(3, 8), "shift": random(4, 8), "up": random(5, 8, hidden)}
    stored["head"] = random(6, hidden, 5, scale=hidden**-0.5)
    shape = [["N", 5, "T"][axis] for axis in order]
    return model_of(nodes, {"input_values": ["N", "samples"]}, {"scores": shape}, stored)


@pytest.fixture
def bench(bench):
    give(bench, vocabulary=VOCABULARY, preprocessor_config={"sampling_rate": RATE, "do_normalize": False})
    return bench


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 0, 1), (0, 1, 2)])
def test_a_models_folder_and_a_table_of_clips_need_no_settings(bench, order):
    job = bench.train(listener(order), recordings(LINES), optimizer={"learning_rate": 0.01}, epochs=2)

    for model, scores in ((listener(order), job.result.before), (job.model, job.result.after)):
        by_frame = np.argsort(order)[[0, 2, 1]]
        alone = [np.log(predict(model, {"input_values": tones(line)[None]})).transpose(by_frame) for line in LINES]
        losses = [tiny.ctc(each, tiny.labels_of([line])) for each, line in zip(alone, LINES, strict=True)]
        assert scores.loss == pytest.approx(np.mean(losses), rel=1e-4)
        assert scores.model_dump()["cer"] == pytest.approx(jiwer.cer(LINES, [tiny.read(each[0]) for each in alone]))
    assert job.result.after.loss < job.result.before.loss


def test_a_text_is_too_long_for_its_own_clip_and_not_for_the_longest(bench):
    with pytest.raises(InvalidSpec, match=r"row 2: 'abcab' is too long. It needs 5 frames, but the model gives 3"):
        bench.check(listener(), recordings(["ab ab", "a"], ["ab ab", "abcab"]))


def test_a_large_pretrained_model_goes_by_rule_with_its_feature_encoder_frozen(bench):
    model, data = listener(hidden=330_000), recordings(LINES)

    spec = bench.check(model, data).spec

    assert set(spec.freeze) == set(initializers(model)) - {"up", "head", "one"}
    assert (spec.batch_size, spec.epochs, spec.clip_norm) == (8, 3, 1)
    assert spec.optimizer.learning_rate < 1e-4
    assert make_plan(spec, bench.files, bench.scratch()).spec == spec
    assert bench.check(model, data, freeze=[]).spec.freeze == []
