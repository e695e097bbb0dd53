"""Scores a model on a dataset in onnxruntime, with no training."""

from onnxfit.errors import InvalidSpec
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.planning.planner import plan_evaluation
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.schemas.resources import Evaluation
from onnxfit.schemas.tasks import Evaluate
from onnxfit.spec import EvaluationSpec
from onnxfit.training.evaluation.forecasts import last_value_scores, sample_forecasts
from onnxfit.training.evaluation.label_check import where_labels_differ
from onnxfit.training.evaluation.scoring import by_reference, evaluate


@Evaluate.implementation
def score_model(task: Evaluate) -> Evaluation:
    plan = plan_evaluation(task.spec, task.files, task.scratch)
    examples = plan.examples
    runner = reference_runner_for(plan.model, [term.reading for term in examples.terms])
    network = by_reference(runner, examples)
    try:
        measured = evaluate(plan.spec, plan.reported, network, examples)
    except ReferenceRunFailed as failure:
        raise InvalidSpec(f"The model failed on this data in onnxruntime: {failure}", "model_fails") from failure
    breakdown = measured.breakdown()
    breakdown.last_value = last_value_scores(plan.spec, plan.reported, examples)
    breakdown.forecasts = sample_forecasts(plan.spec, network, examples)
    return Evaluation(
        spec=EvaluationSpec(**{field: getattr(plan.spec, field) for field in EvaluationSpec.model_fields}),
        rows=len(examples.rows),
        scores=measured.finite_scores(),
        warnings=[*plan.warnings, *filter(None, [runner.warning]), *where_labels_differ(plan, measured)],
        **dict(breakdown),
    )
