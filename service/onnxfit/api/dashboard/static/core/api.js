// Calls the service. Addresses are relative, so that a proxy may serve all of it under a prefix.

import { askForKey, storedKey } from "./key.js";

export class Problem extends Error {
  constructor({ status, code, detail }) {
    super(detail);
    Object.assign(this, { status, code, detail });
  }
}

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

export async function post(path, content, signal) {
  const body = content && new Blob([JSON.stringify(content)], { type: "application/json" });
  return parsed(await request("POST", apiUrl(path), { body, signal }));
}

export async function upload(path, query, form, { signal, onProgress }) {
  return parsed(await request("POST", apiUrl(path, query), { body: form, signal, onProgress }));
}

export async function remove(path) {
  await request("DELETE", apiUrl(path));
}

/** The answer's body, as a Blob. On 401 it asks for a key, and tries again. */
export async function request(method, url, options = {}) {
  for (;;) {
    const key = storedKey();
    const { status, response } = await send(method, url, key, options);
    if (status >= 200 && status < 300) return response;
    const problem = await problemIn(response, status);
    if (status !== 401) throw problem;
    if (key === storedKey() && !(await askForKey(problem))) throw problem;
  }
}

const parsed = async (blob) => JSON.parse(await blob.text());

async function problemIn(blob, status) {
  if (blob?.type.startsWith("application/problem+json")) return new Problem(await parsed(blob));
  return new Problem({ status, code: "bad_answer", detail: `The service, or a proxy before it, answered ${status}.` });
}

// `fetch` cannot tell how far an upload has come.
function send(method, url, key, { body, signal, onProgress }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const call = new XMLHttpRequest();
    const abort = () => call.abort();
    call.open(method, url);
    call.responseType = "blob";
    if (key) call.setRequestHeader("Authorization", `Bearer ${key}`);
    if (onProgress) (body ? call.upload : call).onprogress = ({ loaded, total }) => total && onProgress(loaded / total);
    call.onload = () => resolve(call);
    call.onerror = () => reject(new Problem({ status: 0, code: "offline", detail: "The service does not answer." }));
    call.onabort = () => reject(signal?.reason);
    call.onloadend = () => signal?.removeEventListener("abort", abort);
    signal?.addEventListener("abort", abort);
    call.send(body);
  });
}
