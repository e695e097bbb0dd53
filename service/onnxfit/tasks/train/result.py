"""Measures the uploaded file and the retrained one in onnxruntime, and decides which of them a job returns."""

import math
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxfit.data.windows.columns import windows_in
from onnxfit.errors import TrainingFailed, listed
from onnxfit.graph.estimators.mirrored_rows import mirrored_weights
from onnxfit.graph.files import OnnxFile, StoredModel, new_folder, open_model
from onnxfit.graph.reference_runner import ReferenceRunner
from onnxfit.graph.stored import Array
from onnxfit.planning.mismatch.sample import work_per_row
from onnxfit.planning.plan import Plan
from onnxfit.planning.validation.windows import units_of_evidence
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.schemas.descriptions import Forecast, Outcome, Phase, Preserved
from onnxfit.schemas.job_protocol import Report, Retrained
from onnxfit.system.liveness import Stopped, stoppable
from onnxfit.tasks.models import describe_file
from onnxfit.tasks.train.answers import sample_answers
from onnxfit.tasks.train.context import Attempt
from onnxfit.training.disk import require_room
from onnxfit.training.evaluation import requirements
from onnxfit.training.evaluation.comparison import finds_less, has_too_few_rows, is_clearly_better
from onnxfit.training.evaluation.forecasts import behind_the_last_value, last_value_scores, sample_forecasts
from onnxfit.training.evaluation.joined_batches import steps_to_join
from onnxfit.training.evaluation.output_invariants import broken_invariants
from onnxfit.training.evaluation.scoring import Measurement, Scorer, by_reference, evaluate_file
from onnxfit.training.evaluation.verification import MOST_ROWS_COMPARED, verify, verify_loss_graphs
from onnxfit.training.loop import divergence
from onnxfit.training.objective.module import free_weights
from onnxfit.training.writing.values import trained_values

_MOST_WORK_BEFORE_TRAINING = 2**32  # multiplications, for the check and again for the scores
_FEWEST_ROWS_CHECKED = 2
_FEWEST_ROWS_TO_WARN, _MOST_ROWS_TO_WARN = 32, 256


@dataclass(frozen=True)
class _ScoredFile:
    """A file with its scores."""

    path: Path
    model: OnnxFile
    scores: Measurement  # with folds, on rows that it was trained on
    on_old_rows: Measurement | None
    forecasts: list[Forecast] | None


