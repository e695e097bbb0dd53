// What an unfinished job is doing, and how far it has got with that.

import { el } from "../../core/dom.js";
import { count, duration, number, whole } from "../../core/format.js";

export function progressCard({ status, progress }) {
  const { trial, fold, run_step, run_steps, phase_rows_done, phase_rows, step, steps } = progress;
  if (status === "queued") return stepsCard("Waiting for a worker", progress);
  const phase = progress.phase ?? "starting";
  const title = phase[0].toUpperCase() + phase.slice(1);
  if (trial || fold) {
    const run = trial ? `trial ${whole(trial)}` : `fold ${whole(fold)}`;
    return barCard(`${title}: ${run}`, [`step ${whole(run_step)} of ${whole(run_steps)}`], run_step, run_steps);
  }
  if (phase_rows) {
    return barCard(title, [`${whole(phase_rows_done)} of ${count(phase_rows, "row")}`], phase_rows_done, phase_rows);
  }
  if (phase !== "training") return barCard(title, [position(progress)], step, steps);
  return stepsCard(step ? `Epoch ${whole(progress.epoch)} of ${whole(progress.epochs)}` : title, progress);
}

function stepsCard(title, progress) {
  const { step, steps, loss, samples_per_second, eta_seconds } = progress;
  const figures = [
    position(progress),
    loss !== null && `loss ${number(loss, 3)}`,
    samples_per_second !== null && `${number(samples_per_second, 3)} rows a second`,
    eta_seconds !== null && `${duration(eta_seconds)} left`,
  ];
  return barCard(title, figures.filter(Boolean), step, steps);
}

function position({ step, steps }) {
  return step ? `step ${whole(step)} of ${whole(steps)}` : count(steps, "step");
}

function barCard(title, figures, done, total) {
  return el(
    "div.card.progress",
    el("b", title),
    el(
      "p.about",
      figures.map((figure) => el("span", figure)),
    ),
    el("progress", { max: total, value: done, "aria-label": "Progress" }),
  );
}
