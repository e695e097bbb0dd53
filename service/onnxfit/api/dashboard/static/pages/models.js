import { el } from "../core/dom.js";
import { bytes, when, whole } from "../core/format.js";
import { linkTo, pageHead } from "../parts/frames.js";
import { parameterCount } from "../parts/model-summary.js";
import { emptyList, fetchPage, pager } from "../parts/paging.js";
import { table } from "../parts/table.js";

const COLUMNS = [
  { title: "Model", style: "name", cell: (model) => [linkTo("models", model), el("small.muted", model.id)] },
  { title: "Origin", cell: origin },
  { title: "Parameters", style: "number minor", cell: (model) => whole(parameterCount(model.weights)) },
  { title: "Size", style: "number minor", cell: (model) => bytes(model.size_bytes) },
  { title: "Created", style: "number minor", cell: (model) => when(model.created_at) },
];

export async function modelsPage({ query, signal }) {
  const page = await fetchPage("models", query, signal);
  const content = page.items.length
    ? table("Models", COLUMNS, page.items)
    : emptyList("No models yet", "The models that you upload appear here, and so do the retrained ones.");
  const about = [query.has("parent_id") && `Retrained from ${query.get("parent_id")}`];
  return el("div.page", pageHead("Models", { about }), el("div.card", content), pager("models", query, page));
}

function origin(model) {
  if (!model.trainable) return el("span.badge.failed", "not trainable");
  return model.parent_id ? el("span.badge.succeeded", "retrained") : el("span.badge", "uploaded");
}
