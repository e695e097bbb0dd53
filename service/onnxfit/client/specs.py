"""Makes JSON of a spec and of upload options, and checks them before a large file is sent."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from onnxfit.errors import InvalidInput, InvalidSpec, first_line
from onnxfit.spec.base import Section
from onnxfit.spec.reading import spec_from
from onnxfit.spec.tables import TableOptions

_IDS = ("model_id", "dataset_id")


def checked_spec(kind: type[Section], given: Mapping[str, Any], *, validates_elsewhere: bool = False) -> dict[str, Any]:
    """Validate a spec and return it as JSON. The ids are dropped, so that an earlier job's can serve other files."""
    spec = {field: value for field, value in spelt_out(as_json(given)).items() if field not in _IDS}
    whole = with_validation_on(spec, "") if validates_elsewhere else spec
    spec_from(kind, whole | dict.fromkeys(_IDS, ""))
    return spec


def spelt_out(given: dict[str, Any]) -> dict[str, Any]:
    """Expand the shorthands: `learning_rate`, `loss`, an optimizer's or a schedule's bare kind, and a bare fraction."""
    spec = dict(given)
    for section in ("optimizer", "schedule"):
        if isinstance(spec.get(section), str):
            spec[section] = {"kind": spec[section]}
    if isinstance(spec.get("validation"), float):
        spec["validation"] = {"fraction": spec["validation"]}
    if "loss" in spec:
        if "losses" in spec:
            raise InvalidSpec("Give either `loss` or `losses`.")
        loss = spec.pop("loss")
        spec["losses"] = [{"kind": loss} if isinstance(loss, str) else loss]
    if "learning_rate" in spec and isinstance(optimizer := spec.get("optimizer", {}), dict):
        spec["optimizer"] = optimizer | {"learning_rate": spec.pop("learning_rate")}
    return spec


def with_validation_on(spec: dict[str, Any], dataset_id: str) -> dict[str, Any]:
    """Return the spec with validation on this dataset, in place of any split."""
    given = spec.get("validation")
    if given in (None, "auto"):
        given = {}
    if not isinstance(given, dict):
        return spec  # for the check to refuse
    unsplit = {"fraction": None, "refit": False, "folds": None, "by_time": None}
    return spec | {"validation": given | unsplit | {"dataset_id": dataset_id}}


def checked_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Validate upload options, and return them as JSON."""
    options = as_json(given or {})
    try:
        spec_from(TableOptions, options)
    except InvalidSpec as error:
        raise InvalidInput(f"The upload option {error.detail}") from None
    return options


def as_json(given: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return to_jsonable_python(dict(given), fallback=_listed)
    except (PydanticSerializationError, TypeError, ValueError) as error:
        raise InvalidSpec(f"A value cannot be written as JSON: {first_line(error)}") from None


def _listed(value: Any) -> Any:
    """Convert NumPy's arrays and numbers, and data frames, to plain Python values."""
    if not hasattr(value, "__array__"):
        raise TypeError(f"it is a {type(value).__name__}.")
    return value.__array__().tolist()
