// Calls the service. Addresses are relative, so that a proxy may serve all of it under a prefix.

import { exchange, parsed } from "./exchange.js";
import { askForKey, tabKey } from "./key.js";
import { confirmProject } from "./project.js";

export function apiUrl(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined && value !== "");
  return `v1/${path}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
}

export async function get(path, query, signal) {
  return parsed(await request("GET", apiUrl(path, query), { signal }));
}

/** Null for what has been deleted. */
export async function find(path, signal) {
  try {
    return await get(path, {}, signal);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

export async function post(path, content, signal, { query, headers } = {}) {
  const body = content && new Blob([JSON.stringify(content)], { type: "application/json" });
  return parsed(await request("POST", apiUrl(path, query), { body, headers, signal }));
}

/**
 * Stores a model or a dataset, unless `signal` aborts. Once the last byte has gone, hanging up may come too late, or
 * end at a proxy. So from then on the answer is awaited, and what it names is deleted.
 */
export async function upload(kind, query, form, { signal, onProgress }) {
  const sending = new AbortController();
  let isSent = false;
  signal.addEventListener("abort", () => isSent || sending.abort());
  const options = {
    body: form,
    signal: sending.signal,
    onProgress(share) {
      isSent = share === 1;
      onProgress(share);
    },
  };
  try {
    const stored = await parsed(await request("POST", apiUrl(kind, query), options));
    if (signal.aborted) await remove(`${kind}/${stored.id}`);
    signal.throwIfAborted();
    return stored;
  } catch (error) {
    throw signal.aborted ? signal.reason : error;
  }
}

export async function remove(path) {
  await request("DELETE", apiUrl(path));
}

/** The answer's body, as a Blob. */
export const request = (method, url, options) => inProject((key) => exchange(method, url, key, options));

/** Shows the tab's project, and asks for a key if one is needed. */
export const signIn = () => inProject(() => {});

/** Calls `act` with a key to the project that is shown. On 401 it asks for a key, and tries again. */
async function inProject(act) {
  for (;;) {
    const key = tabKey();
    try {
      await confirmProject(key);
      return await act(key);
    } catch (error) {
      if (error?.status !== 401) throw error;
      if (key === tabKey() && !(await askForKey(error))) throw error;
    }
  }
}
