"""Replicas share the rows of a streaming model, each of which keeps its own state."""

import pytest

from tests.streaming import networks
from tests.streaming.test_carried_state import SPEC, assert_equals_plain_training


@pytest.mark.slow
@pytest.mark.usefixtures("forking")
def test_two_replicas_end_where_plain_torch_does(bench):
    job = bench.train(networks.cell("batch"), networks.sequences(), **SPEC, replicas=2, unroll=4)

    assert_equals_plain_training(job, networks.sequences(), 4)
