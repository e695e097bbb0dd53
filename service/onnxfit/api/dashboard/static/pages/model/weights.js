import { get } from "../../core/api.js";
import { el, fill } from "../../core/dom.js";
import { NOTHING, count, listed, number, percent, tensorType, whole } from "../../core/format.js";
import { segmented } from "../../parts/controls.js";
import { sizeOf } from "../../parts/model-summary.js";
import { later, notice } from "../../parts/states.js";
import { table } from "../../parts/table.js";

const ORDERS = Object.entries({ moved: "Most moved", file: "As in the file" });
const COLUMNS = [
  { title: "Weight", style: "name", cell: nameCell },
  { title: "Type", style: "minor", cell: (weight) => el("code.muted", tensorType(weight)) },
  { title: "Numbers", style: "number", cell: (weight) => whole(sizeOf(weight)) },
];

export function weights(model, signal) {
  if (!model.weights.length) return el("p.muted", "The model has no weights that training could change.");
  if (!model.parent_id) return table("Weights", COLUMNS, model.weights);
  return later(async () => {
    try {
      return movedWeights(model, (await get(`models/${model.id}/changes`, {}, signal)).weights);
    } catch (error) {
      if (error.code !== "input_deleted") throw error;
      return [notice("info", error), table("Weights", COLUMNS, model.weights)];
    }
  });
}

function movedWeights(model, changes) {
  const rows = model.weights.map((weight, index) => ({ ...weight, ...changes[index] }));
  const rank = ({ distance, relative }) => (distance === 0 ? 0 : (relative ?? Number.MAX_VALUE));
  const ordered = { moved: rows.toSorted((a, b) => rank(b) - rank(a)), file: rows };
  const tableIn = (order) => table("Weights", [...COLUMNS, ...changeColumns(rows)], ordered[order]);
  const list = el("div", tableIn("moved"));
  const moved = `${whole(rows.filter(rank).length)} of ${count(rows.length, "weight")} moved.`;
  const note = el(
    "p.muted",
    `${moved} A percentage is the distance from the parent's weight, over that weight's norm.`,
  );
  return [
    el(
      "div.spread",
      note,
      segmented("Order", ORDERS, "moved", (order) => fill(list, tableIn(order))),
    ),
    list,
  ];
}

function nameCell({ name, aliases, trainable, reason }) {
  const note = trainable ? listed(aliases, 2) : `Not trained unless asked for: ${reason}`;
  return [name, note && el("small.muted", note)];
}

function changeColumns(rows) {
  const furthest = rows.reduce((most, { relative }) => Math.max(most, relative ?? 0), 0);

  function moved({ distance, relative }) {
    if (distance === null) return el("span.muted", "new");
    if (distance === 0) return el("span.muted", "unchanged");
    if (relative === null) return `${number(distance, 3)} from zero`;
    return el("span.bar", { "--share": relative / furthest }, percent(relative, 2));
  }

  return [
    { title: "Moved", cell: moved },
    { title: "Largest change", style: "number minor", cell: ({ largest }) => (largest ? number(largest, 3) : NOTHING) },
  ];
}
