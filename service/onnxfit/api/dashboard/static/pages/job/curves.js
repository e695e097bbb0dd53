import { SCALES, UNITS, aboutCurve } from "../../charts/curves.js";
import { LineChart, seriesColour } from "../../charts/line-chart.js";
import { el, refresh } from "../../core/dom.js";
import { downloadLink, segmented } from "../../parts/controls.js";
import { card } from "../../parts/frames.js";
import { isUnfinished } from "../../parts/job-status.js";
import { leadingFirst } from "../../parts/scores.js";
import { fetchCurves } from "./points.js";

const FEWEST_EPOCHS_TO_PLOT = 5;
const SIDES = { train: ["Train", seriesColour(0)], validation: ["Validation", seriesColour(1)] };

/** The loss in a large chart, and each other curve in a small one. */
export function curvesCard(signal, report) {
  const view = { unit: null, log: true };
  // A few epochs make a poor curve, and the first may take long, so steps show until the user says otherwise.
  const wantedUnit = () => view.unit ?? (job.progress.epoch < FEWEST_EPOCHS_TO_PLOT ? "step" : "epoch");
  const units = segmented("Count in", UNITS, null, (unit) => change({ unit }));
  const [noPoints, large, small] = [el("p.state"), el("div"), el("div.small-charts")];
  const others = el("details", { open: true, hidden: true }, el("summary", "Metrics and learning rate"), small);
  const csv = el("span");
  const charts = new Map();
  let job, shown;

  async function update(latest) {
    job = latest;
    const unit = wantedUnit();
    const curves = await fetchCurves(job.id, unit, signal);
    if (unit !== wantedUnit()) return;
    units.querySelector(`[value=${unit}]`).checked = true;
    shown = { curves, unit };
    draw();
  }

  function draw() {
    const panels = panelsOf(shown.curves, job.spec.losses.length);
    noPoints.hidden = panels.size > 0;
    noPoints.textContent = isUnfinished(job)
      ? `The curves begin after the first ${shown.unit}.`
      : `The job ended before its first ${shown.unit} did.`;
    const query = { format: "csv", per: shown.unit, earlier: true };
    refresh(
      csv,
      downloadLink("a.button.small", "CSV", {
        path: `jobs/${job.id}/curves`,
        query,
        name: `${job.id}-per-${shown.unit}.csv`,
        report,
      }),
    );
    others.hidden = panels.size < 2;
    for (const [title, { element }] of charts) element.parentNode.hidden = !panels.has(title);
    for (const [title, { suitsLog, ...panel }] of panels) {
      chartOf(title).show({ ...panel, unit: shown.unit, log: view.log && suitsLog });
    }
  }

  function chartOf(title) {
    if (!charts.has(title)) {
      charts.set(title, new LineChart(title, signal));
      if (title === "Loss") large.append(el("div", charts.get(title).element));
      else
        small.append(
          el("div", { class: title === "Learning rate" && "last" }, el("h3", title), charts.get(title).element),
        );
    }
    return charts.get(title);
  }

  function change(settings) {
    Object.assign(view, settings);
    if (settings.unit) update(job).catch(report);
    else draw();
  }

  const tools = [units, segmented("Axis", SCALES, view.log, (log) => change({ log })), csv];
  return { element: card("Loss", [noPoints, large, others], tools), update };
}

/** By title. A score's curves on the training and the validation rows share a panel. */
function panelsOf(curves, lossCount) {
  const panels = new Map();
  for (const name of leadingFirst([...curves.keys()], "validation/")) {
    if (lossCount === 1 && /^\w+\/loss\//.test(name)) continue; // it would repeat the total
    const about = aboutCurve(name);
    const [label, colour] = SIDES[name.split("/")[0]] ?? ["Rate", seriesColour(2)];
    if (!panels.has(about.title)) panels.set(about.title, { ...about, series: [] });
    panels.get(about.title).series.push({ label, colour, ...curves.get(name) });
  }
  return panels;
}
