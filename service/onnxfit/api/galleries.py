"""The routes that show images with their boxes or masks: a dataset's, a planned job's and a finished job's."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from onnxfit.api.context import Context, RequestFolder, Service, scratch_in
from onnxfit.api.http import bodies
from onnxfit.api.http.downloads import task_download
from onnxfit.api.http.parameters import Cursor, Id
from onnxfit.api.stored_tasks import files_named, files_of_a_job, run_on_fetched, run_on_stored
from onnxfit.errors import Conflict
from onnxfit.schemas.galleries import Gallery, GalleryFormat, PageOfImages
from onnxfit.schemas.tasks import ShowDataset, ShowInputs, ShowResult
from onnxfit.spec import JobSpec
from onnxfit.spec.base import PartName
from onnxfit.store.catalog import datasets, inputs
from onnxfit.store.jobs import records

router = APIRouter(prefix="/v1")

_MEDIA_TYPES = {"json": "application/json", "png": "image/png"}
_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "model": Gallery,
        "description": "A page of images, or with `format=png`, one picture of them all.",
        "content": {"image/png": {"schema": {"type": "string", "format": "binary"}}},
    }
}
Limit = Annotated[int, Query(ge=1, le=48, description="The most images on a page.")]
Format = Annotated[GalleryFormat, Query(description="`json`, or `png` for a contact sheet.")]
Part = Annotated[PartName | None, Query(description="Show only this one of the dataset's `parts`.")]
Augmented = Annotated[bool, Query(description="Whether to apply the spec's augmentation, as in the first epoch.")]
MinScore = Annotated[float, Query(ge=0, le=1, description="The lowest score of the boxes that are shown.")]


@router.get("/datasets/{id}/images", tags=["datasets"], responses=_RESPONSES)
async def show_dataset_images(
    service: Service,
    folder: RequestFolder,
    id: Id,
    part: Part = None,
    cursor: Cursor = None,
    limit: Limit = 12,
    format: Format = "json",
) -> Response:
    """Show a dataset's images, with their boxes, masks or labels. 422 (`no_images`) if it has none."""
    page = PageOfImages(int(cursor or 0), limit, format)
    path = await run_on_stored(
        service, datasets.get, id, folder, lambda file: ShowDataset(file, part, page, scratch_in(folder))
    )
    return task_download(path, _MEDIA_TYPES[format])


@router.post("/plans/images", tags=["jobs"], responses=_RESPONSES, openapi_extra=bodies.documented_spec(JobSpec))
async def show_planned_images(
    request: Request,
    service: Service,
    folder: RequestFolder,
    augmented: Augmented = False,
    part: Part = None,
    cursor: Cursor = None,
    limit: Limit = 12,
    format: Format = "json",
) -> Response:
    """Show a dataset's images as a job with this spec would give them to its model. Nothing is queued or stored.

    The spec need not say how pixels are scaled, nor need the model have the data's classes.
    """
    spec = await bodies.receive_spec(request, folder, JobSpec)
    page = PageOfImages(int(cursor or 0), limit, format)

    def fetch() -> ShowInputs:
        with service.database.read() as tx:
            files = files_named(tx, spec, [spec.model_id, spec.dataset_id])
        return ShowInputs(spec, service.files.paths(files, folder), augmented, part, page, scratch_in(folder))

    return task_download(await run_on_fetched(service, fetch), _MEDIA_TYPES[format])


@router.get("/jobs/{id}/images", tags=["jobs"], responses=_RESPONSES)
async def show_job_images(
    service: Service,
    folder: RequestFolder,
    id: Id,
    min_score: MinScore = 0.3,
    cursor: Cursor = None,
    limit: Limit = 6,
    format: Format = "json",
) -> Response:
    """Show the images that a job was measured on, with the truth and with what the model finds before and after.

    onnxruntime runs the stored files now. 409 if the job has not succeeded (`no_model`), or if one of its models or
    datasets has been deleted (`input_deleted`). 422 (`no_images`) unless it finds boxes, masks or labels in images.
    """
    page = PageOfImages(int(cursor or 0), limit, format)
    path = await run_on_fetched(service, partial(_result_task, service, id, min_score, page, folder))
    return task_download(path, _MEDIA_TYPES[format])


def _result_task(service: Context, job_id: str, min_score: float, page: PageOfImages, folder: Path) -> ShowResult:
    with service.database.read() as tx:
        job = records.get(tx, job_id)
        if not job.result:
            raise Conflict(f"Job {job_id} has no retrained model: its status is {job.status!r}.", "no_model")
        spec, retrained_id = job.spec, job.result.model_id
        ids = [id for id in spec.references() if id != spec.resume_from]  # no checkpoint is read
        stored = files_of_a_job(tx, job_id, [*ids, retrained_id], "images") | inputs.companions_of(tx, spec.model_id)
    return ShowResult(spec, retrained_id, service.files.paths(stored, folder), min_score, page, scratch_in(folder))
