"""Trying a stored model on a few rows."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from onnxfit.api.context import RequestFolder, Service, scratch_in
from onnxfit.api.http import bodies
from onnxfit.api.http.downloads import task_download
from onnxfit.api.http.parameters import Id
from onnxfit.api.stored_tasks import run_on_stored
from onnxfit.schemas.tasks import Predict
from onnxfit.store.catalog import models

router = APIRouter(prefix="/v1/models", tags=["models"])


class PredictionRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    inputs: dict[str, Any] = Field(
        description="By name, a list of rows: nested lists of numbers, booleans or text. Null stands for NaN.",
        examples=[{"X": [[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]]}],
    )


class Prediction(BaseModel):
    outputs: dict[str, Any] = Field(
        description="By name. Tensors and sequences are lists, maps are objects. What is not finite is null.",
        examples=[{"label": ["setosa", "virginica"], "probabilities": [[0.98, 0.02, 0.0], [0.0, 0.08, 0.92]]}],
    )


_PREDICTION_BODY = {
    "required": True,
    "content": {"application/json": {"schema": PredictionRequest.model_json_schema()}},
}


@router.post("/{id}/predict", response_model=Prediction, openapi_extra={"requestBody": _PREDICTION_BODY})
async def predict(request: Request, service: Service, folder: RequestFolder, id: Id) -> Response:
    """Run the model in onnxruntime, to try it. Each request loads the model anew.

    A model with a fixed batch size takes any number of rows. A decoder's `past_key_values.*` and `position_ids` may be
    left out. `ONNXFIT_MAX_PREDICT_SIZE` limits the request (413) and the answer (422).
    """
    most = int(service.settings.max_predict_size)
    body = await bodies.receive_raw(request, folder, most, "ONNXFIT_MAX_PREDICT_SIZE")
    answer = await run_on_stored(
        service, models.get, id, folder, lambda file: Predict(file, body, most, scratch_in(folder))
    )
    return task_download(answer, "application/json")
