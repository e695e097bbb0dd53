// What stands in for content: while it loads, when there is none, and when it failed.

import { el, fill } from "../core/dom.js";
import { withCode } from "../core/format.js";

export const loading = (text = "Loading…") => el("p.loading", { role: "status" }, text);

export const state = (heading, detail, action) => el("div.state", heading, el("p", withCode(detail)), action);

/** `tone` is "error", "warning" or "info". It takes the API's notices as well as exceptions. */
export function notice(tone, { code, detail, message, advice, passed }) {
  const label = typeof code === "string" && el("strong", `${sentence(code)}. `);
  const text = [detail ?? message, advice].filter(Boolean).join(" ");
  const element = el(`p.notice.${tone}`, { role: tone === "error" && "alert" }, label, withCode(text));
  // It cannot just go: what the user asked for is still not done.
  if (code === "offline") {
    const back = `The service is back. ${advice ?? "It did not answer this request, so try again."}`;
    passed.then(() => element.replaceWith(notice("info", { detail: back })));
  }
  return element;
}

const sentence = (code) => code[0].toUpperCase() + code.slice(1).replaceAll("_", " ");

export function notices(tone, all, most = 10) {
  const shown = all.map((each) => notice(tone, each));
  if (all.length <= most) return shown;
  const rest = el("details", el("summary", `${all.length - most} more`), el("div.stack", shown.slice(most)));
  return [...shown.slice(0, most), rest];
}

/** An element that gets what `load` resolves to. If that fails, the rest of the page still stands. */
export function later(load) {
  const element = el("div.stack");
  async function attempt() {
    fill(element, loading());
    try {
      fill(element, await load());
    } catch (error) {
      const again = el("button.button", { onclick: attempt }, "Try again");
      fill(element, notice("error", error), el("div.actions", again));
      error.passed?.then(() => again.isConnected && attempt());
    }
  }
  attempt();
  return element;
}

/** A place for the latest failure of polling or of a button. `report(null)` clears it. */
export function failureSlot() {
  const element = el("div.stack");
  const report = (error) => fill(element, error && notice("error", error));
  return { element, report };
}
