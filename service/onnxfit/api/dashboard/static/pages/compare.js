import { UNITS, SCALES, aboutCurve } from "../charts/curves.js";
import { LineChart, seriesColour } from "../charts/line-chart.js";
import { get } from "../core/api.js";
import { el, refresh } from "../core/dom.js";
import { NOTHING, duration, listed, withCode } from "../core/format.js";
import { poll } from "../core/polling.js";
import { segmented, select } from "../parts/controls.js";
import { card, pageHead } from "../parts/frames.js";
import { isUnfinished, jobTitle, secondsTaken, statusBadge } from "../parts/job-status.js";
import { LEADING, leadingFirst, scoreText, scoreTitle } from "../parts/scores.js";
import { failureSlot, notice, state } from "../parts/states.js";
import { table } from "../parts/table.js";
import { fetchCurves } from "./job/points.js";

export const MOST_COMPARED = 8; // one for each colour

export async function comparePage({ query, signal }) {
  const ids = [...new Set(query.get("jobs")?.match(/\w+/g))].slice(0, MOST_COMPARED);
  if (!ids.length) return nothingToCompare("Tick some jobs in the list first.");
  const view = { unit: "epoch", log: true, curve: null };
  const chart = new LineChart("The jobs' curves", signal);
  const [picker, noPoints, tables, failure] = [
    el("span"),
    el("p.state", "No job has a point yet."),
    el("div.stack"),
    failureSlot(),
  ];
  const deleted = el("div.stack");
  let entrants = [];

  async function update() {
    const { unit } = view;
    const { jobs, missing, scores } = await get("jobs/comparison", { ids: ids.join(",") }, signal);
    const curves = await Promise.all(jobs.map(({ id }) => curvesUnlessDeleted(id, unit, signal)));
    if (unit !== view.unit) return true;
    entrants = jobs.map((job, index) => ({
      job,
      label: labelOf(job, jobs),
      colour: seriesColour(ids.indexOf(job.id)),
      curves: curves[index],
      unit,
    }));
    draw();
    const leftOut = (id) => notice("info", { detail: `There is no job ${id}. It may have been deleted.` });
    refresh(deleted, missing.map(leftOut));
    refresh(
      tables,
      jobs.length > 0 && [
        card("Results", resultsTable(entrants, scores)),
        card("Differences between the specs", differencesTable(entrants)),
      ],
    );
    return jobs.some(isUnfinished);
  }

  function draw() {
    const names = [...new Set(entrants.flatMap(({ curves }) => [...curves.keys()]))];
    noPoints.hidden = names.length > 0;
    chart.element.hidden = !names.length;
    if (!names.length) return;
    const allHave = (name) => entrants.every(({ curves }) => curves.has(name));
    const usual = [...LEADING, "loss"].map((score) => `validation/${score}`).find(allHave) ?? "train/loss";
    const name = names.includes(view.curve) ? view.curve : usual;
    const onchange = ({ target }) => change({ curve: target.value });
    refresh(
      picker,
      select(
        { "aria-label": "Curve", onchange },
        names.map((each) => [each, each]),
        name,
      ),
    );
    const series = entrants.map(({ label, colour, curves }) => ({ label, colour, x: [], y: [], ...curves.get(name) }));
    const { suitsLog, ...about } = aboutCurve(name);
    chart.show({ ...about, series, unit: entrants[0].unit, log: view.log && suitsLog });
  }

  function change(settings) {
    Object.assign(view, settings);
    if (settings.unit) update().catch(failure.report);
    else draw();
  }

  if (await update()) poll(update, failure.report, signal);
  if (!entrants.length) return nothingToCompare("None of these jobs exists. They may have been deleted.");
  const tools = [
    picker,
    segmented("Count in", UNITS, view.unit, (unit) => change({ unit })),
    segmented("Axis", SCALES, view.log, (log) => change({ log })),
  ];
  return el(
    "div.page",
    pageHead("Compare jobs", {}),
    failure.element,
    deleted,
    card("Curves", [noPoints, chart.element], tools),
    tables,
  );
}

function nothingToCompare(why) {
  return state(el("h1", "Nothing to compare"), why, el("a.button", { href: "#/jobs" }, "See the jobs"));
}

