import { el } from "../core/dom.js";
import { bytes, when, whole } from "../core/format.js";
import { linkTo, pageHead } from "../parts/frames.js";
import { emptyList, fetchPage, pager } from "../parts/paging.js";
import { table } from "../parts/table.js";

const COLUMNS = [
  { title: "Dataset", style: "name", cell: (dataset) => [linkTo("datasets", dataset), el("small.muted", dataset.id)] },
  { title: "Rows", style: "number", cell: (dataset) => whole(dataset.rows) },
  { title: "Columns", style: "number", cell: (dataset) => whole(dataset.columns.length) },
  { title: "Size", style: "number minor", cell: (dataset) => bytes(dataset.size_bytes) },
  { title: "Created", style: "number minor", cell: (dataset) => when(dataset.created_at) },
];

export async function datasetsPage({ query, signal }) {
  const page = await fetchPage("datasets", query, signal);
  const content = page.items.length
    ? table("Datasets", COLUMNS, page.items)
    : emptyList("No datasets yet", "The tables, arrays, images and audio that you upload appear here.");
  return el("div.page", pageHead("Datasets", {}), el("div.card", content), pager("datasets", query, page));
}