class ResultCheck:
    """Checks and scores the uploaded file and the retrained one, and chooses which to return.

    Call its methods in order. Each reads the module's weights as they are at that time.
    """

    _before: Measurement  # the uploaded file's scores
    _old_rows_before: Measurement | None
    _forecasts_before: list[Forecast] | None

    def __init__(self, plan: Plan, module: OnnxModule, attempt: Attempt) -> None:
        self._plan, self._module, self._attempt = plan, module, attempt
        # With a new head there is no original to go back to.
        self._may_keep_original = bool(plan.spec.keep_best) and not plan.spec.head
        self._starts_from_upload = plan.spec.init == "keep" and not plan.spec.head
        self._fold_scorer = Scorer(plan.spec, plan.reported, plan.measured)
        self._has_checked_upload = self._has_scored_upload = False
        self._result: _ScoredFile | None = None
        self._result_folder = new_folder(attempt.scratch)
        self._forecasts_of_a_fold: list[Forecast] | None = None
        self._fault: TrainingFailed | None = None

    def check_upload(self) -> None:
        """Check the module against the uploaded file. If that is quick, score the file too.

        For a large model this is a first look, on few rows. `write_result` compares a whole batch.
        """
        plan = self._plan
        self._attempt.phases.begin(Phase.CHECKING_UPLOAD)
        require_room(plan, self._attempt.scratch, self._checkpoints_to_come())
        quick_rows = int(_MOST_WORK_BEFORE_TRAINING / work_per_row(plan.model, plan.train))
        # A job that is stopped here continues, to save a checkpoint at step 0.
        with suppress(Stopped), stoppable(self._attempt.stop_requested):
            verify_loss_graphs(plan)
            what = "the model with its new head" if plan.spec.head else "the uploaded model"
            rows = plan.train.quickest(min(max(quick_rows, _FEWEST_ROWS_CHECKED), MOST_ROWS_COMPARED))
            runner = self._verified_runner(replace(plan, train=rows), plan.model, what)
            measured = plan.measured
            if sum(len(part.rows) for part in (measured, plan.preserved) if part) <= quick_rows:
                self._score_upload(runner)
            elif quick_rows >= _FEWEST_ROWS_TO_WARN and self._starts_from_upload:
                self._attempt.phases.begin(Phase.SCORING_UPLOAD)
                sample = measured.sample(min(quick_rows, _MOST_ROWS_TO_WARN), plan.spec.seed)
                # A sample may lack the rare rows that a constant guess gets wrong, so only all rows can warn.
                if evaluate_file(plan, self._module, runner, sample).far_off():
                    self._score_upload(runner)
            self._has_checked_upload = True

    def score_upload(self) -> None:
        """Score the uploaded file, unless `check_upload` has. Training does not need its scores, so they can wait."""
        if not self._has_checked_upload:
            raise Stopped
        if not self._has_scored_upload:
            with stoppable(self._attempt.stop_requested):
                self._score_upload(reference_runner_for(self._plan.model, self._plan.readings))

    def _score_upload(self, runner: ReferenceRunner) -> None:
        self._attempt.phases.begin(Phase.SCORING_UPLOAD)
        self._before = evaluate_file(self._plan, self._module, runner, self._plan.measured)
        self._old_rows_before = self._on_old_rows(runner)
        self._forecasts_before = self._forecasts(runner)
        self._has_scored_upload = True
        self._warn_if_far_off(self._before)

    def write_result(self) -> None:
        """Write the trained weights into a copy of the file, check that, and score it."""
        with stoppable(self._attempt.stop_requested):
            self._write_and_score()

    def _write_and_score(self) -> None:
        plan, module = self._plan, self._module
        self._attempt.phases.begin(Phase.WRITING)
        weights = trained_values(plan, module)
        if broken := [name for name, values in weights.items() if not np.isfinite(values).all()]:
            self._disqualify(divergence(f"The weights {listed(broken)} grew past what the file's type can hold"))
            return
        path = plan.source.write_back(weights, plan.metadata(), self._result_folder)
        self._attempt.phases.begin(Phase.CHECKING_RESULT)
        model = StoredModel(path, configs=plan.source.configs).open()
        runner = self._verified_runner(plan, model, "the retrained model")
        if violations := broken_invariants(plan, model):
            detail = f"{violations[0]} No model is returned. Lower the rate, or `freeze` tensors that are not weights."
            self._disqualify(TrainingFailed(detail, "structure_broken"))
            return
        self._attempt.phases.begin(Phase.SCORING_RESULT)
        scores = evaluate_file(plan, module, runner, plan.measured)
        self._result = _ScoredFile(path, model, scores, self._on_old_rows(runner), self._forecasts(runner))

    def score_fold(self, fold: int) -> None:
        """Measure a fold's weights, as a file, on the rows that it held out."""
        plan, folder = self._plan, new_folder(self._attempt.scratch)
        model = open_model(plan.source.write_back(trained_values(plan, self._module), {}, folder))
        _, held_out = plan.fold(fold)
        with stoppable(self._attempt.stop_requested):
            joined = steps_to_join(plan, self._module, held_out)
            runner = reference_runner_for(model, plan.readings)
            self._fold_scorer.add(by_reference(runner, held_out), held_out, joined)
            if fold == 0:  # the returned model has seen these rows, and would look better on them than it is
                self._forecasts_of_a_fold = self._forecasts(runner)
        shutil.rmtree(folder)

    def verdict(self, best_epoch: int | None) -> Retrained:
        """Return the retrained model, or the uploaded weights if they win. Fails a job that misses `require`."""
        plan, spec, result = self._plan, self._plan.spec, self._result
        free_weights(self._module)  # describing a model reads its tensors, which must not raise the job's peak
        if result is None:
            return self._original()
        after = self._fold_scorer.measured() if plan.folds else result.scores
        if not math.isfinite(after.scores["loss"] + result.scores.scores["loss"]):
            self._disqualify(divergence("The retrained model's loss is not finite"))
            return self._original()
        # Epoch 0 of a job with `resume_from` is the upload only if it took over the other job's baseline.
        began_at_upload = not spec.resume_from or result.scores.scores["loss"] == self._before.scores["loss"]
        is_the_upload = best_epoch == 0 and self._starts_from_upload and began_at_upload
        if is_the_upload:
            return self._original()
        if self._may_keep_original and not self._wins(result, after):
            return self._original(after)

        before = self._before
        if not spec.head and after.scores["loss"] > before.scores["loss"]:
            rise = f"{before.scores['loss']:.4g} to {after.scores['loss']:.4g}"
            self._attempt.warn("got_worse", f"The loss rose from {rise}. Try a lower rate, or leave it to `auto`.")
        elif not spec.head and finds_less(before, after):
            self._attempt.warn(
                "got_worse",
                "The loss fell, but the boxes or the masks got worse. Try more epochs, or for masks `dice`.",
            )
        if self._forgets(result):
            self._attempt.warn(
                "old_rows_got_worse",
                "The model lost more than `preserve.max_drop` on the old rows; see `result.preserved`. Try a lower "
                "rate, a larger `preserve.share`, or more old rows.",
            )
        outcome = self._outcome(after, result.on_old_rows, best_epoch, kept_original=False)
        outcome.forecasts = self._forecasts_of_a_fold or result.forecasts
        outcome.answers = sample_answers(plan, result.model, self._attempt.assignment.files)
        return Retrained(describe_file(result.path, result.model), outcome)

    def _wins(self, result: _ScoredFile, after: Measurement) -> bool:
        """Whether the retrained weights should replace the uploaded ones."""
        if has_too_few_rows(self._plan):
            return False
        # Folds are other runs, which may have gone well where the returned one did not.
        if result.scores.scores["loss"] >= self._before.scores["loss"]:
            return False
        return not self._forgets(result) and is_clearly_better(self._before, after, self._units())

    def _forgets(self, result: _ScoredFile) -> bool:
        """Whether the result lost more than `preserve.max_drop` on the old rows."""
        preserve, before, after = self._plan.spec.preserve, self._old_rows_before, result.on_old_rows
        if not (preserve and before and after):
            return False
        return before.summary().quality - after.summary().quality > preserve.max_drop

    def _units(self) -> Array | None:
        """Label each measured row with its unit of independent evidence, for the t-test.

        Returns None if the rows were trained on, where a test of significance would mean nothing.
        """
        plan = self._plan
        if plan.measured_on == "train":
            return None
        rows = plan.measured.rows
        if windows := windows_in(plan.measured.dataset):
            return units_of_evidence(windows, rows)
        if not any(term.is_one_number for term in plan.train.terms):
            if plan.units is None:
                return rows
            return plan.units[rows]
        parts = [held for _, held in plan.folds] or [rows]  # such a loss is known only for whole batches
        return np.concatenate([held[np.arange(len(held)) // plan.spec.batch_size] for held in parts])

    def _original(self, rejected: Measurement | None = None) -> Retrained:
        """Return the uploaded weights as the job's result, with a warning that says why."""
        plan = self._plan
        cause = "Nothing beat the uploaded weights."
        if rejected:
            old, new = self._before.scores["loss"], rejected.scores["loss"]
            cause += f" Training took the loss from {old:.4g} to {new:.4g}"
            cause += f", but {len(plan.measured.rows):,} measured rows did not show a clear gain." if new < old else "."
        if self._fault:
            cause = self._fault.detail.partition(". ")[0] + "."  # its first sentence
        self._attempt.warn("kept_original", f"{cause} The model comes back with the weights that it had.")
        shutil.rmtree(self._result_folder)  # the job was given no room for both
        # Planning mends mirrored rows that have drifted apart, and those are the ones that were measured.
        program = plan.model.program
        mended = {name: program.stored[name].read() for name in mirrored_weights(program)}
        upload = StoredModel(self._attempt.assignment.files[plan.spec.model_id])  # without any nodes that LoRA added
        path = upload.write_back(mended, plan.metadata(), self._attempt.scratch)
        best_epoch = 0 if plan.validation else None
        outcome = self._outcome(self._before, self._old_rows_before, best_epoch, kept_original=True)
        outcome.forecasts = self._forecasts_before
        outcome.answers = sample_answers(plan, None, self._attempt.assignment.files)
        return Retrained(describe_file(path, StoredModel(path, configs=plan.source.configs).open()), outcome)

    def _outcome(
        self, after: Measurement, on_old: Measurement | None, best_epoch: int | None, kept_original: bool
    ) -> Outcome:
        """Describe the result for the user. Fails a job that misses `require`."""
        plan, before = self._plan, self._before
        if useless := after.no_better_than_a_constant():
            self._attempt.warn(
                "no_better_than_constant",
                f"On {listed(useless)}, the model does no better than always giving the same answer. Check the target "
                "and the inputs' order and units, or add rows.",
            )
        breakdown = after.breakdown()
        breakdown.last_value = last_value_scores(plan.spec, plan.reported, plan.measured)
        for notice in behind_the_last_value(after, breakdown.last_value):
            self._attempt.warn(notice.code, notice.detail)
        requirements.check(plan.spec.require, before.scores, after.scores, kept_original)
        preserved = None
        if plan.preserved and self._old_rows_before and on_old:
            old_before, old_after = self._old_rows_before.finite_scores(), on_old.finite_scores()
            preserved = Preserved(rows=len(plan.preserved.rows), before=old_before, after=old_after)
        is_no_better = after.scores["loss"] >= before.scores["loss"] or finds_less(before, after)
        return Outcome(
            before=None if plan.spec.head else before.finite_scores(),
            after=after.finite_scores(),
            measured_on=plan.measured_on,
            improved=not kept_original and not is_no_better,
            kept_original=kept_original,
            trained_weights=[] if kept_original else plan.trained_in_file,
            best_epoch=best_epoch,
            preserved=preserved,
            **dict(breakdown),
        )

    def _disqualify(self, fault: TrainingFailed) -> None:
        """Rule out the trained weights. That fails a job that has no original to fall back on."""
        if not self._may_keep_original:
            raise fault
        self._fault = fault

    def _on_old_rows(self, runner: ReferenceRunner) -> Measurement | None:
        """Score a file on the rows of `preserve`, if the job has any."""
        if not self._plan.preserved:
            return None
        return evaluate_file(self._plan, self._module, runner, self._plan.preserved)

    def _forecasts(self, runner: ReferenceRunner) -> list[Forecast] | None:
        """A file's forecasts of the latest measured windows, if the job has windows."""
        plan = self._plan
        if not plan.spec.window:
            return None
        latest = plan.fold(0)[1] if plan.folds else plan.validation or plan.train
        return sample_forecasts(plan.spec, by_reference(runner, latest), latest)

    def _verified_runner(self, plan: Plan, model: OnnxFile, what: str) -> ReferenceRunner:
        """Open a file in onnxruntime, and fail the job unless the module computes the same outputs."""
        runner = reference_runner_for(model, plan.readings)
        if runner.warning:
            self._attempt.channel.send(Report(warnings=[runner.warning]))
        verify(plan, self._module, model, runner, what)
        return runner

    def _checkpoints_to_come(self) -> int:
        """How many more checkpoints the disk must have room for. A job may hold two at once."""
        earlier = self._attempt.earlier
        if not earlier:
            return 2
        if earlier.is_finished:
            return 0
        return 1

    def _warn_if_far_off(self, before: Measurement) -> None:
        if self._starts_from_upload and (far_off := before.far_off()):
            self._attempt.warn(
                "inputs_may_need_scaling",
                f"Before training, the model does far worse on {listed(far_off)} than a constant guess would. Its "
                "inputs may need the scaling or the column order that it was trained with, or the target other units.",
            )


class FollowerCheck:
    """Takes the place of `ResultCheck` on every replica but the first, which checks and writes for all."""

    def check_upload(self) -> None:
        pass

    def score_upload(self) -> None:
        pass

    def write_result(self) -> None:
        pass

    def score_fold(self, fold: int) -> None:
        pass

    def verdict(self, best_epoch: int | None) -> None:
        pass
