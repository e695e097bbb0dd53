"""Checking a job's spec without queueing the job."""

from fastapi import APIRouter, Request

from onnxfit.api.context import RequestFolder, Service
from onnxfit.api.http import bodies
from onnxfit.api.jobs import submission
from onnxfit.schemas.resources import JobPlan
from onnxfit.spec import JobSpec

router = APIRouter(prefix="/v1/plans", tags=["jobs"])


@router.post("", openapi_extra=bodies.documented_spec(JobSpec))
async def plan_job(request: Request, service: Service, folder: RequestFolder) -> JobPlan:
    """What a job with this spec would do, or why it would be refused. Nothing is queued or stored."""
    return await submission.check(service, folder, await bodies.receive_spec(request, folder, JobSpec))
