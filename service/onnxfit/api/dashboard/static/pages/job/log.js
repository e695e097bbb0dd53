import { get } from "../../core/api.js";
import { el, refresh } from "../../core/dom.js";
import { downloadLink } from "../../parts/controls.js";
import { card } from "../../parts/frames.js";

const LATEST_LINES = 100;

export function logCard(id, signal, report) {
  const lines = el("div");
  // Its direction is reversed, so that it stays scrolled to the end as lines come.
  const box = el("div.log", { tabindex: 0, role: "group", "aria-label": "The log's latest lines" }, lines);

  async function update() {
    const { items } = await get(`jobs/${id}/logs`, { limit: LATEST_LINES }, signal);
    refresh(lines, items.length ? items.reverse().map(logLine) : el("span.muted", "Nothing yet."));
  }

  const whole = downloadLink("a.button.small", "Download log", {
    path: `jobs/${id}/logs`,
    query: { format: "text" },
    name: `${id}.log`,
    report,
  });
  return { element: card("Log", box, whole), update };
}

function logLine({ created_at, level, message }) {
  const time = new Date(created_at).toLocaleTimeString("en-GB");
  return el("div.line", { class: level }, el("time.muted", { datetime: created_at }, time), el("span", message));
}
