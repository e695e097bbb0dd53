// Takes files that are dropped on the page, and tells what each is.

import { droppedFolder, tar } from "./folders.js";
import { COMPANIONS, isModelFolder, modelIn } from "./model-folders.js";

const DATA = /\.(csv|tsv|txt|conll\w*|iob2?|bio|xls[xb]?|ods|json|jsonl|ndjson|parquet|np[yz]|safetensors|tar|t?gz)$/i;
const MODEL = /\.onnx$/i;
const WEIGHTS = /\.(onnx[._]data(_\d+)?|data|bin|weights?)$/i;
const ZIP = /\.zip$/i;
const RENAMED = {
  tokenizer_config: /tokenizer_config.*\.json$/,
  tokenizer: /tokenizer.*\.json$/,
  preprocessor_config: /^preprocessor_config.*\.json$/,
  vocabulary: /^tokens\.txt$|^ppocr.*\.txt$|(^|_)dict\.txt$/,
  chat_template: /\.jinja2?$/,
};

/** The part that a loose file is uploaded as, if it describes a model. A second download has a number in its name. */
function settingsPart({ name }) {
  const plain = name.toLowerCase().replace(/ ?\(\d+\)(?=\.\w+$)/, "");
  const exact = Object.keys(COMPANIONS).find((part) => COMPANIONS[part].split("/").at(-1) === plain);
  return exact ?? Object.keys(RENAMED).find((part) => RENAMED[part].test(plain));
}

const isOfAModel = (file) => MODEL.test(file.name) || WEIGHTS.test(file.name) || Boolean(settingsPart(file));

/**
 * A model, its companions (external data and its configs) as [part, file], and data. Where a name does not tell,
 * `place` does: it is "model" or "data" for the card that got the files.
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
  const companions = others.filter((file) => file !== model).map(withPart);
  return { model, companions, data: files.filter(isData) };
}

const withPart = (file) => [settingsPart(file) ?? "external_data", file];

/** The same for folders, each as its name and its [path, file], and the loose files that came with them. */
export async function sortFolders(folders, loose, place) {
  const own = place === "model" ? folders[0] : place !== "data" && folders.find(({ members }) => isModelFolder(members));
  const ofImages = folders.filter((folder) => folder !== own);
  // Whatever comes with a folder of images belongs to it, such as a data.yaml, unless it is the model's.
  const packed = ofImages.length ? loose.filter((file) => !isOfAModel(file)) : [];
  const unpacked = loose.filter((file) => !packed.includes(file));
  const sorted = sortFiles(unpacked, own ? "data" : place);
  if (ofImages.length) {
    const members = [...ofImages.flatMap(({ members }) => members), ...packed.map((file) => [file.name, file])];
    sorted.data.push(tar(ofImages[0].name, members));
  }
  if (!own) return sorted;
  const { model, companions } = await modelIn(own.members);
  return { model, companions: [...companions, ...sorted.companions], data: sorted.data };
}

export function acceptDrops(take, report, signal) {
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
    if (!entries.some(({ isDirectory }) => isDirectory)) return take(sortFiles(files, place));
    const loose = files.filter(({ name }) => !entries.some((entry) => entry.isDirectory && entry.name === name));
    try {
      const folders = await Promise.all(entries.filter(({ isDirectory }) => isDirectory).map(droppedFolder));
      const sorted = await sortFolders(folders, loose, place);
      if (!signal.aborted) take(sorted);
    } catch (error) {
      report({ detail: `The folder cannot be read. ${error.message}` });
    }
  }

  addEventListener("dragover", hover, { signal });
  addEventListener("dragleave", (event) => event.relatedTarget || highlight(false), { signal });
  addEventListener("drop", drop, { signal });
}
