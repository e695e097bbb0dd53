// Holds a tab to the one project that it shows.

import { el, fill } from "./dom.js";
import { exchange, parsed } from "./exchange.js";

let shown = null;
let check = null; // of the latest key

/** Null until a request has been let through. */
export const shownProject = () => shown;

/**
 * Every request waits for this. If `key` opens another project than the one that is shown, the tab starts afresh and
 * this never resolves, so nothing that was meant for the one project reaches the other.
 */
export async function confirmProject(key) {
  if (check?.key !== key) check = { key, done: enterProjectOf(key) };
  try {
    await check.done;
  } catch (error) {
    check = null;
    throw error;
  }
}

async function enterProjectOf(key) {
  const { name } = await parsed(await exchange("GET", "v1/project", key));
  if (shown !== null && name !== shown) {
    location.reload();
    await new Promise(() => {});
  }
  shown = name;
  const label = document.querySelector("#project");
  label.title = name;
  fill(label, el("span.minor", "Project "), el("b", name));
}