/** A job may be deleted between two requests. */
async function curvesUnlessDeleted(id, unit, signal) {
  try {
    return await fetchCurves(id, unit, signal);
  } catch (error) {
    if (error.status === 404) return new Map();
    throw error;
  }
}

function labelOf(job, jobs) {
  const hasNamesake = jobs.some((other) => other !== job && jobTitle(other) === jobTitle(job));
  return hasNamesake ? `${jobTitle(job)} (${job.id.slice(4, 10)})` : jobTitle(job);
}

/** `rows` are [title, cell(job)]. */
function sideBySide(label, entrants, rows) {
  const columns = entrants.map(({ job, label, colour }) => ({
    title: [el("i.swatch", { "--colour": `var(${colour})` }), el("a", { href: `#/jobs/${job.id}` }, label)],
    style: "wraps",
    cell: ([, cell]) => cell(job),
  }));
  return el(
    "div.side-by-side",
    table(label, [{ title: el("span.unseen", "Field"), style: "name", cell: ([title]) => title }, ...columns], rows),
  );
}

/** `scores` say which jobs can be compared, and which of those is the best. */
function resultsTable(entrants, scores) {
  const labels = new Map(entrants.map(({ job, label }) => [job.id, label]));

  function scoreCell(name, { id, result }) {
    const text = scoreText(name, result?.after[name]);
    const groups = scores[name]?.groups ?? [];
    const won = groups.find(({ best_job_ids }) => best_job_ids.includes(id));
    if (!won) return el("span", text);
    const among = groups.length > 1 && el("small.muted", `best of ${listed(won.job_ids.map((id) => labels.get(id)))}`);
    return [el("b.better", text), among];
  }

  const names = leadingFirst(entrants.flatMap(({ job }) => Object.keys(job.result?.after ?? {})));
  return [
    whyNotCompared(scores),
    sideBySide("Results", entrants, [
      ["Status", statusBadge],
      ...names.map((name) => [scoreTitle(name), (job) => scoreCell(name, job)]),
      ["Measured on", (job) => job.result?.measured_on.replace("_", "-") ?? NOTHING],
      ["Time", (job) => (job.started_at ? duration(secondsTaken(job)) : NOTHING)],
    ]),
  ];
}

/** Each difference once, with the scores that it keeps apart. */
function whyNotCompared(scores) {
  const affected = new Map();
  for (const [name, { differences }] of Object.entries(scores)) {
    for (const { detail } of differences) affected.set(detail, [...(affected.get(detail) ?? []), scoreTitle(name)]);
  }
  return [...affected].map(([detail, titles]) =>
    el("p.muted", withCode(detail), ` So ${listed(titles)} cannot be compared across all of them.`),
  );
}

function differencesTable(entrants) {
  const fields = new Map(entrants.map(({ job }) => [job, new Map(leaves({ ...job.spec, name: null }))]));
  const specs = [...fields.values()];
  const sections = Object.keys(entrants[0].job.spec);
  const place = (path) => sections.indexOf(path.split(".")[0]);
  const paths = [...new Set(specs.flatMap((spec) => [...spec.keys()]))].sort((a, b) => place(a) - place(b));
  const differing = paths.filter((path) => new Set(specs.map((spec) => spec.get(path))).size > 1);
  if (!differing.length) return el("p.muted", "Apart from their names, the specs are the same.");
  const rows = differing.map((path) => [
    el("code", breakable(path)),
    (job) => valueCell(path, fields.get(job).get(path)),
  ]);
  return sideBySide("Differences", entrants, rows);
}

const breakable = (path) => path.split(/(?<=[._])/).map((piece) => [piece, el("wbr")]);

function valueCell(path, text) {
  const kind = text && path.match(/(?:^|\.)(model|dataset)_id$/)?.[1];
  return kind ? el("a", { href: `#/${kind}s/${text}` }, text) : (text ?? NOTHING);
}

/** [path, text] for each value that is set. A list of plain values counts as one. */
function leaves(value, path = []) {
  if (value === null) return [];
  const isPlain = (each) => typeof each !== "object";
  if (isPlain(value)) return [[path.join("."), String(value)]];
  if (Array.isArray(value) && value.every(isPlain)) return value.length ? [[path.join("."), value.join(", ")]] : [];
  return Object.entries(value).flatMap(([key, inner]) => leaves(inner, [...path, key]));
}
