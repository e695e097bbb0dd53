"""Warns when training a new head changes an output that the file still has, and that no loss looks after."""

from onnxfit.errors import listed
from onnxfit.graph.gradient_flow import downstream
from onnxfit.planning.head.build import StartingModel
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import JobSpec
from onnxfit.transformer_names import without_cache_outputs


def spoiled_outputs(spec: JobSpec, start: StartingModel, trained: list[str]) -> list[Notice]:
    """`trained` are the file's weights that change. `spec` has its losses filled in."""
    program = start.model.program
    shared = set(trained) - set(start.head_weights)
    if not spec.head or not shared:
        return []
    changed, of_the_head = downstream(program, shared), downstream(program, set(start.head_weights))
    learned = {loss.output for loss in spec.losses}
    outputs = without_cache_outputs(program.graph.outputs)
    spoiled = [name for name in outputs if name in changed and name not in of_the_head and name not in learned]
    if not spoiled or any(loss.kind == "detection" for loss in spec.losses):  # its boxes are learned with its scores
        return []
    detail = (
        f"The layers below the new head train too, so the file's old output {listed(spoiled)} changes, and may get "
        "worse for its own task. If anything still reads it, keep the original file for that, or train the head alone "
        'with "freeze": ["*"].'
    )
    return [Notice(code="outputs_change", detail=detail)]
