// Takes files that are dropped on the page, and tells what each is.

const DATA = /\.(csv|tsv|txt|xls[xb]?|ods|json|jsonl|ndjson|parquet|np[yz]|safetensors|tar|t?gz)$/i;
const MODEL = /\.onnx$/i;
const WEIGHTS = /\.(onnx[._]data(_\d+)?|data|bin|weights?)$/i;
const ZIP = /\.zip$/i;

export const isTokenizer = (file) => /tokenizer.*\.json$/i.test(file.name);

/**
 * A model, its companions (external data and a tokenizer), and data. Where a name does not tell, `place` does: it is
 * "model" or "data" for the card that got the files.
 */
export function sortFiles(files, place) {
  const named = files.find(({ name }) => MODEL.test(name));
  const isData = (file) => {
    if (MODEL.test(file.name) || isTokenizer(file)) return false;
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

  function drop(event) {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    highlight(false);
    if ([...event.dataTransfer.items].some((item) => item.webkitGetAsEntry()?.isDirectory)) {
      return report({ detail: "A folder cannot be uploaded. Drop the files in it, or for images, a zip of it." });
    }
    takeFiles([...event.dataTransfer.files], event.target.closest?.("[data-place]")?.dataset.place);
  }

  addEventListener("dragover", hover, { signal });
  addEventListener("dragleave", (event) => event.relatedTarget || highlight(false), { signal });
  addEventListener("drop", drop, { signal });
}
