// Pages of images with their boxes, masks or labels. It shows the answer of any `images` route.

import { dialog } from "../core/dialog.js";
import { el, fill } from "../core/dom.js";
import { whole } from "../core/format.js";
import { annotatedImage, hideBoxesBelow } from "./annotated-image.js";
import { loading, notice } from "./states.js";

const VIEWS = { truth: "Truth", before: "Before", after: "After" };
const MARKS = { boxes: "boxes", mask: "masks" };

export class Gallery {
  element = el("div.stack.gallery");
  #body = el("div.stack");
  #place = el("span.muted", { role: "status" });
  #previous = el("button.button.small", { type: "button", onclick: () => this.#turn(-1) }, "Previous");
  #next = el("button.button.small", { type: "button", onclick: () => this.#turn(1) }, "Next");
  #pager = el(
    "nav.actions",
    { "aria-label": "Pages of images", hidden: true },
    this.#previous,
    this.#next,
    this.#place,
  );
  #marks = el("input", { type: "checkbox", checked: true });
  #options;
  #start = 0;
  #total = 0;
  #version = 0;
  #isAsking = false;

  /** `load` resolves to the page for a `{cursor, limit}`. Boxes that score less than `minScore` are hidden. */
  constructor(options) {
    this.#options = options;
    this.#marks.onchange = () => this.element.classList.toggle("bare", !this.#marks.checked);
    fill(this.element, this.#body, this.#pager);
  }

  /** Has the next `show` load the first page. */
  rewind() {
    this.#start = 0;
  }

  /** Loads the page anew. */
  async show() {
    const asked = ++this.#version;
    if (!this.#body.hasChildNodes()) fill(this.#body, loading("Drawing the images…"));
    this.#body.ariaBusy = "true";
    // One at a time, since each request is a process on the server, which giving up on it would not stop.
    if (this.#isAsking) return;
    this.#isAsking = true;
    const { load, limit, signal } = this.#options;
    const answer = await load({ cursor: this.#start, limit }).catch((error) => error);
    this.#isAsking = false;
    if (signal.aborted) return;
    if (asked !== this.#version) return this.show();
    this.#body.ariaBusy = null;
    if (answer instanceof Error) this.#showFailure(answer);
    else this.#showPage(answer);
  }

  setMinScore(minScore) {
    this.#options.minScore = minScore;
    for (const each of this.element.querySelectorAll(".annotated")) hideBoxesBelow(each, minScore);
  }

  // The buttons stay enabled at either end, or a keyboard would lose its place there.
  #turn(pages) {
    const start = this.#start + pages * this.#options.limit;
    if (start < 0 || start >= this.#total) return;
    this.#start = start;
    this.show();
  }

  #showFailure(error) {
    const mayPass = ![409, 422].includes(error.status);
    const again = el("button.button", { type: "button", onclick: () => this.show() }, "Try again");
    fill(this.#body, notice("error", error), mayPass && el("div.actions", again));
    this.#pager.hidden = true;
    error.passed?.then(() => again.isConnected && this.show());
  }

  #showPage({ items, total, next_cursor, legend, notes }) {
    const colours = new Map(legend.map(({ name, colour }) => [name, colour]));
    const kinds = Object.keys(MARKS).filter((kind) => items.some(({ truth }) => truth[kind]));
    const toggle = el("label.check", this.#marks, `Show the ${kinds.map((kind) => MARKS[kind]).join(" and ")}`);
    fill(
      this.#body,
      notes.map(({ detail }) => el("p.muted", detail)),
      legend.length > 0 && el("div.spread", legendList(legend), toggle),
      el(
        "div.thumbnails",
        { class: items.some(isCompared) && "compared" },
        items.map((item) => this.#figure(item, colours)),
      ),
    );
    this.#total = total;
    this.#pager.hidden = total <= this.#options.limit;
    this.#previous.ariaDisabled = String(this.#start === 0);
    this.#next.ariaDisabled = String(!next_cursor);
    this.#place.textContent = `${whole(this.#start + 1)} to ${whole(this.#start + items.length)} of ${whole(total)}`;
  }

  #figure(item, colours) {
    const views = () =>
      (isCompared(item) ? Object.keys(VIEWS) : ["truth"]).map((view) =>
        el(
          "span.view",
          isCompared(item) && el("b", VIEWS[view]),
          annotatedImage(item, item[view], colours, this.#options.minScore ?? 0),
        ),
      );
    const row = `Row ${whole(item.row)}`;
    const name = item.name?.split("/").at(-1) ?? row;
    const about = [item.name && row, item.part, `${item.width} × ${item.height} pixels`].filter(Boolean).join(" · ");
    const enlarged = () => el("div.enlarged", views(), el("div", labels(item), el("span.muted", about)));
    const onclick = () => dialog(item.name ?? row, enlarged(), null, "Close");
    return el(
      "figure",
      el("button.views", { type: "button", "aria-label": `Enlarge ${name}`, onclick }, views()),
      el("figcaption", labels(item), el("div.muted.caption", el("span", name), item.part && el("span", item.part))),
    );
  }
}

/** A model's boxes and masks each need a copy of the image. Its labels do not. */
const isCompared = ({ after }) => Boolean(after?.boxes || after?.mask);

function labels(item) {
  const { label } = item.truth;
  if (label === null) return null;
  const answer = (view) =>
    item[view] &&
    el(
      "div",
      el("span.muted", `${VIEWS[view]}: `),
      el("span", { class: item[view].label === label ? "better" : "worse" }, item[view].label),
    );
  return el("div", el("b", label), answer("before"), answer("after"));
}

function legendList(legend) {
  const entries = legend.map(({ name, colour }) =>
    el("li", el("i.swatch", { "--colour": colour ?? "transparent" }), name),
  );
  return el("ul.legend", { "aria-label": "Legend" }, entries);
}
