"""The routes of jobs: submit, follow, compare, cancel and delete, and download the retrained model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Header, Query, Request, Response

from onnxfit.api.context import Context, DownloadFolder, RequestFolder, Service
from onnxfit.api.http import bodies
from onnxfit.api.http.downloads import MODEL_RESPONSES
from onnxfit.api.http.parameters import DEFAULT_LIMIT, Cursor, Id, IdempotencyKey, Limit
from onnxfit.api.http.thread_pools import FETCHING, RENDERING, TRANSFERS
from onnxfit.api.jobs import events, submission
from onnxfit.api.jobs.curves.downloads import (
    CURVES_RESPONSES,
    curves_csv_download,
    curves_download,
    curves_svg_download,
)
from onnxfit.api.jobs.curves.thinning import FEWEST_POINTS, at_most
from onnxfit.api.jobs.waiting import job_once_ended
from onnxfit.api.models import model_download
from onnxfit.api.uploading import creation
from onnxfit.errors import Conflict, NotFound
from onnxfit.schemas.resources import Comparison, Curves, Job, Page, Status
from onnxfit.spec import JobSpec
from onnxfit.spec.tables import TableOptions
from onnxfit.store.jobs import comparison, curves, earlier_curves, records
from onnxfit.store.jobs.packing import Chunked, Points

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])


@router.post(
    "",
    status_code=202,
    dependencies=creation.FOR_A_JOB,
    openapi_extra=bodies.documented(submission.FIELDS, bodies.spec_content(JobSpec)),
)
async def submit_job(
    request: Request,
    response: Response,
    service: Service,
    folder: RequestFolder,
    options: Annotated[TableOptions, Query()],
    key: IdempotencyKey = None,
) -> Job:
    """Submit a retraining job: as a JSON spec, or as multipart with the model and the data themselves.

    The spec is checked against the model and the data first. A refused request stores nothing.
    """
    upload = await bodies.receive(request, folder, submission.FIELDS, service.settings.max_upload_size)
    job = await submission.submit(service, folder, upload, key, options)
    response.headers["Location"] = f"{router.prefix}/{job.id}"
    return job


@router.get("")
def list_jobs(
    service: Service,
    status: Annotated[Status | None, Query(description="List only the jobs in this state.")] = None,
    cursor: Cursor = None,
    limit: Limit = DEFAULT_LIMIT,
) -> Page[Job]:
    """List the jobs, newest first."""
    with service.database.read() as tx:
        return records.page(tx, cursor, limit, status)


@router.get("/comparison")
def compare_jobs(
    service: Service,
    ids: Annotated[
        str, Query(pattern=r"^([^,]+(,[^,]+){0,99})?$", description="Up to 100 job ids, separated by commas.")
    ] = "",
) -> Comparison:
    """Compare jobs: for each score, find the best among those that measured the same thing on the same rows.

    An id that names no job is listed in `missing`, and the others are compared.
    """
    with service.database.read() as tx:
        return comparison.compare(tx, ids.split(",") if ids else [])


@router.get("/{id}")
async def get_job(
    request: Request,
    service: Service,
    id: Id,
    wait: Annotated[float, Query(ge=0, le=60, description="Seconds to wait for the job to end.")] = 0,
) -> Job:
    """Get a job's state, progress and result. With `wait`, the response comes as soon as the job has ended."""
    return await job_once_ended(service, request, id, wait)


