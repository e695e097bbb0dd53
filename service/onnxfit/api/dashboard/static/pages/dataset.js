import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { bytes, count, when } from "../core/format.js";
import { deleteButton } from "../parts/controls.js";
import { columnsTable, filesLine, rowsTable } from "../parts/dataset-tables.js";
import { card, pageHead } from "../parts/frames.js";
import { failureSlot, later, notices } from "../parts/states.js";

export async function datasetPage({ id, signal }) {
  const dataset = await get(`datasets/${id}`, {}, signal);
  const { element: failure, report } = failureSlot();
  const head = pageHead(dataset.name, {
    about: [count(dataset.rows, "row"), bytes(dataset.size_bytes), when(dataset.created_at), el("code", id)],
    actions: [
      el("a.button.primary", { href: `#/?dataset=${id}` }, "Train on this"),
      deleteButton({
        kind: "datasets",
        id,
        name: dataset.name,
        consequence: "Its jobs and their models stay.",
        report,
      }),
    ],
  });
  const tables = later(async () => {
    const preview = await get(`datasets/${id}/preview`, {}, signal);
    return [card("Columns", columnsTable(preview)), card("First rows", rowsTable(preview))];
  });
  return el("div.page", head, failure, filesLine(dataset), notices("warning", dataset.warnings), tables);
}
