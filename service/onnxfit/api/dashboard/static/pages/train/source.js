// What the model's card and the data's card share: a place for files, a list of stored ones, and an upload's progress.

import { upload } from "../../core/api.js";
import { el, fill } from "../../core/dom.js";
import { when } from "../../core/format.js";
import { select } from "../../parts/controls.js";
import { card, linkTo } from "../../parts/frames.js";
import { loading, notice } from "../../parts/states.js";

export class Source {
  #body = el("div.stack");
  #uploading = new AbortController();
  #options;

  /** `describe` gives what to show of a model or a dataset, and `onChange` gets it, or null. */
  constructor(options) {
    this.#options = options;
    this.element = card(options.title, [this.#body, options.footer]);
    this.element.dataset.place = options.place;
    options.signal.addEventListener("abort", () => this.#uploading.abort());
  }

  /** Null offers the choice, with the `failure` that led back to it. */
  show(chosen, failure) {
    this.#uploading.abort();
    const { kind, noun, describe } = this.#options;
    if (chosen) {
      const change = el(
        "button.button.small",
        { "aria-label": `Change the ${noun}`, onclick: () => this.#pick(null) },
        "Change",
      );
      this.#fill(el("div.chosen", linkTo(kind, chosen), change), describe(chosen));
    } else {
      this.#fill(failure && notice("error", failure), this.#dropZone(), this.#storedList());
    }
  }

  refuse(failure) {
    this.#options.onChange(null);
    this.show(null, failure);
  }

  /** Resolves to the failure, if there was one. */
  async upload(name, form, query) {
    const { kind, stored, onChange } = this.#options;
    this.#uploading.abort();
    const { signal } = (this.#uploading = new AbortController());
    const [status, bar] = [loading(`Uploading ${name}…`), el("progress", { value: 0, "aria-label": "Upload" })];
    const onProgress = (share) => {
      bar.value = share;
      if (share === 1) status.textContent = `Reading ${name}…`;
    };
    onChange(null);
    this.#fill(el("div.drop", status, bar, el("button.button.small", { onclick: () => this.#pick(null) }, "Stop")));
    try {
      stored.unshift(await upload(kind, query, form, { signal, onProgress }));
      onChange(stored[0]);
      this.show(stored[0]);
    } catch (error) {
      if (!signal.aborted) this.refuse(error);
      return error;
    }
  }

  #pick(chosen) {
    this.#options.onPick();
    this.#options.onChange(chosen);
    this.show(chosen);
  }

  // The control that has the focus is about to go, and a keyboard would have to start again from the top.
  #fill(...content) {
    const hadFocus = this.#body.contains(document.activeElement);
    fill(this.#body, content);
    if (hadFocus) this.#body.querySelector("a, button, input").focus();
  }

  #dropZone() {
    const { noun, hint, place, takeFiles, orElse } = this.#options;
    const onchange = ({ target }) => takeFiles([...target.files], place);
    const input = el("input.unseen", { type: "file", multiple: true, "aria-label": `Upload a ${noun}`, onchange });
    return el(
      "label.drop",
      input,
      el("b", `Drop a ${noun} here, or `, el("span.link", "choose files"), orElse?.()),
      el("span.muted", hint),
    );
  }

  #storedList() {
    const { noun, stored } = this.#options;
    const options = stored.map(({ id, name, parent_id, created_at }) => [
      id,
      `${name} (${parent_id ? "retrained" : "uploaded"} ${when(created_at).textContent})`,
    ]);
    const list = select({ "aria-label": `Stored ${noun}s`, onchange: () => (use.disabled = !list.value) }, [
      ["", `Or pick a stored ${noun}…`],
      ...options,
    ]);
    // Arrow keys change a closed list's value at each press, so a change alone must not choose.
    const onclick = () => this.#pick(stored.find(({ id }) => id === list.value));
    const use = el("button.button", { disabled: true, "aria-label": `Use this ${noun}`, onclick }, "Use");
    return stored.length > 0 && el("div.chosen", list, use);
  }
}
