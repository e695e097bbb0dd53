import { listed } from "../../core/format.js";
import { modelFacts, modelProblems } from "../../parts/model-summary.js";
import { settingsPart } from "./files.js";
import { Source } from "./source.js";

export function modelCard({ draft, ...shared }) {
  // They are kept, so that external data or a JSON file can be dropped after the model, or before it.
  let file = null;
  const companions = new Map();

  function forget() {
    file = null;
    companions.clear();
  }

  const source = new Source({
    ...shared,
    title: "Model",
    noun: "model",
    kind: "models",
    place: "model",
    hint: "An .onnx file, with any external data, tokenizer.json, config.json and preprocessor_config.json",
    describe: (model) => [modelFacts(model), modelProblems(model)],
    onChange: (model) => draft.setModel(model),
    onPick: forget,
  });

  function take(dropped) {
    if (dropped.model && file) forget();
    file = dropped.model ?? file;
    for (const companion of dropped.companions) companions.set(settingsPart(companion) ?? companion.name, companion);
    const names = [...companions.values()].map(({ name }) => name);
    if (!file) return source.refuse({ detail: `Add the .onnx file that goes with ${listed(names)}.` });
    const form = new FormData();
    form.append("file", file);
    for (const companion of companions.values()) form.append(settingsPart(companion) ?? "external_data", companion);
    source.upload(file.name, form, {});
  }

  source.show(draft.model);
  return { element: source.element, take };
}
