"""The routes that take a spec and train nothing: scoring a model, and planning a job without queueing it."""

from fastapi import APIRouter, Request

from onnxfit.api.context import RequestFolder, Service, scratch_in
from onnxfit.api.http import bodies
from onnxfit.api.jobs import submission
from onnxfit.api.stored_tasks import files_named, run_on_fetched
from onnxfit.schemas.resources import Evaluation, JobPlan
from onnxfit.schemas.tasks import Evaluate
from onnxfit.spec import EvaluationSpec, JobSpec

evaluations_router = APIRouter(prefix="/v1/evaluations", tags=["models"])


@evaluations_router.post("", openapi_extra=bodies.documented_spec(EvaluationSpec))
async def evaluate_model(request: Request, service: Service, folder: RequestFolder) -> Evaluation:
    """Score a model on a dataset, or on its test part, in onnxruntime. The model need not be trainable.

    The response comes when all rows are done, within `ONNXFIT_TASK_SECONDS`. Nothing is stored.
    """
    spec = await bodies.receive_spec(request, folder, EvaluationSpec)

    def fetch() -> Evaluate:
        with service.database.read() as tx:
            files = files_named(tx, spec, spec.references())
        return Evaluate(spec, service.files.paths(files, folder), scratch_in(folder))

    return await run_on_fetched(service, fetch)


plans_router = APIRouter(prefix="/v1/plans", tags=["jobs"])


@plans_router.post("", openapi_extra=bodies.documented_spec(JobSpec))
async def plan_job(request: Request, service: Service, folder: RequestFolder) -> JobPlan:
    """Check a job's spec, and show what the job would do or why it would be refused. Nothing is queued or stored."""
    spec = await bodies.receive_spec(request, folder, JobSpec)
    return await submission.check(service, folder, spec)
