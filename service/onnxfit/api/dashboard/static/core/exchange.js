// Sends one request, and turns every way in which it can fail into a Problem.

import { untilAnswering, untilWorthRetrying } from "./connection.js";

const SILENCE_MS = 3000;
const PROXY_WITHOUT_SERVICE = [502, 503];

class Problem extends Error {
  constructor({ status, code, detail }) {
    super(detail);
    Object.assign(this, { status, code, detail });
    /** For an outage, a promise of its end. */
    this.passed = code === "offline" || status === 503 ? untilWorthRetrying() : null;
  }
}

export const parsed = async (blob) => JSON.parse(await blob.text());

/** The answer's body, as a Blob. */
export async function exchange(method, url, key, options = {}) {
  const { status, response } = await send(method, url, key, options);
  if (status >= 200 && status < 300) return response;
  if (response?.type.startsWith("application/problem+json")) throw new Problem(await parsed(response));
  if (!status || PROXY_WITHOUT_SERVICE.includes(status)) {
    throw new Problem({ status, code: "offline", detail: "The service does not answer." });
  }
  throw new Problem({ status, code: "bad_answer", detail: `The service, or a proxy before it, answered ${status}.` });
}

// `fetch` cannot tell how far an upload has come.
function send(method, url, key, options) {
  const { body, headers = {}, signal, onProgress } = options;
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const call = new XMLHttpRequest();
    const abort = () => call.abort();
    call.open(method, url);
    call.responseType = "blob";
    if (key) call.setRequestHeader("Authorization", `Bearer ${key}`);
    for (const [name, value] of Object.entries(headers)) call.setRequestHeader(name, value);
    if (onProgress) (body ? call.upload : call).onprogress = ({ loaded, total }) => total && onProgress(loaded / total);
    call.onload = call.onerror = () => resolve(call);
    call.onabort = () => reject(signal?.reason);
    call.onloadend = () => signal?.removeEventListener("abort", abort);
    signal?.addEventListener("abort", abort);
    whenSilent(call, async () => {
      const wasAway = await untilAnswering();
      // Its connection may have died in the outage, unnoticed. Only a read is safe to repeat.
      if (wasAway && method === "GET" && call.readyState === XMLHttpRequest.OPENED) {
        resolve(send(method, url, key, options));
        call.abort();
      }
    });
    call.send(body);
  });
}

// A request may rightly take minutes, so none has a time limit. Its silence is only a reason to look at the service.
function whenSilent(call, look) {
  let timer;
  function restart() {
    clearInterval(timer);
    timer = setInterval(look, SILENCE_MS);
  }
  for (const side of [call, call.upload]) side.addEventListener("progress", restart);
  call.addEventListener("loadend", () => clearInterval(timer));
  restart();
}
