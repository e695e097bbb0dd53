// Knows whether the service answers, and says so in the top bar.

const PROBE_TIMEOUT_MS = 5000;
const PAUSE_MS = 2000;

let probing = null;

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Resolves once the service answers, to whether it was away. All who wait share one probe. */
export function untilAnswering() {
  probing ??= probeUntilAnswered().finally(() => (probing = null));
  return probing;
}

/** Resolves when a request that failed is worth repeating. Never at once, as it may fail on a healthy service too. */
export async function untilWorthRetrying() {
  await Promise.all([untilAnswering(), pause(PAUSE_MS)]);
}

async function probeUntilAnswered() {
  const sign = document.querySelector("#connection");
  let wasAway = false;
  while (!(await isAnswering())) {
    if (!wasAway) sign.textContent = "Offline";
    wasAway = true;
    await pause(PAUSE_MS);
  }
  sign.textContent = "";
  return wasAway;
}

async function isAnswering() {
  try {
    const { status } = await fetch("healthz", { cache: "no-store", signal: AbortSignal.timeout(PROBE_TIMEOUT_MS) });
    return status < 500; // a proxy may keep this address to itself
  } catch {
    return false;
  }
}
