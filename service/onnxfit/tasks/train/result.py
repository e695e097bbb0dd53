"""Measures the uploaded file and the retrained one in onnxruntime, and decides which of them a job returns."""

import math
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxfit.errors import TrainingFailed, listed
from onnxfit.graph.estimators.mirrored_rows import mirrored_weights
from onnxfit.graph.files import OnnxFile, new_folder, open_model, write_back
from onnxfit.graph.reference_runner import ReferenceRunner
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.planning.weights.trainability import Trainability
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.schemas.descriptions import Outcome, Preserved
from onnxfit.schemas.job_protocol import ModelFile, Report, Retrained
from onnxfit.system.liveness import Stopped, stoppable
from onnxfit.tasks.train.context import Attempt
from onnxfit.training.disk import require_room
from onnxfit.training.evaluation import requirements
from onnxfit.training.evaluation.comparison import is_clearly_better
from onnxfit.training.evaluation.joined_batches import steps_to_join
from onnxfit.training.evaluation.output_invariants import broken_promises
from onnxfit.training.evaluation.scoring import Measurement, Scorer, by_reference, evaluate_file
from onnxfit.training.evaluation.verification import verify, verify_loss_graphs
from onnxfit.training.loop import divergence
from onnxfit.training.objective.module import free_weights, trained_values

# The solver can move a model all the way to a few rows, and fewer than these may all agree by chance, at 1%.
_FEWEST_ROWS_TO_SOLVE_ON = 7


@dataclass(frozen=True)
class _ScoredFile:
    """A file with its scores."""

    path: Path
    model: OnnxFile
    scores: Measurement  # with folds, on rows that it was trained on
    on_old_rows: Measurement | None


