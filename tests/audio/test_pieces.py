"""Long clips through models of a fixed length, against each piece by itself in onnxruntime."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from onnxfit.errors import InvalidSpec
from tests.audio.sounds import RATE, classifier, denoiser, frame_classifier, saved, scores, train
from tests.data.images.pictures import zipped
from tests.jobs import predict
from tests.models import node, random

PIECE = 1000
CLIPS = [random(row, length, scale=0.2) for row, length in enumerate([3500, 1000, 2210, 600, 4000, 2900])]
SPANS = [(0.02, 0.06, "cat"), (0.07, 0.45, "dog")]
TABLE = "".join(f"{row}.wav,{start},{end},{label}\n" for row in range(len(CLIPS)) for start, end, label in SPANS)
WITH_SPANS = zipped(
    {f"{row}.wav": saved(clip) for row, clip in enumerate(CLIPS)} | {"s.csv": f"file,start,end,label\n{TABLE}"}
)


def in_pieces(clip):
    return np.pad(clip, (0, -len(clip) % PIECE)).reshape(-1, PIECE)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_denoiser_is_scored_on_all_of_each_clip(bench, batch_size):
    model = denoiser(PIECE)
    files = {f"noisy/{row}.wav": saved(clip) for row, clip in enumerate(CLIPS)}
    files |= {f"clean/{row}.wav": saved(clip / 2) for row, clip in enumerate(CLIPS)}

    errors = [predict(model, {"audio": in_pieces(clip)[:, None]}).ravel()[: len(clip)] - clip / 2 for clip in CLIPS]
    wanted = np.square(np.concatenate(errors)).mean()
    assert scores(bench, model, zipped(files), batch_size=batch_size).loss == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("classes_first", [False, True])
@pytest.mark.parametrize("classes", [1, 2, 3])
def test_a_detector_is_scored_on_all_spans(bench, classes, classes_first):
    model = frame_classifier(classes, shape=("N", PIECE))
    logits, labels = [], []
    for clip in CLIPS:
        by_piece = predict(model, {"audio": in_pieces(clip)})
        step = PIECE / by_piece.shape[1]
        times = (np.arange(np.ceil(len(clip) / step)) + 0.5) * step / RATE
        logits.append(by_piece.reshape(-1, classes)[: len(times)])
        labels.append(sum(place * ((start <= times) & (times < end)) for place, (start, end, _) in enumerate(SPANS, 1)))
    logits, labels = (torch.tensor(np.concatenate(each)) for each in (logits, labels))
    if classes == 3:
        wanted = F.cross_entropy(logits, labels)
    else:
        marks = labels[:, None] > 0 if classes == 1 else F.one_hot(labels)[:, 1:]
        wanted = F.binary_cross_entropy_with_logits(logits, marks.float())
    if classes_first:
        model.graph.node[-1].CopyFrom(node("Transpose", ["logits"], ["scores"], perm=[0, 2, 1]))
        sizes = model.graph.output[0].type.tensor_type.shape.dim
        sizes[1].dim_value, sizes[2].dim_param = classes, "frames"

    assert scores(bench, model, WITH_SPANS, batch_size=4).loss == pytest.approx(float(wanted), rel=1e-4)


def test_a_job_records_its_pieces_and_its_result_trains_again(bench):
    job = train(bench, frame_classifier(3, shape=("N", PIECE)), WITH_SPANS, epochs=3, optimizer={"learning_rate": 0.01})

    assert job.spec.preprocess["audio"].frame_step == PIECE
    assert job.result.after.loss < job.result.before.loss
    assert scores(bench, job.model, WITH_SPANS, preprocess={}).loss == pytest.approx(job.result.after.loss, rel=1e-4)


def test_a_clips_classes_are_not_taken_for_its_frames(bench):
    with pytest.raises(InvalidSpec, match="scores for each frame"):
        scores(bench, classifier(("N", 4000)), WITH_SPANS)
