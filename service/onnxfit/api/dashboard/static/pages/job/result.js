import { confusionMatrix } from "../../charts/confusion.js";
import { predictionsPlot } from "../../charts/scatter.js";
import { el } from "../../core/dom.js";
import { NOTHING, count, whole } from "../../core/format.js";
import { card } from "../../parts/frames.js";
import { LEADING, leadingFirst, scoreText, scoreTitle, verdict } from "../../parts/scores.js";
import { table } from "../../parts/table.js";

const CLASS_SCORES = [...LEADING, "precision", "recall", "f1", "auc"];
const COUNT_TITLES = { row: "Rows", pixel: "Pixels", object: "Objects" };
const MEASURED_ON = {
  train: "on the training rows",
  validation: "on the validation rows",
  cross_validation: "by cross-validation, each row by weights that never saw it",
};

export function scoreTiles({ before, after, measured_on, best_epoch, kept_original, preserved, last_value }) {
  const note = [
    `Measured by onnxruntime ${MEASURED_ON[measured_on]}.`,
    !before && " The head is new, so there is no score from before.",
    kept_original && " The weights are the uploaded ones, since nothing beat them.",
    !kept_original && best_epoch !== null && ` The weights are those of epoch ${whole(best_epoch)}, the best.`,
  ];
  return [
    scores("Before and after", before, after, note, last_value),
    preserved &&
      scores(
        "On the old rows",
        preserved.before,
        preserved.after,
        `On ${count(preserved.rows, "old row")} that the job did not train on.`,
      ),
  ];
}

function scores(label, before, after, note, lastValue) {
  const tiles = leadingFirst(Object.keys(after)).map((name) => {
    const value = after[name];
    const change = verdict(name, before?.[name], value);
    return el(
      "div.card.tile",
      el("dt", scoreTitle(name)),
      el("dd", el("b", scoreText(name, value))),
      before &&
        el("dd.muted", `was ${scoreText(name, before[name])}`, change && el("span.badge", { class: change }, change)),
      lastValue && el("dd.muted", `${scoreText(name, lastValue[name])} by repeating the last value`),
    );
  });
  return el("section.scores", { "aria-label": label }, el("dl.tiles", tiles), el("p.muted", note));
}

export function breakdown({ confusion, per_class, predictions }) {
  return [
    confusion &&
      card("Confusion matrix", [
        el("p.muted", "A row for each true class, and a column for each predicted one."),
        confusionMatrix(
          confusion,
          per_class.map(({ name }) => String(name)),
          unitOf(per_class),
        ),
      ]),
    per_class && card("By class", classTable(per_class)),
    predictions && card("Predicted against true", predictionsPlot(predictions)),
  ];
}

const isScored = (classes, score) => classes.some((each) => typeof each[score] === "number");

/** What the classes' `rows` count. */
function unitOf(classes) {
  if (isScored(classes, "map50")) return "object";
  return isScored(classes, "dice") ? "pixel" : "row";
}

function classTable(classes) {
  const repeatsDice = (score) => score === "f1" && isScored(classes, "dice");
  const shown = CLASS_SCORES.filter((score) => isScored(classes, score) && !repeatsDice(score));
  const columns = [
    { title: "Class", style: "name", cell: ({ name }) => String(name) },
    { title: COUNT_TITLES[unitOf(classes)], style: "number", cell: ({ rows }) => whole(rows) },
    ...shown.map((name) => ({
      title: scoreTitle(name),
      style: "number",
      cell: (row) => row[name]?.toFixed(3) ?? NOTHING,
    })),
  ];
  return table("By class", columns, classes);
}
