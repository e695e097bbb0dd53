"""Parameters that several routes share, and the checks on every URL."""

from typing import Annotated

from fastapi import Header, Path, Query, Request

from onnxfit.errors import InvalidInput, listed
from onnxfit.spec.reading import check_text

MAX_NAME_LENGTH = 255

Id = Annotated[str, Path(description="The `id` that was returned when it was created.")]
Cursor = Annotated[str | None, Query(pattern=r"^[0-9]{1,18}$", description="The `next_cursor` of the previous page.")]
Limit = Annotated[int, Query(ge=1, le=1000, description="The most items on a page.")]
Name = Annotated[
    str | None,
    Query(min_length=1, max_length=MAX_NAME_LENGTH, description="The file name to store. Default: the `file` part's."),
]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        pattern=r"^[ -~]{1,255}$",
        description="A key that makes a retry safe: for a day, the same key and body get the first response again.",
    ),
]
DEFAULT_LIMIT = 100


async def check_url(request: Request) -> None:
    """Refuse unknown or repeated query keys, and text that cannot be stored.

    Only the keys that a route declares directly are known, so do not declare any in a dependency.
    """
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
