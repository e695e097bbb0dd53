// Names a job's curves.

import { number } from "../core/format.js";
import { lowerIsBetter, scoreText, scoreTitle } from "../parts/scores.js";

export const UNITS = [
  ["epoch", "Epochs"],
  ["step", "Steps"],
];
export const SCALES = [
  [true, "Log"],
  [false, "Linear"],
];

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
