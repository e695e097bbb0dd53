// A dataset as the service understood it. The tables of columns and rows take the answer of its `preview` route.

import { el } from "../core/dom.js";
import { NOTHING, count, listed, percent, tensorType, whole } from "../core/format.js";
import { table } from "./table.js";

const MOST_COLUMNS = 40;
const MOST_FILES = 24;
const MOST_LETTERS = 60;
const COUNTED = { boxes: "Objects", mask: "Pixels", spans: "Spans" };

/** Of a dataset that was uploaded as several files. Their order is that of the rows, and a browser chooses it. */
export function filesLine({ files }) {
  const each = files.map(({ name, rows }) => `${name} (${count(rows, "row")})`);
  return files.length > 0 && el("p.muted", `In this order: ${listed(each, MOST_FILES)}`);
}

export function partsLine({ parts }) {
  const each = Object.entries(parts).map(([name, rows]) => `${name} (${count(rows, "row")})`);
  return each.length > 0 && el("p.muted", `Its own parts: ${listed(each)}`);
}

export const hasAudio = (dataset) => dataset.columns.some(({ dtype }) => dtype === "audio");

/** The classes of one column of a dataset of images or audio. */
export function classesTable(dataset, column) {
  const { dtype } = dataset.columns.find(({ name }) => name === column);
  const classes = dataset.classes[column];
  const total = classes.reduce((sum, each) => sum + each.count, 0) || 1;
  const columns = [
    { title: "Class", style: "name", cell: ({ name }) => String(name) },
    { title: hasAudio(dataset) ? "Clips" : "Images", style: "number", cell: ({ rows }) => whole(rows) },
    dtype in COUNTED && { title: COUNTED[dtype], style: "number", cell: ({ count }) => whole(count) },
    { title: "Share", style: "number", cell: ({ count }) => percent(count / total, 2) },
  ];
  return table("Classes", columns, classes);
}

/** `first` is an optional column to put before the others. */
export function columnsTable(dataset, preview, first) {
  const lacksValues = preview.columns.some((column) => column.missing);
  const columns = [
    first,
    { title: "Column", style: "name", cell: (column) => column.name },
    { title: "Type", cell: (column) => el("code.muted", tensorType(column)) },
    { title: "Values", cell: (column) => valuesOf(column, dataset.classes[column.name]) },
    lacksValues && {
      title: "Missing",
      style: "number",
      cell: (column) => (column.missing ? whole(column.missing) : ""),
    },
  ];
  return table("Columns", columns, preview.columns);
}

function valuesOf({ distinct, min, max }, classes) {
  distinct ??= classes?.map(({ name }) => name);
  if (distinct) return cut(listed(distinct, 4));
  return min === null ? NOTHING : `${cellText(min)} to ${cellText(max)}`;
}

export function rowsTable(preview) {
  const columns = preview.columns.slice(0, MOST_COLUMNS).map(({ name, dtype, shape }) => ({
    title: name,
    style: dtype === "str" || shape.length ? null : "number",
    cell: (row) => (row[name] === null ? el("span.muted", "missing") : cut(cellText(row[name]))),
  }));
  const hidden = preview.columns.length - columns.length;
  return [
    table("First rows", columns, preview.rows),
    hidden > 0 && el("p.muted", `${whole(hidden)} more columns are not shown.`),
  ];
}

function cellText(value) {
  if (Array.isArray(value)) return `[${value.map(cellText).join(", ")}]`;
  return typeof value === "number" && !Number.isInteger(value) ? String(Number(value.toPrecision(6))) : String(value);
}

const cut = (text) => (text.length > MOST_LETTERS ? `${text.slice(0, MOST_LETTERS)}…` : text);
