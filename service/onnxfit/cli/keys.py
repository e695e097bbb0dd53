"""`onnxfit keys`. It works on the database itself, so it needs no running server and no key."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxfit.cli.failures import running_service_code
from onnxfit.cli.options import AsJson, DataDir

if TYPE_CHECKING:
    import sqlalchemy as sa

app = typer.Typer(
    help="Make, list and revoke access keys.\n\nRun it where the service's database is.", no_args_is_help=True
)


@app.command()
def create(
    project: Annotated[str, typer.Option(help="The project that the key gives access to.")] = "default",
    name: Annotated[str, typer.Option(help="A note on who holds it.")] = "",
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Make a key and print it. It cannot be shown again."""
    with _transaction(data_dir) as tx:
        from onnxfit.store.catalog import keys

        key, secret = keys.create(tx, project, name)
        place = tx.engine.url.database
    typer.echo(json.dumps(key.model_dump(mode="json") | {"key": secret}) if as_json else secret)
    typer.echo(f"Made {key.id} for the project {project} in {place}. Send it as `Authorization: Bearer KEY`.", err=True)


@app.command("list")
def list_keys(
    project: Annotated[str | None, typer.Option(help="List only this project's keys.")] = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """List the keys, newest first, without their secrets."""
    from onnxfit.cli.printing import Printer

    with _transaction(data_dir) as tx:
        from onnxfit.store.catalog import keys

        listed = keys.every(tx, project)
    if as_json:
        typer.echo(json.dumps([key.model_dump(mode="json") for key in listed]))
        return
    rows = []
    for key in listed:
        dates = (f"{time:%Y-%m-%d}" if time else "" for time in (key.created_at, key.revoked_at))
        rows.append([key.id, key.project, key.name, key.ends_with, *dates])
    Printer().table(["id", "project", "name", "ends with", "created", "revoked"], rows)


@app.command()
def revoke(
    id: Annotated[str, typer.Argument(help="The key's id, as `onnxfit keys list` shows it.")], data_dir: DataDir = None
) -> None:
    """Stop a key from working, at once. Its project's jobs and files stay."""
    with _transaction(data_dir) as tx:
        from onnxfit.store.catalog import keys

        key = keys.revoke(tx, id)
    typer.echo(f"Revoked {key.id} of the project {key.project}.")


@contextmanager
def _transaction(data_dir: Path | None) -> Iterator["sa.Connection"]:
    with running_service_code():
        from onnxfit.serving.process import settings_with
        from onnxfit.store import open_database

        with open_database(settings_with(data_dir=data_dir)).write() as tx:
            yield tx
