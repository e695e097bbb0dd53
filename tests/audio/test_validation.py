"""Which clips are held out."""

import numpy as np
import pytest

from tests.audio.sounds import AT_ITS_RATE, classifier, saved
from tests.data.images.pictures import zipped
from tests.models import random
from tests.text.tiny import plan_of


def held_out(plan):
    return [held for _, held in plan.folds] or [plan.validation.rows]


@pytest.mark.parametrize("folds", [4, 5, 10])
def test_a_published_fold_stays_on_one_side(bench, folds):
    files = {f"{row}.wav": saved(random(row, 400, scale=0.1)) for row in range(60)}
    files["t.csv"] = "file,fold,target\n" + "".join(f"{row}.wav,{row % folds},{row // 30}\n" for row in range(60))
    plan = plan_of(bench, classifier(), zipped(files), preprocess=AT_ITS_RATE)

    for rows in held_out(plan):
        assert set(np.bincount(rows % folds, minlength=folds)) == {0, 60 // folds}


def test_clips_that_share_their_few_values_are_no_series(bench):
    """Quiet clips of 8 bits do, and the latest of them would all be of the last class."""
    chance = np.random.default_rng(0)
    clips = [(chance.integers(0, 5, 400) + 40 * (row // 20)) / 128 for row in range(40)]
    files = {f"{row // 20}/{row}.wav": saved(clip, subtype="PCM_U8") for row, clip in enumerate(clips)}

    assert not plan_of(bench, classifier(), zipped(files), preprocess=AT_ITS_RATE).spec.validation.by_time