class ResultCheck:
    """Holds a job to its promises. Call its methods in order; each reads the module's weights as they are then."""

    _before: Measurement  # the uploaded file's scores
    _old_rows_before: Measurement | None

    def __init__(self, plan: Plan, module: OnnxModule, attempt: Attempt) -> None:
        self._plan, self._module, self._attempt = plan, module, attempt
        # With a new head there is no original to go back to.
        self._may_keep_original = bool(plan.spec.keep_best) and not plan.spec.head
        self._folds = Scorer(plan.spec, plan.reported, plan.measured)
        self._has_measured_upload = False
        self._result: _ScoredFile | None = None
        self._result_folder = new_folder(attempt.scratch)
        self._fault: TrainingFailed | None = None

    def measure_upload(self) -> None:
        """Check the module against the uploaded file, and score that file."""
        plan = self._plan
        require_room(plan, self._attempt.scratch, self._checkpoints_to_come())
        # A job that is stopped here goes on as far as its first checkpoint.
        with suppress(Stopped), stoppable(self._attempt.stop_requested):
            verify_loss_graphs(plan)
            judge = self._checked(plan.model, "the model with its new head" if plan.spec.head else "the uploaded model")
            self._before = evaluate_file(plan, self._module, judge, plan.measured)
            self._old_rows_before = self._on_old_rows(judge)
            self._has_measured_upload = True
            self._warn_if_far_off()

    def write_result(self) -> None:
        """Write the trained weights into a copy of the file, check that, and score it."""
        if not self._has_measured_upload:
            raise Stopped
        with stoppable(self._attempt.stop_requested):
            self._write_and_score()

    def _write_and_score(self) -> None:
        plan, module = self._plan, self._module
        weights = trained_values(plan, module)
        if broken := [name for name, values in weights.items() if not np.isfinite(values).all()]:
            self._disqualify(divergence(f"The weights {listed(broken)} grew past what the file's type can hold"))
            return
        path = write_back(plan.source, weights, plan.metadata(), self._result_folder)
        model = open_model(path, self._result_folder)
        judge = self._checked(model, "the retrained model")
        if breaches := broken_promises(plan, model):
            detail = f"{breaches[0]} No model is returned. Lower the rate, or `freeze` the tensors that are no weights."
            self._disqualify(TrainingFailed(detail, "structure_broken"))
            return
        scores = evaluate_file(plan, module, judge, plan.measured)
        self._result = _ScoredFile(path, model, scores, self._on_old_rows(judge))

    def score_fold(self, place: int) -> None:
        """Measure a fold's weights, as a file, on the rows that it held out."""
        plan, folder = self._plan, new_folder(self._attempt.scratch)
        model = open_model(write_back(plan.source, trained_values(plan, self._module), {}, folder), folder)
        _, held = plan.fold(place)
        with stoppable(self._attempt.stop_requested):
            joined = steps_to_join(plan, self._module, held)
            self._folds.add(by_reference(reference_runner_for(model, plan.readings), held), held, joined)
        shutil.rmtree(folder)

    def verdict(self, best_epoch: int | None) -> Retrained:
        """The retrained model, or the uploaded weights where they are to be kept. Fails a job that misses `require`."""
        plan, spec, result = self._plan, self._plan.spec, self._result
        free_weights(self._module)  # describing a model reads its tensors, which must not raise the job's peak
        if result is None:
            return self._original()
        after = self._folds.measured() if plan.folds else result.scores
        if not math.isfinite(after.scores["loss"] + result.scores.scores["loss"]):
            self._disqualify(divergence("The retrained model's loss is not finite"))
            return self._original()
        # A job that goes on from another starts from the upload only if it has taken over that job's start.
        began_there = not spec.resume_from or result.scores.scores["loss"] == self._before.scores["loss"]
        is_the_upload = best_epoch == 0 and spec.init == "keep" and not spec.head and began_there
        if is_the_upload or (self._may_keep_original and not self._wins(result, after)):
            return self._original()

        before = self._before
        if not spec.head and after.scores["loss"] > before.scores["loss"]:
            rise = f"{before.scores['loss']:.4g} to {after.scores['loss']:.4g}"
            self._attempt.warn("got_worse", f"The loss rose from {rise}. Try a lower rate, or leave it to `auto`.")
        if self._forgets(result):
            self._attempt.warn(
                "old_rows_got_worse",
                "The model lost more than `preserve.max_drop` on the old rows; see `result.preserved`. Try a lower "
                "rate, a larger `preserve.share`, or more old rows.",
            )
        outcome = self._outcome(after, result.on_old_rows, best_epoch, kept_original=False)
        return Retrained(ModelFile(result.path, Trainability(result.model).describe(), result.model.zipped), outcome)

    def _wins(self, result: _ScoredFile, after: Measurement) -> bool:
        """Whether the retrained weights take the uploaded ones' place."""
        if self._plan.is_solved and len(self._plan.measured.rows) < _FEWEST_ROWS_TO_SOLVE_ON:
            return False
        # Folds are other runs, which may have gone well where the returned one did not.
        if result.scores.scores["loss"] >= self._before.scores["loss"]:
            return False
        return not self._forgets(result) and is_clearly_better(self._before, after, self._units())

    def _forgets(self, result: _ScoredFile) -> bool:
        preserve, before, after = self._plan.spec.preserve, self._old_rows_before, result.on_old_rows
        if not (preserve and before and after):
            return False
        return before.summary().quality - after.summary().quality > preserve.max_drop

    def _units(self) -> Array | None:
        """Of the measured rows. None if those were trained on, where a gain says nothing of chance either way."""
        plan = self._plan
        if plan.measured_on == "train":
            return None
        rows = plan.measured.rows
        if all(term.is_per_row for term in plan.train.terms):
            return rows if plan.units is None else plan.units[rows]
        parts = [held for _, held in plan.folds] or [rows]  # such a loss is known only for whole batches
        return np.concatenate([held[np.arange(len(held)) // plan.spec.batch_size] for held in parts])

    def _original(self) -> Retrained:
        plan = self._plan
        cause = self._fault.detail.partition(". ")[0] + "." if self._fault else "Nothing beat the uploaded weights."
        self._attempt.warn("kept_original", f"{cause} The model comes back with the weights that it had.")
        shutil.rmtree(self._result_folder)  # the job was given no room for both
        # Planning mends mirrored rows that have drifted apart, and those are the ones that were measured.
        program = plan.model.program
        mended = {name: program.stored[name].read() for name in mirrored_weights(program)}
        path = write_back(plan.source, mended, plan.metadata(), self._attempt.scratch)
        outcome = self._outcome(self._before, self._old_rows_before, 0 if plan.validation else None, kept_original=True)
        return Retrained(ModelFile(path, Trainability(plan.model).describe(), plan.model.zipped), outcome)

    def _outcome(
        self, after: Measurement, on_old: Measurement | None, best_epoch: int | None, kept_original: bool
    ) -> Outcome:
        plan, before = self._plan, self._before
        if useless := after.no_better_than_a_constant():
            self._attempt.warn(
                "no_better_than_constant",
                f"On {listed(useless)}, the model does no better than always giving the same answer. Check the target "
                "and the inputs' order and units, or add rows.",
            )
        requirements.check(plan.spec.require, before.scores, after.scores, kept_original)
        preserved = None
        if plan.preserved and self._old_rows_before and on_old:
            old_before, old_after = self._old_rows_before.finite_scores(), on_old.finite_scores()
            preserved = Preserved(rows=len(plan.preserved.rows), before=old_before, after=old_after)
        return Outcome(
            before=None if plan.spec.head else before.finite_scores(),
            after=after.finite_scores(),
            measured_on=plan.measured_on,
            improved=not kept_original and not after.scores["loss"] >= before.scores["loss"],
            kept_original=kept_original,
            trained_weights=[] if kept_original else plan.trained_in_file,
            best_epoch=best_epoch,
            preserved=preserved,
            **dict(after.breakdown()),
        )

    def _disqualify(self, fault: TrainingFailed) -> None:
        """The trained weights cannot be returned, which fails a job that has no original to go back to."""
        if not self._may_keep_original:
            raise fault
        self._fault = fault

    def _on_old_rows(self, judge: ReferenceRunner) -> Measurement | None:
        plan = self._plan
        return evaluate_file(plan, self._module, judge, plan.preserved) if plan.preserved else None

    def _checked(self, model: OnnxFile, what: str) -> ReferenceRunner:
        judge = reference_runner_for(model, self._plan.readings)
        if judge.warning:
            self._attempt.channel.send(Report(warnings=[judge.warning]))
        verify(self._plan, self._module, model, judge, what)
        return judge

    def _checkpoints_to_come(self) -> int:
        """How many more checkpoints the disk must have room for. A job may hold two at once."""
        earlier = self._attempt.earlier
        if not earlier:
            return 2
        return 0 if earlier.is_finished else 1

    def _warn_if_far_off(self) -> None:
        spec = self._plan.spec
        if (far_off := self._before.far_off()) and spec.init == "keep" and not spec.head:
            self._attempt.warn(
                "inputs_may_need_scaling",
                f"Before training, the model does far worse on {listed(far_off)} than a constant guess would. Its "
                "inputs may need the scaling or the column order that it was trained with, or the target other units.",
            )


class FollowerCheck:
    """Takes the place of `ResultCheck` on every replica but the first, which checks and writes for all."""

    def measure_upload(self) -> None:
        pass

    def write_result(self) -> None:
        pass

    def score_fold(self, place: int) -> None:
        pass

    def verdict(self, best_epoch: int | None) -> None:
        pass
