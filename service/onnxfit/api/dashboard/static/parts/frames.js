// The frames that every page is made of.

import { el } from "../core/dom.js";

export function pageHead(title, { badge, about = [], actions }) {
  const line = about.filter(Boolean).map((each) => el("span", each));
  const heading = el("div.title", el("h1", title), badge);
  return el("header.page-head", el("div", heading, el("p.about", line)), el("div.actions", actions));
}

export function card(title, content, tools) {
  const head = el("header", el("h2", title), tools && el("div.actions", tools));
  return el("section.card", { "aria-label": title }, head, content);
}

/** `pairs` are [term, value]. A pair that is false or null is left out. */
export function facts(pairs) {
  return el(
    "dl.facts",
    pairs.filter(Boolean).map(([term, value]) => [el("dt", term), el("dd", value)]),
  );
}

export const codeBlock = (label, text) => el("pre", { tabindex: 0, role: "group", "aria-label": label }, text);

/** A link to a model or a dataset, which is null once it has been deleted. */
export function linkTo(kind, found, id) {
  return found ? el("a", { href: `#/${kind}/${found.id}` }, found.name) : el("span.muted", `${id} (deleted)`);
}
