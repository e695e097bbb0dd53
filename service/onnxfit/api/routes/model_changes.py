"""What retraining did to a model's weights."""

from fastapi import APIRouter

from onnxfit.api.context import RequestFolder, Service, scratch_in
from onnxfit.api.http.parameters import Id
from onnxfit.api.stored_tasks import run_on_fetched
from onnxfit.errors import Conflict, NotFound
from onnxfit.schemas.resources import Changes
from onnxfit.schemas.tasks import CompareModels
from onnxfit.store.catalog import inputs, models

router = APIRouter(prefix="/v1/models", tags=["models"])


@router.get("/{id}/changes")
async def get_model_changes(service: Service, folder: RequestFolder, id: Id) -> Changes:
    """How far each weight of a retrained model is from its parent's.

    409 for an uploaded model (`no_parent`), and if the parent has been deleted (`input_deleted`).
    """

    def fetch() -> CompareModels:
        with service.database.read() as tx:
            model, file = models.get(tx, id), inputs.file_of(tx, id)
            if model.parent_id is None:
                raise Conflict(f"The model {id} was uploaded, so it has no parent to differ from.", "no_parent")
            try:
                parent = inputs.file_of(tx, model.parent_id)
            except NotFound:
                raise Conflict(f"The parent of {id}, {model.parent_id}, has been deleted.", "input_deleted") from None
        return CompareModels(
            model, service.files.paths({id: file, model.parent_id: parent}, folder), scratch_in(folder)
        )

    return await run_on_fetched(service, fetch)
