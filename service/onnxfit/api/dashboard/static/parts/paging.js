// A list's place is in the address, so the browser's Back button goes to the page before.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { state } from "./states.js";

const PAGE_SIZE = 25;

export function fetchPage(kind, query, signal) {
  return get(kind, { ...Object.fromEntries(query), limit: PAGE_SIZE }, signal);
}

export function pager(kind, query, page) {
  function link(text, cursor) {
    const changed = new URLSearchParams(query);
    if (cursor) changed.set("cursor", cursor);
    else changed.delete("cursor");
    return el("a.button", { href: `#/${kind}?${changed}` }, text);
  }
  const links = [query.has("cursor") && link("Newest", null), page.next_cursor && link("Older", page.next_cursor)];
  return el("nav.actions", { "aria-label": "Pages" }, links);
}

export function emptyList(title, detail) {
  return state(el("h2", title), detail, el("a.button.primary", { href: "#/" }, "Train a model"));
}
