// Takes files that are dropped on the page, and tells what each is.

import { packDropped } from "./folders.js";

const DATA = /\.(csv|tsv|txt|xls[xb]?|ods|json|jsonl|ndjson|parquet|np[yz]|safetensors|tar|t?gz)$/i;
const MODEL = /\.onnx$/i;
const WEIGHTS = /\.(onnx[._]data(_\d+)?|data|bin|weights?)$/i;
const ZIP = /\.zip$/i;

// By the part that each is uploaded as. A browser adds a number to the name of a second download.
const SETTINGS_FILES = {
  tokenizer: /tokenizer.*\.json$/i,
  preprocessor_config: /^preprocessor_config.*\.json$/i,
  config: /^config( ?\(\d+\))?\.json$/i,
};

/** Which of a model's JSON files this is, if any. */
export const settingsPart = ({ name }) => Object.keys(SETTINGS_FILES).find((part) => SETTINGS_FILES[part].test(name));

const isOfAModel = (file) => MODEL.test(file.name) || WEIGHTS.test(file.name) || Boolean(settingsPart(file));

/**
 * A model, its companions (external data and its JSON files), and data. Where a name does not tell, `place` does: it is
 * "model" or "data" for the card that got the files.
 */
export function sortFiles(files, place) {
  const named = files.find(({ name }) => MODEL.test(name));
  const isData = (file) => {
    if (MODEL.test(file.name) || settingsPart(file)) return false;
    if (DATA.test(file.name)) return true;
    if (named) return ZIP.test(file.name);
    return place ? place === "data" : !WEIGHTS.test(file.name);
  };
  const others = files.filter((file) => !isData(file));
  const model = named ?? others.find(({ name }) => ZIP.test(name));
  return { model, companions: others.filter((file) => file !== model), data: files.filter(isData) };
}

export function acceptDrops(takeFiles, report, signal) {
  const highlight = (isOn) => document.body.classList.toggle("dragging", isOn);

  function hover(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    highlight(true);
  }

  async function drop(event) {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    highlight(false);
    const files = [...event.dataTransfer.files];
    const place = event.target.closest?.("[data-place]")?.dataset.place;
    const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
    if (!entries.some(({ isDirectory }) => isDirectory)) return takeFiles(files, place);
    if (place === "model") return report({ detail: "A folder cannot be a model. Drop the files in it." });
    // Whatever comes with a folder belongs to its images, such as a data.yaml, unless it is the model's.
    const packed = entries.filter((entry) => entry.isDirectory || !isOfAModel(entry));
    try {
      const archive = await packDropped(packed);
      if (!signal.aborted) takeFiles([...files.filter(isOfAModel), archive], place);
    } catch (error) {
      report({ detail: `The folder cannot be read. ${error.message}` });
    }
  }

  addEventListener("dragover", hover, { signal });
  addEventListener("dragleave", (event) => event.relatedTarget || highlight(false), { signal });
  addEventListener("drop", drop, { signal });
}
