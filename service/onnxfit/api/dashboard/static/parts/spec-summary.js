import { el } from "../core/dom.js";
import { count, listed, number, percent, whole } from "../core/format.js";
import { imageSummary } from "./image-settings.js";

const POOLINGS = {
  mean: "The mean of a text's tokens",
  first: "A text's first token",
  last: "A text's last token",
  max: "The maximum of a text's tokens",
  none: "The graph's own",
};

/** The main choices in a resolved spec, as pairs for `facts`. */
export function specFacts(spec, progress) {
  const { head, lora } = spec;
  const adapted = lora?.match ? listed(lora.match) : "every linear layer";
  const compared = spec.losses.flatMap(({ anchor, positive, negative }) => [anchor, positive, negative].flat());
  const oldRows = spec.preserve?.dataset_id;
  const trainsAll = spec.train.join() === "*" && !spec.freeze.length;
  return [
    spec.window && ["Windows", windowText(spec.window)],
    [
      "Inputs",
      Object.entries(spec.inputs).map(([name, source]) => el("div", el("code", name), " ← ", sourceText(source))),
    ],
    ...Object.entries(spec.preprocess)
      .filter(([column]) => !compared.includes(column))
      .map(([column, settings]) => preprocessFact(column, settings)),
    ...spec.losses.filter(({ anchor }) => anchor).flatMap(comparisonFacts),
    spec.target !== null && ["Target", listed(spec.target)],
    spec.classes && ["Classes", listed(spec.classes)],
    ["Loss", spec.losses.map((loss) => el("div", lossText(loss), " on ", el("code", loss.output)))],
    head && ["New head", head.kind === "add" ? "Added on top" : "In place of the last layer"],
    lora && ["LoRA", `Rank ${lora.rank}, on ${adapted}${lora.merge === false ? ", as added nodes" : ""}`],
    !trainsAll &&
      spec.train.length > 0 && [
        "Trains",
        listed(spec.train) + (spec.freeze.length ? `, but not ${listed(spec.freeze)}` : ""),
      ],
    ...(spec.optimizer.kind === "lbfgs" ? solverFacts(spec) : stepFacts(spec, progress)),
    ["Validation", validationText(spec)],
    oldRows && ["Stays good on", el("a", { href: `#/datasets/${oldRows}` }, "Old rows")],
    spec.resume_from && ["Goes on from", el("a", { href: `#/jobs/${spec.resume_from}` }, spec.resume_from)],
  ];
}

function windowText({ order_by, series, length, horizon, newest_first }) {
  const order = order_by ? `by ${listed(order_by)}` : "in the rows' order";
  const each = series ? `, for each ${listed(series)}` : "";
  const reversed = newest_first ? ", the newest first" : "";
  return `${count(length, "step")} to predict the next ${whole(horizon)}, ${order}${each}${reversed}`;
}

function audioText(column, { rate, length, normalize, frame_length, frame_step }) {
  const parts = [
    `${column}, at ${whole(rate)} Hz`,
    length && `cut or padded to ${count(length, "sample")}`,
    normalize && "normalised",
    frame_length && `in frames of ${count(frame_length, "sample")} for each ${whole(frame_step)}`,
  ];
  return parts.filter(Boolean).join(", ");
}

function preprocessFact(column, settings) {
  if (settings.kind === "image") return ["Images", imageSummary(settings)];
  if (settings.kind === "audio") return ["Audio", audioText(column, settings)];
  if (settings.kind === "words") return ["Words", `${column}, with each tag on its word's first token`];
  if (settings.kind === "chat") return ["Chats", chatText(column, settings)];
  return ["Tokenised", listed(settings.pair ? [column, settings.pair] : column)];
}

function chatText(column, { completion, tools, max_length }) {
  const length = max_length ? `, up to ${count(max_length, "token")}` : "";
  return `${listed([column, completion, tools].filter(Boolean))}${length}. The loss counts only the answers.`;
}

function comparisonFacts({ anchor, positive, negative, pooling }) {
  return [
    ["Compares", `${anchor} with ${positive}` + (negative ? `, against ${listed(negative)}` : "")],
    ["Pooling", POOLINGS[pooling]],
  ];
}

const lossText = ({ kind, cross_entropy_weight }) =>
  (cross_entropy_weight ? "cross entropy and " : "") + kind.replaceAll("_", " ");

function solverFacts({ optimizer: { pull }, epochs }) {
  const strength = pull === "auto" ? "as far as held-out rows support" : `with a pull of ${number(pull)}`;
  return [
    ["Optimizer", `lbfgs, drawn towards the uploaded weights ${strength}`],
    ["Length", `Until it converges, or for ${count(epochs, "epoch")}`],
  ];
}

function stepFacts({ optimizer, schedule, epochs, batch_size }, progress) {
  const rate =
    optimizer.learning_rate === "auto" ? "a rate found by trial" : `a rate of ${number(optimizer.learning_rate)}`;
  const length = `${count(progress.epochs, "epoch")} in ${count(progress.steps, "step")}`;
  return [
    ["Optimizer", `${optimizer.kind}, with ${rate}`],
    schedule && ["Schedule", schedule.kind.replaceAll("_", " ")],
    ["Length", `${epochs === null ? "Found by trial" : length}, with batches of ${whole(batch_size)}`],
  ];
}

function sourceText(source) {
  return source.value === undefined ? listed(source) : `the constant ${JSON.stringify(source.value).slice(0, 60)}`;
}

function validationText({ validation, window }) {
  if (!validation) return "None";
  if (validation.dataset_id) return el("a", { href: `#/datasets/${validation.dataset_id}` }, "Another dataset");
  if (validation.part) return `The dataset's ${validation.part} part`;
  const order = window ? "of each series" : `by ${validation.order_by ?? "their order"}`;
  const inTime = validation.by_time ? `, the latest ${order}` : "";
  const which = (validation.group_by ? `, whole groups by ${validation.group_by}` : "") + inTime;
  if (validation.folds)
    return `${count(validation.folds, "fold")} of the rows${which}; the model then has all of them`;
  const refit = validation.refit ? "; the model then has all rows" : "";
  return `${percent(validation.fraction)} of the rows, held out${which}${refit}`;
}
