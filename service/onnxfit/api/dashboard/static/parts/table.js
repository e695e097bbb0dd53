import { el, fill } from "../core/dom.js";
import { whole } from "../core/format.js";

const ROWS_AT_ONCE = 100;

/**
 * A column is {title, cell(row), style}, where `style` holds CSS classes: "number", "name", "tight", and "minor" for
 * what a phone leaves out. A model may have thousands of weights, so rows come a hundred at a time.
 */
export function table(label, allColumns, rows) {
  const columns = allColumns.filter(Boolean);
  const head = el(
    "tr",
    columns.map(({ title, style }) => el("th", { scope: "col", class: style }, title)),
  );
  const [body, more] = [el("tbody"), el("div.more")];

  function showMore() {
    for (const row of rows.slice(body.children.length, body.children.length + ROWS_AT_ONCE)) {
      body.append(
        el(
          "tr",
          columns.map(({ cell, style }) => el("td", { class: style }, cell(row))),
        ),
      );
    }
    const left = rows.length - body.children.length;
    fill(
      more,
      left > 0 && el("button.button", { type: "button", onclick: showMore }, `Show more (${whole(left)} left)`),
    );
  }

  showMore();
  return scrolling(label, el("table", el("thead", head), body), more);
}

/** It can take the focus, so that the arrow keys scroll it. */
export const scrolling = (label, ...content) =>
  el("div.scrolls", { tabindex: 0, role: "group", "aria-label": label }, content);
