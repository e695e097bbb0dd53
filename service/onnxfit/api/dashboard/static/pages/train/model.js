import { listed } from "../../core/format.js";
import { modelFacts, modelProblems } from "../../parts/model-summary.js";
import { folderButton } from "./folders.js";
import { modelIn } from "./model-folders.js";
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
    hint: "An .onnx file, with any external data, tokenizer.json and configs. Or its whole folder from Hugging Face.",
    orElse: () => [" or ", folderButton("Choose a model's folder", takeFolder)],
    describe: (model) => [modelFacts(model), modelProblems(model)],
    onChange: (model) => draft.setModel(model),
    onPick: forget,
  });

  function take(dropped) {
    if (dropped.model && file) forget();
    file = dropped.model ?? file;
    for (const [part, each] of dropped.companions)
      companions.set(part === "external_data" ? each.name : part, [part, each]);
    const names = [...companions.values()].map(([, { name }]) => name);
    if (!file) return source.refuse({ detail: `Add the .onnx file that goes with ${listed(names)}.` });
    const form = new FormData();
    form.append("file", file);
    for (const [part, each] of companions.values()) form.append(part, each);
    source.upload(file.name, form, {});
  }

  async function takeFolder({ members }) {
    try {
      take(await modelIn(members));
    } catch (error) {
      source.refuse({ detail: `The folder cannot be read. ${error.message}` });
    }
  }

  source.show(draft.model);
  return { element: source.element, take };
}
