// A score is the loss or a metric. Its name may end in that of one loss among several, as in "mae/price".

import { NOTHING, number, percent } from "../core/format.js";

const TITLES = { auc: "AUC", f1: "F1", mae: "MAE", rmse: "RMSE", r2: "R²" };
const ERRORS = ["loss", "mae", "rmse", "perplexity"];
const HEADLINES = ["accuracy", "rmse", "perplexity", "loss"];

const kindOf = (name) => name.split("/")[0];

export const lowerIsBetter = (name) => ERRORS.includes(kindOf(name));

export const headlineOf = (scores) => HEADLINES.find((name) => name in scores);

export function scoreTitle(name) {
  const kind = kindOf(name);
  const title = TITLES[kind] ?? kind[0].toUpperCase() + kind.slice(1).replaceAll("_", " ");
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
