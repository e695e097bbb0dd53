// Keeps a page up to date. It polls, because an EventSource cannot send a key.

const PAUSE_MS = 1000;
const PAUSE_AFTER_FAILURE_MS = 3000;

/**
 * Calls `update` after each pause until it returns false. `report` gets each failure, and null once all is well again.
 * An outage is waited out. A refusal would only be repeated, so it ends the polling.
 */
export async function poll(update, report, signal, shortestPause = PAUSE_MS) {
  let pause = shortestPause;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, pause));
    if (signal.aborted) return;
    if (document.hidden) continue;
    const began = performance.now();
    try {
      const goesOn = await update();
      report(null);
      if (!goesOn) return;
      pause = Math.max(shortestPause, 3 * (performance.now() - began)); // so a busy service is asked less often
    } catch (error) {
      if (signal.aborted) return;
      const passes = error.status === 0 || error.status >= 500;
      report({ detail: `${error.message} ${passes ? "Trying again…" : "This page is no longer updated."}` });
      if (!passes) return;
      pause = PAUSE_AFTER_FAILURE_MS;
    }
  }
}
