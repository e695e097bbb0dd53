"""One run of `onnxfit train`, on a service or on this machine."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxfit.cli.descriptions import companions_text, counted
from onnxfit.cli.earlier_jobs import warnings_on_copy
from onnxfit.cli.failures import Interrupted
from onnxfit.cli.inputs import Inputs, check_sheet_path
from onnxfit.cli.printing import Printer
from onnxfit.cli.reports import after_cancel, follow_job, report_result
from onnxfit.client.client import Client, local_client
from onnxfit.client.files import check_writable, named_for
from onnxfit.client.local import LocalService
from onnxfit.client.results import JobFailed
from onnxfit.errors import Conflict, InvalidInput, OnnxfitError
from onnxfit.schemas.descriptions import Notice
from onnxfit.schemas.resources import Job

# A job may get past these errors with other ONNXFIT_* settings, which are not part of the command.
_WORTH_RESUMING = ("timed_out", "out_of_memory", "crashed", "hung", "replica_lost", "worker_lost", "worker_failed")
_WITH_PAST = "decoder_with_past_model.onnx"


@dataclass
class Retraining:
    """One run of `onnxfit train`: submit or resume the job, follow it, and save its model."""

    inputs: Inputs
    spec: dict[str, Any]
    output: Path
    plot: Path | None
    images: Path | None
    out: Printer
    progress: bool
    job: Job | None = None

    def run(self, service: str | LocalService) -> Job:
        """Train on the service at a URL, or on a private one, and return the job once its model is written.

        `output` is then the path that was written.
        """
        self._check_outputs()
        self.out.warn(warnings_on_copy(self.spec))
        session = self._on_service(service) if isinstance(service, str) else self._on_this_machine(service)
        with session as client:
            self.job = self.job or self._submit(client)
            if isinstance(service, str):
                self.out.facts([("Job", f"{client.url}/#/jobs/{self.job.id}")])
            self._say_what_was_found()
            dataset = client.dataset(self.job.spec.dataset_id)
            self.out.facts([("Data", f"{dataset.name}, {counted(dataset.rows, 'row')}")])
            self.out.warn(dataset.warnings)
            try:
                self.job = follow_job(self.out, client, self.job, self.progress)
            except JobFailed:
                self._save_plot(client, self.job)  # it shows what went wrong
                raise
            self._save_plot(client, self.job)
            self._refuse_to_replace_with_worse(self.job)
            self.output = client.download(self.job, self.output)
            self._save_images(client, self.job)
        report_result(self.out, self.job)
        self.out.line()
        self.out.line("Wrote " + " and ".join(str(path) for path in (self.output, self.plot, self.images) if path))
        return self.job

    def _say_what_was_found(self) -> None:
        """Name the model's file and those that were picked up with it, since a folder may hold several."""
        model = self.inputs.model
        if isinstance(model, str):
            return
        if companions := companions_text([part for part, _ in model.companions]):
            self.out.facts([("Model", f"{model.path}, with {companions}")])
        if model.name == "decoder_model.onnx" and model.path.with_name(_WITH_PAST).exists():
            detail = (
                f"{_WITH_PAST} has its own copy of the weights, which is not retrained. To generate with a cache, "
                "train decoder_model_merged.onnx or a model.onnx with a cache instead."
            )
            self.out.warn([Notice(code="second_decoder", detail=detail)])

    def _check_outputs(self) -> None:
        """Refuse outputs that cannot be written, or would replace an input. Only the model may be replaced."""
        model, *others = self.inputs.files()
        if self.plot and self.plot.suffix.lower() in (".png", ".jpg", ".jpeg", ".pdf"):
            raise InvalidInput(f"--plot writes SVG, so end its name with .svg, not {self.plot.suffix}.")
        if self.images:
            check_sheet_path(self.images)
        taken = [path.resolve() for path in others if path]
        for path in filter(None, (self.output, self.plot, self.images)):
            check_writable(path)
            if path.resolve() in taken:
                raise InvalidInput(f"Writing {str(path)!r} would replace a file that this command needs. Name another.")
            taken.append(path.resolve())
            if model:  # the output, which comes first, may replace the model, but a picture may not
                taken.append(model.resolve())

    def _refuse_to_replace_with_worse(self, job: Job) -> None:
        """Refuse to overwrite a file with a worse model. It may be the only copy, or the one in use."""
        assert job.result
        before = job.result.before.loss if job.result.before else None
        after = job.result.after.loss
        exists = any(named_for(self.output, zipped).is_file() for zipped in (False, True))
        if exists and before is not None and after is not None and after > before:
            detail = (
                f"The loss rose from {before:.6g} to {after:.6g}, so {str(self.output)!r} was left as it is. Leave the "
                "rate to auto, or write to a new file."
            )
            raise JobFailed(job.model_copy(update={"error": Notice(code="requirement_not_met", detail=detail)}))

    def _submit(self, client: Client) -> Job:
        inputs, spec = self.inputs, self.spec
        return client.submit(
            inputs.model,
            inputs.data,
            validation_data=inputs.validation,
            preserve_data=inputs.preserved,
            upload_options=inputs.options,
            **spec,
        )

    def _save_plot(self, client: Client, job: Job) -> None:
        try:
            if self.plot:
                client.plot(job).save(self.plot)
        except OnnxfitError as error:  # the job's own outcome matters more
            self.plot = None
            self.out.warn([Notice(code=error.code, detail=error.detail)])

    def _save_images(self, client: Client, job: Job) -> None:
        try:
            if self.images:
                client.job_images(job).save(self.images)
        except OnnxfitError as error:
            self.images = None
            self.out.warn([Notice(code=error.code, detail=error.detail)])

    @contextmanager
    def _on_service(self, url: str) -> Iterator[Client]:
        """Provide a client of a remote service. An interrupt cancels the job."""
        with Client(url, progress=self.progress) as client:
            try:
                yield client
            except Interrupted as stop:
                unknown = "If the upload was complete, the job may have been queued: see `onnxfit list`."
                stop.advice = _cancel(url, self.job) if self.job else unknown
                raise
            except OnnxfitError as error:
                if self.job and not isinstance(error, JobFailed):
                    error.detail += f" The job is not lost: `onnxfit download {self.job.id} -o FILE` waits for it."
                raise

    @contextmanager
    def _on_this_machine(self, service: LocalService) -> Iterator[Client]:
        """Provide a client of a private service. Its folder is kept if the same command could resume the job."""
        from onnxfit.cli.runs import run_folder  # it locks in a way that Windows, where --url works, lacks

        with run_folder(self.spec, *self.inputs.identity()) as folder:
            has_earlier_run = bool(folder and (folder / "onnxfit.db").exists())
            is_kept = False
            try:
                with local_client(Client, service, folder, self.progress) as client:
                    if has_earlier_run:
                        self.job = self._earlier_job(client)
                        has_earlier_run = False  # from here on, `self.job` says whether there is anything to keep
                    try:
                        yield client
                    except Interrupted:
                        if self.job and folder:
                            print("Writing a checkpoint. Ctrl-C again stops at once.", file=sys.stderr)
                        raise
                    service.close(gently=False)  # the model is written, so nothing there is worth waiting for
            except BaseException as stop:
                is_over = isinstance(stop, JobFailed) and not _is_worth_resuming(stop.job)
                is_kept = bool(folder and (has_earlier_run or self.job)) and not is_over
                advice = f"Run the same command again to go on from here, or delete {folder} to start anew."
                if is_kept and isinstance(stop, Interrupted):
                    stop.advice = advice
                elif is_kept and isinstance(stop, OnnxfitError):
                    stop.detail += f" {advice}"
                raise
            finally:
                if folder and not is_kept:
                    shutil.rmtree(folder, ignore_errors=True)

    def _earlier_job(self, client: Client) -> Job | None:
        """Find the job of an earlier run of this command, if it can continue.

        A job that was stopped resumes by itself. One that failed needs a new job, which resumes from its checkpoint.
        """
        for earlier in client.jobs():
            step = earlier.checkpoint.step if earlier.checkpoint else 0
            if earlier.status == "failed" and not earlier.checkpoint:
                continue
            try:
                job = self._resume(client, earlier) if earlier.status == "failed" else earlier
            except (InvalidInput, Conflict) as refusal:
                detail = f"The run that stopped at step {step:,} cannot go on. {refusal.detail}"
                self.out.warn([Notice(code=refusal.code, detail=detail)])
            else:
                self.out.line(f"Going on with the run that stopped at step {step:,}.")
                return job
        return None

    def _resume(self, client: Client, failed: Job) -> Job:
        """Submit a job that resumes a failed one, with the choices that it had made."""
        spec: dict[str, Any] = failed.spec.model_dump(mode="json") | {"resume_from": failed.id}
        return client.submit(failed.spec.model_id, failed.spec.dataset_id, **spec)


def _is_worth_resuming(failed: Job) -> bool:
    """Whether a failed job may succeed from a checkpoint: its own, or that of the job which it resumed."""
    has_checkpoint = failed.checkpoint or failed.spec.resume_from
    return bool(has_checkpoint and failed.error and failed.error.code in _WORTH_RESUMING)


def _cancel(url: str, job: Job) -> str:
    """Cancel a job, and say what became of it. The timeouts are short, since whoever pressed Ctrl-C is waiting."""
    with suppress(OnnxfitError), Client(url, timeout=10, retry_seconds=0) as client:
        with suppress(Conflict):  # it has ended
            client.cancel(job)
        return after_cancel(client.job(job, wait=8))
    return f"The job may still be running. `onnxfit cancel {job.id}` stops it."
