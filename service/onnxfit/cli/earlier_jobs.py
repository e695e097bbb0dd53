"""Decides what a new job takes from an earlier job that is given as its spec."""

from typing import Any

from onnxfit.errors import InvalidSpec
from onnxfit.schemas.descriptions import Notice

# A resolved spec has all of these fields, which a spec that someone wrote hardly ever does.
_ALWAYS_RESOLVED = {"inputs", "preprocess", "losses", "groups", "penalty", "seed", "shuffle"}
_OF_ONE_RUN = ("name", "resume_from", "mismatch")
_CHOSEN_FOR_THE_FILES = (
    *("part", "inputs", "preprocess", "classes", "losses", "metrics", "optimizer", "schedule", "epochs"),
    *("batch_norm", "keep_zeros", "absent_classes", "keep_best", "back_off", "oversample"),
)
_CHOSEN_IN_SECTIONS = {
    "head": ("classes", "numbered", "kind", "output", "pooling", "one_channel"),
    "validation": ("folds", "refit", "by_time", "part"),
}


def is_job(content: dict[str, Any]) -> bool:
    """Whether a file holds a whole job, as `--json` prints one. No spec has these fields."""
    return {"id", "spec"} <= content.keys()


def spec_to_repeat(job: dict[str, Any]) -> tuple[dict[str, Any], list[Notice]]:
    """Return the spec that a job's user asked for, to train afresh, and warnings about what could not be kept."""
    request = job.get("request") or job["spec"]  # a job from 0.1.0 has none
    if not isinstance(request, dict):
        raise InvalidSpec("The job that was given as a spec has no fields under `request` or `spec`.")
    spec = _without(request, _OF_ONE_RUN)
    if not _is_resolved(spec):
        return spec, []
    detail = (
        "That job does not record which settings you gave and which were chosen for it. So its optimizer, rate, "
        "length, inputs, classes and losses are chosen anew. To keep them all, give only its `spec`."
    )
    return _without_choices(spec), [Notice(code="choices_made_anew", detail=detail)]


def warnings_on_copy(spec: dict[str, Any]) -> list[Notice]:
    """Warn if the spec is a job's resolved one. Its choices apply as they are, which seldom suits other files."""
    if not _is_resolved(spec):
        return []
    resumes = f" It also goes on from {spec['resume_from']}." if spec.get("resume_from") else ""
    detail = (
        f"The spec is an earlier job's, with the rate, inputs and classes that suited that job's files.{resumes} For "
        "other files, give --spec the whole job, as `onnxfit show JOB --json` prints it."
    )
    return [Notice(code="resolved_spec", detail=detail)]


def _is_resolved(spec: dict[str, Any]) -> bool:
    return spec.keys() >= _ALWAYS_RESOLVED


def _without_choices(resolved: dict[str, Any]) -> dict[str, Any]:
    spec = _without(resolved, _CHOSEN_FOR_THE_FILES)
    for section, fields in _CHOSEN_IN_SECTIONS.items():
        spec[section] = _without(spec.get(section), fields)
    if isinstance(spec["groups"], list):
        spec["groups"] = [_without(group, ("optimizer", "schedule")) for group in spec["groups"]]
    return spec


def _without(section: Any, fields: tuple[str, ...]) -> Any:
    """Remove `fields` from a section. Anything else is returned as it is, for the spec's validation to refuse."""
    if not isinstance(section, dict):
        return section
    return {field: value for field, value in section.items() if field not in fields}
