import { get } from "../../core/api.js";
import { el } from "../../core/dom.js";
import { bytes, count, when } from "../../core/format.js";
import { deleteButton } from "../../parts/controls.js";
import { classesTable, columnsTable, filesLine, partsLine, rowsTable } from "../../parts/dataset-tables.js";
import { card, pageHead } from "../../parts/frames.js";
import { imageColumn, isAnnotated } from "../../parts/image-settings.js";
import { failureSlot, later, notices } from "../../parts/states.js";
import { imagesCard } from "./images.js";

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
    const columns = card("Columns", columnsTable(dataset, preview));
    const classes = Object.keys(dataset.classes).map((column, _, all) =>
      card(all.length > 1 ? `Classes of ${column}` : "Classes", classesTable(dataset, column)),
    );
    // The pictures say more of boxes and masks than their first rows would.
    return [
      classes.length ? el("div.pair", classes, columns) : columns,
      !isAnnotated(dataset) && card("First rows", rowsTable(preview)),
    ];
  });
  const images = imageColumn(dataset) && later(() => imagesCard(dataset, signal));
  const about = [filesLine(dataset), partsLine(dataset), notices("warning", dataset.warnings)];
  return el("div.page", head, failure, about, images, tables);
}
