"""Parameters that several routes share, and the checks on every URL."""

from typing import Annotated

from fastapi import Header, Path, Query, Request

from onnxfit.errors import InvalidInput, listed
from onnxfit.spec.reading import check_text

MAX_NAME_LENGTH = 255

Id = Annotated[str, Path(description="As given when it was created.")]
Cursor = Annotated[str | None, Query(pattern=r"^[0-9]{1,18}$", description="`next_cursor` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=1000, description="The most items on a page.")]
Name = Annotated[
    str | None,
    Query(min_length=1, max_length=MAX_NAME_LENGTH, description="Its file name. Default: the `file` part's."),
]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        pattern=r"^[ -~]{1,255}$",
        description="Makes a retry safe: for a day, the same key and body get the first answer again.",
    ),
]
DEFAULT_LIMIT = 100


async def check_url(request: Request) -> None:
    """A misspelt query key is refused, never ignored. So routes declare theirs directly, not in dependencies."""
    known: list[str] = []
    for parameter in request.scope["route"].dependant.query_params:
        known += getattr(parameter.field_info.annotation, "model_fields", [parameter.alias])  # a model has many keys
    for key in request.query_params:
        if key not in known:
            raise InvalidInput(f"This route has no query key {key[:100]!r}. It takes {listed(known)}.")
        if len(request.query_params.getlist(key)) > 1:
            raise InvalidInput(f"The query key {key!r} is given more than once.")
    for key, value in [*request.path_params.items(), *request.query_params.items()]:
        check_text(key, value)
