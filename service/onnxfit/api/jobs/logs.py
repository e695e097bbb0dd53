"""The route of a job's log."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse

from onnxfit.api.context import Service
from onnxfit.api.http.parameters import DEFAULT_LIMIT, Cursor, Id
from onnxfit.logs import for_a_terminal, timestamp
from onnxfit.schemas.resources import LogLine, Page
from onnxfit.store.jobs import logs, records
from onnxfit.store.jobs.logs import MOST_LINES

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

Lines = Annotated[
    int | None,
    Query(ge=1, le=MOST_LINES, description=f"The most lines to return. Default: {DEFAULT_LIMIT}, or all as text."),
]


@router.get("/{id}/logs", response_model=Page[LogLine], responses={200: {"content": {"text/plain": {}}}})
def get_job_logs(
    service: Service,
    id: Id,
    format: Annotated[Literal["json", "text"], Query(description="The format: a JSON page, or plain text.")] = "json",
    cursor: Cursor = None,
    limit: Lines = None,
) -> Page[LogLine] | Response:
    """Get a job's log: its attempts, checkpoints, warnings and end, and what its process printed.

    JSON lists the newest line first, and text the oldest. A long log keeps its first and its latest lines, and a line
    between them says how many were dropped.
    """
    with service.database.read() as tx:
        records.get(tx, id)
        default_limit = DEFAULT_LIMIT if format == "json" else MOST_LINES
        page = logs.page(tx, id, cursor, limit or default_limit)
    if format == "json":
        return page
    return PlainTextResponse(
        "".join(map(_as_text, reversed(page.items))), headers={"X-Content-Type-Options": "nosniff"}
    )


def _as_text(line: LogLine) -> str:
    return (
        f"{timestamp(line.created_at)} {line.level.upper():7} [attempt={line.attempt}] {for_a_terminal(line.message)}\n"
    )
