"""`make chaos`. pytest collects this file only when it is named."""

import pytest

pytest.register_assert_rewrite("tests.end_to_end.chaos.trial")

from tests.end_to_end.chaos import trial  # noqa: E402

# A program that is started again spends seconds on importing torch, so most kills are of a job's process.
KILLS = {"job": 70, "worker": 16, "api": 9, "everything": 5}
FULL = trial.Size(jobs=200, workers=3, kills=KILLS, recipes=24, epochs=30)


def test_chaos(bench, database_url):
    print(trial.run(FULL, bench, database_url))