@router.get("/{id}/curves", response_model=Curves, responses=CURVES_RESPONSES)
async def get_curves(
    service: Service,
    id: Id,
    per: Annotated[Literal["epoch", "step"], Query(description="A point for each epoch or for each step.")] = "epoch",
    after_step: Annotated[int | None, Query(ge=0, lt=2**63, description="Only points after this step.")] = None,
    format: Annotated[
        Literal["json", "csv", "svg"], Query(description="The format: lists, a table or a plot.")
    ] = "json",
    max_points: Annotated[
        int | None,
        Query(ge=FEWEST_POINTS, le=100_000, description="Downsample each curve to at most this many points."),
    ] = None,
    earlier: Annotated[
        bool | None,
        Query(description="Whether to begin with the curves of the jobs that it resumed. Default: only for SVG."),
    ] = None,
) -> Response:
    """Get a job's losses, metrics and learning rate so far. An epoch's loss is the mean over its rows.

    CSV has a row for each epoch or step and a column for each curve. SVG plots the losses on a log axis, with metrics
    and the learning rate in panels of their own. Per step, both also have validation, at the steps where epochs end.

    A downsampled curve has only real points: its first and its last, and from each equal interval the lowest, the
    highest and the first that is not finite. Each curve is downsampled separately, so their steps differ.
    """

    if earlier is None:
        earlier = format == "svg"  # a program may join the numbers of several jobs itself

    def read() -> tuple[Job, Chunked]:
        folder = service.store.scratch.share
        read_curves = earlier_curves.read_joined if earlier else curves.read
        with service.database.read() as tx:
            job = records.get(tx, id)
            by_name: dict[str, Iterable[Points]] = dict(read_curves(tx, id, per, after_step, folder))
            if per == "step" and format != "json":  # validation has points only where epochs end
                for name, curve in read_curves(tx, id, "epoch", after_step, folder).items():
                    by_name.setdefault(name, curve)
        return job, by_name

    job, by_name = await TRANSFERS.run(read)
    if max_points:
        by_name = {name: [await RENDERING.run(at_most, max_points, chunks)] for name, chunks in by_name.items()}
    match format:
        case "json":
            return curves_download(by_name)
        case "csv":
            return curves_csv_download(job.id, by_name, per)
        case "svg":
            return await RENDERING.run(curves_svg_download, job.spec.name or job.id, by_name, per)


@router.get("/{id}/events", response_class=Response, responses=events.RESPONSES)
async def follow_job(
    service: Service,
    id: Id,
    last_id: Annotated[
        str,
        Header(alias="Last-Event-ID", pattern=r"^[0-9]{0,26}$", description="Resume after the event with this id."),
    ] = "",
) -> Response:
    """Follow a job as server-sent events, each with its `epoch` and `step`. An ended job replays its epochs.

    - `epoch`: each epoch once and in order, with its curves' `values`.
    - `status`: the job's `status` and `attempt`, on connecting and when they change.
    - `progress`: the job's latest `progress`, at most four times a second.
    - `end`: the ended `job`. The stream then closes. If it closes without this, reconnect with `Last-Event-ID`.
    """
    return events.EventStream(service, id, int(last_id or 0))


@router.get("/{id}/model", response_class=Response, responses=MODEL_RESPONSES)
async def download_retrained_model(service: Service, folder: DownloadFolder, id: Id) -> Response:
    """Download a job's retrained model. 409 until there is one."""
    return await FETCHING.run(_retrained_model_download, service, id, folder)


def _retrained_model_download(service: Context, id: str, folder: Path) -> Response:
    with service.database.read() as tx:
        job = records.get(tx, id)
    if job.result is None:
        raise Conflict(f"Job {id} has no retrained model: its status is {job.status!r}.", "no_model")
    try:
        return model_download(service, job.result.model_id, folder)
    except NotFound:
        raise NotFound(f"The model of job {id}, {job.result.model_id}, has been deleted.") from None


@router.post("/{id}/cancel")
def cancel_job(service: Service, id: Id) -> Job:
    """Cancel a job. A running job stops at its next step and keeps a checkpoint, so wait for it to end."""
    with service.database.write() as tx:
        return records.cancel(tx, id)


@router.delete("/{id}", status_code=204)
def delete_job(service: Service, id: Id) -> None:
    """Delete an ended job with its curves and checkpoint.

    Its retrained model stays, and the jobs that resumed from it keep their earlier curves.
    """
    with service.database.write() as tx:
        records.delete(tx, id, service.store.scratch.share)
    service.files.collect()
