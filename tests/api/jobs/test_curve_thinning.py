import numpy as np
import pytest

from onnxfit.api.jobs.curves.thinning import FEWEST_POINTS, at_most
from onnxfit.store.jobs.packing import POINT


def curve(values):
    points = np.zeros(len(values), POINT)
    points["step"], points["epoch"], points["value"] = np.arange(len(values)) * 2, np.arange(len(values)) // 7, values
    return points


def plainly_thinned(values, most):
    if len(values) <= most:
        return list(range(len(values)))
    kept, stretches = {0, len(values) - 1}, (most - 2) // (2 if np.isfinite(values).all() else 3)
    for number in range(stretches):
        stretch = np.arange(number * len(values) // stretches, (number + 1) * len(values) // stretches)
        finite = stretch[np.isfinite(values[stretch])]
        kept.update(np.setdiff1d(stretch, finite)[:1])
        if len(finite):
            kept.update([finite[values[finite].argmin()], finite[values[finite].argmax()]])
    return sorted(kept)


def test_random_curves_in_random_chunks_keep_what_plain_numpy_keeps():
    for seed in range(150):
        random = np.random.default_rng(seed)
        count, most = random.integers(1, 300), random.integers(FEWEST_POINTS, 60)
        values = random.normal(size=count).round(random.integers(0, 3))  # with ties
        broken = random.random(count) < random.choice([0, 0, 0.02, 0.5, 1])
        values[broken] = random.choice([np.nan, np.inf, -np.inf], broken.sum())
        points = curve(values)
        chunks = np.split(points, np.flatnonzero(random.random(count - 1) < random.choice([0, 0.03, 0.7])) + 1)

        thinned = at_most(most, chunks)

        assert len(thinned) <= most, seed
        assert thinned.tobytes() == points[plainly_thinned(values, most)].tobytes(), seed


@pytest.mark.parametrize("most", [FEWEST_POINTS, 1000])
def test_million_points_keep_their_ends_their_spikes_and_where_they_diverge(most):
    values = np.random.default_rng(0).random(1_000_000)
    values[123_456], values[654_321], values[900_001:] = 1e9, -1e9, np.nan

    thinned = at_most(most, np.array_split(curve(values), 16))

    assert len(thinned) <= most
    assert {0, 123_456, 654_321, 900_001, 999_999} <= set(thinned["step"] // 2)
