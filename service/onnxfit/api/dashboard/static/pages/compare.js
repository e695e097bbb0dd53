import { UNITS, SCALES, aboutCurve, fetchCurves } from "../charts/curves.js";
import { LineChart, seriesColour } from "../charts/line-chart.js";
import { get } from "../core/api.js";
import { el, refresh } from "../core/dom.js";
import { NOTHING, duration } from "../core/format.js";
import { poll } from "../core/polling.js";
import { segmented, select } from "../parts/controls.js";
import { card, pageHead } from "../parts/frames.js";
import { isUnfinished, jobTitle, secondsTaken, statusBadge } from "../parts/job-status.js";
import { lowerIsBetter, scoreText, scoreTitle } from "../parts/scores.js";
import { failureSlot, state } from "../parts/states.js";
import { table } from "../parts/table.js";

export const MOST_COMPARED = 8; // one for each colour

export async function comparePage({ query, signal }) {
  const ids = [...new Set(query.get("jobs")?.match(/\w+/g))].slice(0, MOST_COMPARED);
  if (!ids.length) {
    const toList = el("a.button", { href: "#/jobs" }, "See the jobs");
    return state(el("h1", "Nothing to compare"), "Tick some jobs in the list first.", toList);
  }
  const view = { unit: "epoch", log: true, curve: null };
  const chart = new LineChart("The jobs' curves", signal);
  const [picker, noPoints, tables, failure] = [
    el("span"),
    el("p.state", "No job has a point yet."),
    el("div.stack"),
    failureSlot(),
  ];
  let entrants = [];

  async function update() {
    const { unit } = view;
    const jobs = await Promise.all(ids.map((id) => get(`jobs/${id}`, {}, signal)));
    const curves = await Promise.all(ids.map((id) => fetchCurves(id, unit, signal)));
    if (unit !== view.unit) return true;
    entrants = jobs.map((job, index) => ({
      job,
      label: labelOf(job, jobs),
      colour: seriesColour(index),
      curves: curves[index],
      unit,
    }));
    draw();
    refresh(
      tables,
      card("Results", resultsTable(entrants)),
      card("Differences between the specs", differencesTable(entrants)),
    );
    return jobs.some(isUnfinished);
  }

  function draw() {
    const names = [...new Set(entrants.flatMap(({ curves }) => [...curves.keys()]))];
    noPoints.hidden = names.length > 0;
    chart.element.hidden = !names.length;
    if (!names.length) return;
    const usual = entrants.every(({ curves }) => curves.has("validation/loss")) ? "validation/loss" : "train/loss";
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
  const tools = [
    picker,
    segmented("Count in", UNITS, view.unit, (unit) => change({ unit })),
    segmented("Axis", SCALES, view.log, (log) => change({ log })),
  ];
  return el(
    "div.page",
    pageHead("Compare jobs", {}),
    failure.element,
    card("Curves", [noPoints, chart.element], tools),
    tables,
  );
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

function resultsTable(entrants) {
  const results = entrants.map(({ job }) => job.result).filter(Boolean);
  const isFair = new Set(entrants.filter(({ job }) => job.result).map(({ job }) => rowsMeasured(job.spec))).size < 2;
  const names = [...new Set(results.flatMap(({ after }) => Object.keys(after)))];
  const scoreRows = names.map((name) => {
    const values = results.map(({ after }) => after[name]).filter((value) => typeof value === "number");
    const best = isFair && new Set(values).size > 1 ? (lowerIsBetter(name) ? Math.min : Math.max)(...values) : NaN;
    const cell = ({ result }) =>
      el(result?.after[name] === best ? "b.better" : "span", scoreText(name, result?.after[name]));
    return [scoreTitle(name), cell];
  });
  const scores = sideBySide("Results", entrants, [
    ["Status", statusBadge],
    ...scoreRows,
    ["Measured on", (job) => job.result?.measured_on.replace("_", "-") ?? NOTHING],
    ["Time", (job) => (job.started_at ? duration(secondsTaken(job)) : NOTHING)],
  ]);
  return [
    !isFair &&
      el("p.muted", "These jobs were measured on different rows or targets, so no score is marked as the best."),
    scores,
  ];
}

function rowsMeasured({ dataset_id, validation, seed, target }) {
  const split = validation && !validation.dataset_id ? [{ ...validation, every_epochs: null }, seed] : null;
  return JSON.stringify([validation?.dataset_id ?? dataset_id, split, target]);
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
