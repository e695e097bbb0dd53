// Fetches a job's curves, and names them.

import { get } from "../core/api.js";
import { number } from "../core/format.js";
import { lowerIsBetter, scoreText, scoreTitle } from "../parts/scores.js";

const MOST_POINTS = 1500;

export const UNITS = [
  ["epoch", "Epochs"],
  ["step", "Steps"],
];
export const SCALES = [
  [true, "Log"],
  [false, "Linear"],
];

/** By name, as {x, y}, where x counts in `unit`. Validation has points only where epochs end. */
export async function fetchCurves(jobId, unit, signal) {
  const fetch = async (per) => (await get(`jobs/${jobId}/curves`, { per, max_points: MOST_POINTS }, signal)).curves;
  const found = await Promise.all([...new Set(["epoch", unit])].map(fetch));
  return new Map(found.flatMap(Object.entries).map(([name, curve]) => [name, { x: curve[unit], y: curve.value }]));
}

const PENALTIES = {
  l1: "L1 penalty",
  l2: "L2 penalty",
  weights: "Pull towards the starting weights",
  outputs: "Pull towards the starting outputs",
};

/** For a name such as "validation/accuracy": its title, the axis that suits it, and how its values read. */
export function aboutCurve(name) {
  if (name === "learning_rate")
    return { title: "Learning rate", suitsLog: false, fromZero: true, format: (value) => number(value, 3) };
  const score = name.slice(name.indexOf("/") + 1);
  const isPenalty = score.startsWith("penalty/");
  return {
    title: isPenalty ? PENALTIES[score.slice("penalty/".length)] : scoreTitle(score),
    suitsLog: isPenalty || lowerIsBetter(score),
    format: (value) => scoreText(score, value),
  };
}
