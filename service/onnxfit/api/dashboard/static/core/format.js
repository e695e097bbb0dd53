// Values as people read them.

import { el } from "./dom.js";

export const NOTHING = "–";

export const whole = (value) => value.toLocaleString("en");

export const count = (value, noun, plural = `${noun}s`) => `${whole(value)} ${value === 1 ? noun : plural}`;

export function number(value, digits = 4) {
  if (value === null || value === undefined) return NOTHING;
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e7)) return Number(value.toPrecision(digits)).toExponential().replace("+", "");
  const wholeDigits = Math.floor(Math.log10(size || 1)) + 1;
  return value.toLocaleString("en", { maximumSignificantDigits: Math.max(digits, wholeDigits) });
}

export const percent = (share, digits = 3) => `${number(share * 100, digits)}%`;

export function bytes(size) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log10(size || 1) / 3), units.length - 1);
  return `${number(size / 1000 ** power, 2)} ${units[power]}`;
}

export function duration(seconds) {
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  const rounded = Math.round(seconds);
  if (rounded < 60) return `${rounded} s`;
  if (rounded < 3600) return `${Math.floor(rounded / 60)} min ${rounded % 60} s`;
  return `${Math.floor(rounded / 3600)} h ${Math.floor(rounded / 60) % 60} min`;
}

export function when(time) {
  const date = new Date(time);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  const text = date.toLocaleString(undefined, {
    year,
    month: "short",
    day: "numeric",
    hour: "numeric",
    minute: "2-digit",
  });
  return el("time", { datetime: time, title: date.toLocaleString() }, text);
}

export function tensorType({ dtype, shape }) {
  return shape?.length ? `${dtype}[${shape.map((size) => size ?? "?").join(", ")}]` : dtype;
}

export function listed(names, most = 12) {
  const all = [names].flat();
  return all.slice(0, most).join(", ") + (all.length > most ? ` and ${whole(all.length - most)} more` : "");
}

/** The service's messages put the names of fields between backticks. */
export function withCode(text) {
  return text.split(/`([^`]+)`/).map((piece, index) => (index % 2 ? el("code", piece) : piece));
}
