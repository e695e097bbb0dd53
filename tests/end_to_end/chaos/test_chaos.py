"""Short forms of `make chaos`."""

import pytest

pytest.register_assert_rewrite("tests.end_to_end.chaos.trial")

from tests.end_to_end.chaos import trial  # noqa: E402

EACH_KIND = {"job": 5, "worker": 1, "api": 1, "everything": 1}


@pytest.mark.parametrize("database_url", [pytest.param("sqlite", marks=pytest.mark.slow), "postgresql"], indirect=True)
def test_every_job_ends_once_and_as_if_undisturbed_whatever_is_killed(bench, database_url):
    print(trial.run(trial.Size(jobs=8, workers=2, kills=EACH_KIND, recipes=5, epochs=20), bench, database_url))


@pytest.mark.slow
def test_so_does_each_kind_of_job_eager_and_compiled(bench, database_url):
    kills = EACH_KIND | {"job": 15}
    size = trial.Size(jobs=18, workers=3, kills=kills, recipes=10, epochs=30)

    print(trial.run(size, bench, database_url))
