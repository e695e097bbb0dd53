import { get } from "../../core/api.js";
import { el } from "../../core/dom.js";
import { count, listed } from "../../core/format.js";
import { field, select } from "../../parts/controls.js";
import { columnsTable, filesLine, partsLine, rowsTable } from "../../parts/dataset-tables.js";
import { isAnnotated } from "../../parts/image-settings.js";
import { later, notices } from "../../parts/states.js";
import { folderButton, tar } from "./folders.js";
import { Source } from "./source.js";

// By the names that the service's messages use. Null takes any text.
const TABLE_OPTIONS = {
  delimiter: ["comma", "semicolon", "tab", "pipe", "space"],
  decimal: ["point", "comma"],
  header: ["true", "false"],
  units_row: ["true", "false"],
  quotes: ["true", "false"],
  conll: ["true", "false"],
  date_order: ["dmy", "mdy", "ymd"],
  sheet: null,
  encoding: null,
  skip_rows: null,
  max_rows: null,
  missing_values: null,
};

const IMAGE = /\.(jpe?g|png|gif|bmp|webp|tiff?)$/i;

export function dataCard({ draft, ...shared }) {
  let files = [];
  const reading = readingForm(send);
  const footer = el("details", { hidden: true }, el("summary", "Read the table another way"), reading);
  const source = new Source({
    ...shared,
    title: "Data",
    noun: "dataset",
    kind: "datasets",
    place: "data",
    hint: "CSV, Excel, JSON, Parquet, CoNLL, .npz, or a folder or an archive of images or audio. Several files make one dataset.",
    orElse: () => [" or ", folderButton("Choose a folder", ({ name, members }) => take([tar(name, members)]))],
    footer,
    describe: (dataset) => describe(dataset, draft, shared.signal),
    onChange: (dataset) => draft.setDataset(dataset),
    onPick: () => (footer.hidden = true),
  });

  async function send() {
    const form = new FormData();
    for (const file of files) form.append("file", file);
    const name = files.length > 1 ? count(files.length, "file") : files[0].name;
    const failure = await source.upload(name, form, Object.fromEntries(new FormData(reading)));
    if (failure?.name === "AbortError") return;
    footer.hidden = isAnnotated(draft.dataset);
    footer.open = failure?.code === "ambiguous_table" || (footer.open && Boolean(failure));
  }

  function take(dropped) {
    footer.hidden = true;
    const images = dropped.map(({ name }) => name).filter((name) => IMAGE.test(name));
    if (images.length > 1) return source.refuse({ detail: `These are images: ${listed(images)}. Drop their folder.` });
    files = dropped;
    reading.reset();
    send();
  }

  draft.onChange(() => {
    for (const box of source.element.querySelectorAll("input[type=checkbox]"))
      box.checked = !ignored(draft).includes(box.value);
  });
  source.show(draft.dataset);
  return { element: source.element, take };
}

const ignored = (draft) => [draft.spec.ignore ?? []].flat();

function describe(dataset, draft, signal) {
  function checkbox({ name }) {
    const onchange = ({ target }) => {
      const ignore = [...ignored(draft).filter((each) => each !== name), ...(target.checked ? [] : [name])];
      draft.set({ ignore: ignore.length ? ignore : undefined });
    };
    return el("input", {
      type: "checkbox",
      value: name,
      checked: !ignored(draft).includes(name),
      "aria-label": `Use ${name}`,
      onchange,
    });
  }
  const tables = later(async () => {
    const preview = await get(`datasets/${dataset.id}/preview`, { rows: 5 }, signal);
    const columns = columnsTable(dataset, preview, { title: "Use", style: "tight", cell: checkbox });
    return [columns, el("details", el("summary", "First rows"), rowsTable(preview))];
  });
  return [
    el("p.muted", `${count(dataset.rows, "row")} and ${count(dataset.columns.length, "column")}`),
    filesLine(dataset),
    partsLine(dataset),
    notices("warning", dataset.warnings),
    tables,
  ];
}

function readingForm(send) {
  const fields = Object.entries(TABLE_OPTIONS).map(([name, choices]) => {
    const control = choices
      ? select({ name }, [["", "automatic"], ...choices.map((choice) => [choice, choice])])
      : el("input", { name, placeholder: "automatic" });
    return field(name, control);
  });
  const onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  return el("form.stack", { onsubmit }, el("div.fields", fields), el("div.actions", el("button.button", "Read again")));
}
