// Keeps a page up to date. It polls, because an EventSource cannot send a key.

import { pause } from "./connection.js";
import { el } from "./dom.js";

const PAUSE_MS = 1000;
const PAUSE_AFTER_FAILURE_MS = 3000;
const LONGEST_PAUSE_MS = 10_000;
const OVERDUE_MS = 7000;

/**
 * Calls `update` after each pause until it returns false. `report` gets each failure, and null once all is well again.
 * An outage is waited out. A refusal would only be repeated, so it ends the polling.
 */
export async function poll(update, report, signal, shortestPause = PAUSE_MS) {
  function reportStale(detail) {
    if (signal.aborted) return;
    report({ detail });
    // The next update puts the status back.
    for (const badge of document.querySelectorAll("[data-live]")) {
      badge.replaceWith(el("span.badge.unknown", "unknown"));
    }
  }

  let wait = shortestPause;
  for (;;) {
    await pause(wait);
    if (signal.aborted) return;
    if (document.hidden) continue;
    const began = performance.now();
    const overdue = setTimeout(reportStale, OVERDUE_MS, "The service does not answer, so this page is out of date.");
    try {
      const goesOn = await update();
      report(null);
      if (!goesOn) return;
      // A busy service is asked less often. But an answer that sat out a hang says nothing of the next one.
      wait = Math.max(shortestPause, Math.min(3 * (performance.now() - began), LONGEST_PAUSE_MS));
    } catch (error) {
      const passes = error.status === 0 || error.status >= 500;
      reportStale(`${error.message} ${passes ? "Trying again…" : "This page is no longer updated."}`);
      if (!passes) return;
      wait = PAUSE_AFTER_FAILURE_MS;
    } finally {
      clearTimeout(overdue);
    }
  }
}
