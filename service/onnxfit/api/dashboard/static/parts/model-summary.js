import { el } from "../core/dom.js";
import { count, tensorType, whole } from "../core/format.js";
import { facts } from "./frames.js";
import { notices } from "./states.js";

const MOST_TENSORS = 6;
const SCALING_SOURCES = {
  record: "As in its last training",
  uint8: "None, since it takes raw pixels",
  metadata: "As its metadata says",
  preprocessor_config: "As its preprocessor_config.json says",
  config: "As its config.json says",
};

export const sizeOf = ({ shape }) => (shape ?? []).reduce((product, size) => product * size, 1);

export const parameterCount = (weights) => weights.reduce((sum, weight) => sum + sizeOf(weight), 0);

export const modelProblems = (model) => notices(model.trainable ? "warning" : "error", model.problems);

export function modelFacts(model) {
  const trainable = model.weights.filter((weight) => weight.trainable);
  const configs = Object.keys(model.companions).filter((part) => part !== "tokenizer");
  return facts([
    ["Inputs", tensors(model.inputs)],
    ["Outputs", tensors(model.outputs)],
    trainable.length > 0 && [
      "Trainable",
      `${count(parameterCount(trainable), "number")} in ${count(trainable.length, "weight")}`,
    ],
    [
      "Opsets",
      Object.entries(model.opsets)
        .map((opset) => opset.join(" "))
        .join(", "),
    ],
    model.tokenizer_sha256 && ["Tokenizer", "Included, so it takes raw text"],
    configs.length > 0 && ["Configs", configs.join(", ")],
    model.pixel_scaling && ["Pixel scaling", SCALING_SOURCES[model.pixel_scaling]],
  ]);
}

function tensors(all) {
  const lines = all.map((tensor) => el("div", tensor.name, " ", el("code.muted", tensorType(tensor))));
  if (all.length <= MOST_TENSORS) return lines;
  const rest = el("details", el("summary", `${whole(all.length - MOST_TENSORS)} more`), lines.slice(MOST_TENSORS));
  return [lines.slice(0, MOST_TENSORS), rest];
}
