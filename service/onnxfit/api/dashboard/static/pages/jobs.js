import { el, refresh } from "../core/dom.js";
import { NOTHING, duration, when, whole } from "../core/format.js";
import { poll } from "../core/polling.js";
import { pageHead } from "../parts/frames.js";
import { STATUSES, isUnfinished, jobLink, jobTitle, secondsTaken, statusBadge } from "../parts/job-status.js";
import { emptyList, fetchPage, pager } from "../parts/paging.js";
import { headlineOf, scoreText, scoreTitle, verdict } from "../parts/scores.js";
import { failureSlot } from "../parts/states.js";
import { table } from "../parts/table.js";
import { MOST_COMPARED } from "./compare.js";

const PAUSE_MS = 2000;

// It outlasts the page, so that jobs from several pages of the list can be compared.
const ticked = new Set();

export async function jobsPage({ query, signal }) {
  const [list, failure] = [el("div.stack"), failureSlot()];
  const status = query.get("status") ?? "";
  const compare = el("button.button", { onclick: openComparison });

  function tick(id, isOn) {
    if (isOn) ticked.add(id);
    else ticked.delete(id);
    compare.disabled = ticked.size < 2 || ticked.size > MOST_COMPARED;
    compare.textContent = compare.disabled ? `Tick 2 to ${MOST_COMPARED} to compare` : `Compare ${ticked.size} jobs`;
  }

  async function update() {
    const page = await fetchPage("jobs", query, signal);
    const empty = emptyList(status ? `No ${status} jobs` : "No jobs yet", "A job retrains one model on one dataset.");
    refresh(list, el("div.card", page.items.length ? jobsTable(page.items, tick) : empty), pager("jobs", query, page));
    return true;
  }

  tick(null, false);
  await update();
  poll(update, failure.report, signal, PAUSE_MS);
  return el("div.page", pageHead("Jobs", { actions: [statusLinks(status), compare] }), failure.element, list);
}

function statusLinks(current) {
  const link = (status) =>
    el(
      "a",
      { href: status ? `#/jobs?status=${status}` : "#/jobs", "aria-current": status === current && "true" },
      status || "all",
    );
  return el("nav.segmented", { "aria-label": "Status" }, ["", ...STATUSES].map(link));
}

function openComparison() {
  location.hash = `#/compare?jobs=${[...ticked].join(",")}`;
  ticked.clear();
}

function jobsTable(jobs, tick) {
  function checkbox(job) {
    const onchange = ({ target }) => tick(job.id, target.checked);
    return el("input", {
      type: "checkbox",
      value: job.id,
      checked: ticked.has(job.id),
      "aria-label": `Compare ${jobTitle(job)}`,
      onchange,
    });
  }
  const columns = [
    { title: el("span.unseen", "Compare"), style: "tight", cell: checkbox },
    { title: "Job", style: "name", cell: jobLink },
    { title: "Status", cell: statusBadge },
    { title: "Result", style: "minor", cell: outcome },
    { title: "Epochs", style: "number minor", cell: epochs },
    { title: "Time", style: "number minor", cell: (job) => (job.started_at ? duration(secondsTaken(job)) : NOTHING) },
    { title: "Created", style: "number minor", cell: (job) => when(job.created_at) },
  ];
  return table("Jobs", columns, jobs);
}

function epochs({ progress: { epoch, epochs } }) {
  return epoch === epochs ? whole(epoch) : `${whole(epoch)} of ${whole(epochs)}`;
}

function outcome(job) {
  if (isUnfinished(job))
    return el("progress", { max: job.progress.steps, value: job.progress.step, "aria-label": "Progress" });
  if (!job.result) return el("span.muted", job.error?.code.replaceAll("_", " ") ?? NOTHING);
  const { before, after } = job.result;
  const name = headlineOf(after);
  return [
    el("span.muted", `${scoreTitle(name)} `, before && `${scoreText(name, before[name])} → `),
    el("b", { class: verdict(name, before?.[name], after[name]) }, scoreText(name, after[name])),
  ];
}
