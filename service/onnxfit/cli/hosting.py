"""The commands for whoever runs a service."""

from pathlib import Path
from typing import Annotated

import typer

from onnxfit.cli.failures import running_service_code
from onnxfit.cli.options import DataDir, option

app = typer.Typer()

PerGpu = Annotated[bool | None, typer.Option("--per-gpu", help="Start a worker for each GPU, not one for all.")]


@app.command()
def serve(
    host: Annotated[str | None, option("--host", "ADDRESS", "The address to listen on.", default="127.0.0.1")] = None,
    port: Annotated[int | None, option("--port", "N", "The port to listen on.", default="8000")] = None,
    data_dir: DataDir = None,
    workers: Annotated[int | None, option("--workers", "N", "Embedded workers; 0 for none.", default="1")] = None,
    per_gpu: PerGpu = None,
) -> None:
    """Run the API, the dashboard and embedded workers.

    It migrates the database first. Further settings are ONNXFIT_* variables.
    """
    with running_service_code():
        from onnxfit.serving.children import lasting_forkserver
        from onnxfit.serving.listening import open_listeners
        from onnxfit.serving.process import service_process, settings_with
        from onnxfit.serving.rehearsals import rehearsing_jobs

        settings = settings_with(host=host, port=port, data_dir=data_dir, workers=workers, worker_per_gpu=per_gpu)
        listeners = open_listeners(settings)
        with (
            lasting_forkserver(with_api=True) as server,
            service_process(settings) as process,
            rehearsing_jobs(process, server, with_api=True),
        ):
            from onnxfit.serving.server import run_server

            run_server(process, listeners)


@app.command()
def worker(
    data_dir: DataDir = None,
    device: Annotated[
        str | None, option("--device", "DEVICE", "cpu or cuda:N.", default="all that are present")
    ] = None,
    per_gpu: PerGpu = None,
) -> None:
    """Run one more worker, on the API's database and storage."""
    with running_service_code():
        from onnxfit.serving.children import lasting_forkserver
        from onnxfit.serving.process import service_process, settings_with
        from onnxfit.serving.rehearsals import rehearsing_jobs

        settings = settings_with(data_dir=data_dir, device=device, worker_per_gpu=per_gpu)
        with (
            lasting_forkserver(with_api=False) as server,
            service_process(settings) as process,
            rehearsing_jobs(process, server, with_api=False),
        ):
            from onnxfit.worker import run_workers

            run_workers(process.store, settings, 1, process.stop)


@app.command()
def backup(
    dest: Annotated[Path, typer.Argument(help="The folder to make. It must not exist yet.")], data_dir: DataDir = None
) -> None:
    """Copy the database and the stored files.

    They are copied as they are at one moment, so the service may keep running.
    """
    with running_service_code():
        from onnxfit.serving.process import settings_with
        from onnxfit.store.backup import back_up

        contents = back_up(settings_with(data_dir=data_dir), dest)
    typer.echo(f"Saved {contents} in {dest}.")


@app.command()
def restore(
    source: Annotated[Path, typer.Argument(help="A folder that `onnxfit backup` made.")], data_dir: DataDir = None
) -> None:
    """Fill an empty database and storage from a backup.

    A backup of SQLite can be restored into PostgreSQL, and the other way round.
    """
    with running_service_code():
        from onnxfit.serving.process import settings_with
        from onnxfit.store.backup import restore_from

        contents = restore_from(settings_with(data_dir=data_dir), source)
    typer.echo(f"Restored {contents}.")
