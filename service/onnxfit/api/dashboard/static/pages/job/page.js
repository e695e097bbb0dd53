import { find, get, post } from "../../core/api.js";
import { el, fill, refresh } from "../../core/dom.js";
import { count, duration, when, whole } from "../../core/format.js";
import { poll } from "../../core/polling.js";
import { deleteButton, modelDownload } from "../../parts/controls.js";
import { card, codeBlock, facts, linkTo, pageHead } from "../../parts/frames.js";
import { isUnfinished, jobLink, jobTitle, secondsTaken, statusBadge } from "../../parts/job-status.js";
import { specFacts } from "../../parts/spec-summary.js";
import { failureSlot, notice, notices } from "../../parts/states.js";
import { answersCard } from "./answers.js";
import { curvesCard } from "./curves.js";
import { forecastsCard } from "./forecasts.js";
import { imagesCard } from "./images.js";
import { logCard } from "./log.js";
import { progressCard } from "./progress.js";
import { breakdown, scoreTiles } from "./result.js";

export async function jobPage({ id, signal }) {
  const first = await get(`jobs/${id}`, {}, signal);
  const { resume_from } = first.spec;
  const [model, dataset, earlier] = await Promise.all([
    find(`models/${first.spec.model_id}`, signal),
    find(`datasets/${first.spec.dataset_id}`, signal),
    resume_from && find(`jobs/${resume_from}`, signal),
  ]);
  const [outage, refusal] = [failureSlot(), failureSlot()];
  const [head, summary, result, setup, spec] = [el("div"), el("div.stack"), el("div.cards"), el("div"), el("div")];
  const curves = curvesCard(signal, refusal.report);
  const samples = el("div.stack");
  const log = logCard(id, signal, refusal.report);

  async function show(job) {
    const [retrained] = await Promise.all([
      job.result && find(`models/${job.result.model_id}`, signal),
      curves.update(job),
      log.update(),
    ]);
    const about = [
      [linkTo("models", model, job.spec.model_id), " on ", linkTo("datasets", dataset, job.spec.dataset_id)],
      resume_from && ["goes on from ", earlier ? jobLink(earlier) : linkTo("jobs", null, resume_from)],
      when(job.created_at),
      job.finished_at && job.started_at && `took ${duration(secondsTaken(job))}`,
    ];
    const badge = el("span", { role: "status" }, statusBadge(job));
    refresh(head, pageHead(jobTitle(job), { badge, about, actions: actions(job, retrained, refusal.report) }));
    refresh(
      summary,
      isUnfinished(job) && progressCard(job),
      job.waiting && notice("info", job.waiting),
      job.error && notice("error", job.error),
      job.result && scoreTiles(job.result),
      notices("warning", job.warnings),
      job.result && answersCard(job.result),
    );
    refresh(result, job.result && breakdown(job.result));
    if (job.result && !samples.hasChildNodes())
      fill(samples, imagesCard(job, { model, dataset, retrained }, signal), forecastsCard(job, signal));
    const linkable = { ...job.spec, resume_from: earlier?.id };
    refresh(setup, facts([...specFacts(linkable, job.progress), ...runFacts(job, retrained)]));
    refresh(spec, codeBlock("Spec", JSON.stringify(job.spec, null, 2)));
    return isUnfinished(job);
  }

  if (await show(first)) poll(async () => show(await get(`jobs/${id}`, {}, signal)), outage.report, signal);
  const details = card("Details", [setup, el("details", el("summary", "The whole spec"), spec)]);
  return el(
    "div.page",
    head,
    outage.element,
    refusal.element,
    summary,
    samples,
    curves.element,
    el("div.pair", result, details, log.element),
  );
}

function actions(job, retrained, report) {
  if (isUnfinished(job)) {
    const cancel = () => post(`jobs/${job.id}/cancel`).catch(report);
    return el("button.button", { onclick: cancel, disabled: job.cancel_requested }, "Cancel");
  }
  const consequence =
    "Its curves and its checkpoint go. Its retrained model stays, and jobs that went on from it keep their curves.";
  const resume = { href: `#/?resume=${job.id}`, class: !job.result && "primary" };
  return [
    retrained && modelDownload(retrained, report),
    job.checkpoint && el("a.button", resume, "Resume"),
    el("a.button", { href: `#/?like=${job.id}` }, "Run again"),
    deleteButton({ kind: "jobs", id: job.id, name: jobTitle(job), consequence, report }),
  ];
}

function runFacts(job, retrained) {
  const { result, device, ranks, attempt } = job;
  const how = [device, ranks.length > 1 && count(ranks.length, "replica"), job.progress.compiled && "compiled"];
  return [
    device && ["Device", how.filter(Boolean).join(", ")],
    job.checkpoint && ["Checkpoint", `At step ${whole(job.checkpoint.step)}`],
    attempt > 1 && ["Attempt", whole(attempt)],
    result && [
      "Result",
      [
        linkTo("models", retrained, result.model_id),
        `, with ${count(result.trained_weights.length, "weight")} trained`,
      ],
    ],
    ["Id", el("code", job.id)],
  ];
}
