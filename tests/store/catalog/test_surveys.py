"""The survey of a model's weights is stored with it, and a model without one that can be read is none the worse."""

import pytest
import sqlalchemy as sa

from onnxfit.schemas.descriptions import ModelDescription
from onnxfit.schemas.job_protocol import ModelFile, Survey
from onnxfit.store.catalog import models
from onnxfit.store.db import tables

DESCRIPTION = ModelDescription(opsets={}, inputs=[], outputs=[], weights=[], trainable=True, problems=[])


def test_survey_comes_back_and_is_no_part_of_the_resource(bench):
    survey = Survey(release="0.2.0", constants={"mask": "it looks like a mask"})
    with bench.adding(b"model") as content:
        added = bench.do(models.add, "model_1", "m.onnx", ModelFile(None, DESCRIPTION, False, survey), content)

    assert bench.do(models.with_survey, added.id) == (added, survey)
    assert "survey" not in added.model_dump()


@pytest.mark.parametrize("stored", [{}, {"survey": {"of": "another form"}}])
def test_missing_or_strange_survey_is_none(bench, stored):
    id = bench.model()
    bench.do(lambda tx: tx.execute(sa.update(tables.models).values(description=DESCRIPTION.model_dump() | stored)))

    assert bench.do(models.with_survey, id) == (bench.do(models.get, id), None)
