// A score is the loss or a metric. Its name may end in that of one loss among several, as in "mae/price".

import { NOTHING, number, percent } from "../core/format.js";

const TITLES = {
  ...{ auc: "AUC", f1: "F1", mae: "MAE", rmse: "RMSE", r2: "R²", iou: "IoU", map50: "mAP50", map: "mAP" },
  ...{ entity_f1: "Entity F1", mrr: "MRR", ndcg: "nDCG", recall: "Recall", cer: "CER", wer: "WER" },
};
const ERRORS = ["loss", "mae", "rmse", "perplexity", "cer", "wer"];
// Where a job has these, its other scores say little: a segmenter that finds nothing may have an accuracy of 0.98.
export const LEADING = ["map50", "map", "dice", "iou", "entity_f1", "ndcg_at_10", "mrr", "spearman", "cer", "wer"];
const HEADLINES = [...LEADING, "accuracy", "rmse", "perplexity", "loss"];

const kindOf = (name) => name.split("/")[0];

export const lowerIsBetter = (name) => ERRORS.includes(kindOf(name));

export const headlineOf = (scores) => HEADLINES.find((name) => name in scores);

/** The leading scores first. A name may also be a curve's, with its `prefix`. */
export function leadingFirst(names, prefix = "") {
  const leading = LEADING.map((name) => prefix + name).filter((name) => names.includes(name));
  return [...new Set([...leading, ...names])];
}

export function scoreTitle(name) {
  const kind = kindOf(name);
  const [metric, cutOff] = kind.split("_at_");
  const plain = TITLES[metric] ?? metric[0].toUpperCase() + metric.slice(1).replaceAll("_", " ");
  const title = cutOff ? `${plain}@${cutOff}` : plain;
  return kind === name ? title : `${title} of ${name.slice(kind.length + 1)}`;
}

export function scoreText(name, value) {
  if (value === null || value === undefined) return NOTHING;
  const digits = value > 0.999 && value < 1 ? 5 : 3; // or it would pass for perfect
  return kindOf(name).endsWith("accuracy") ? percent(value, digits) : number(value, digits);
}

/** "better", "worse" or "same"; null where there is nothing to compare. */
export function verdict(name, before, after) {
  if (typeof before !== "number" || typeof after !== "number") return null;
  if (before === after) return "same";
  return after < before === lowerIsBetter(name) ? "better" : "worse";
}
