import { apiUrl, remove, request } from "../core/api.js";
import { dialog } from "../core/dialog.js";
import { el } from "../core/dom.js";
import { tabKey } from "../core/key.js";

let groups = 0;

/** Radio buttons that look like one control. `options` are [value, text]. */
export function segmented(label, options, chosen, onChange) {
  const name = `choice-${groups++}`;
  const buttons = options.map(([value, text]) => {
    const radio = el("input", {
      type: "radio",
      name,
      value: String(value),
      checked: value === chosen,
      onchange: () => onChange(value),
    });
    return el("label", radio, el("span", text));
  });
  return el("div.segmented", { role: "radiogroup", "aria-label": label }, buttons);
}

/** `options` are [value, text]. */
export function select(attributes, options, chosen) {
  const choices = options.map(([value, text]) => el("option", { value, selected: value === chosen }, text));
  return el("select", attributes, choices);
}

export const field = (label, control) => el("label.field", el("span", label), control);

/** A plain link streams to the disk, but cannot send a key. So with a key, the file is fetched first. */
export function downloadLink(selector, text, { path, query, name, report }) {
  const url = apiUrl(path, query);
  const link = el(selector, { href: url, download: name, onclick: fetchWithKey }, text);

  async function fetchWithKey(event) {
    if (!tabKey()) return;
    event.preventDefault();
    if (link.ariaBusy) return;
    link.ariaBusy = "true";
    try {
      const onProgress = (share) => (link.textContent = `${text} (${Math.floor(share * 100)}%)`);
      const href = URL.createObjectURL(await request("GET", url, { onProgress }));
      el("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      report(error);
    }
    link.ariaBusy = null;
    link.textContent = text;
  }

  return link;
}

export function modelDownload(model, report) {
  const name = `${model.name.replace(/\.(onnx|zip)$/, "")}.${model.zipped ? "zip" : "onnx"}`;
  return downloadLink("a.button.primary", "Download model", { path: `models/${model.id}/file`, name, report });
}

export function deleteButton({ kind, id, name, consequence, report }) {
  async function confirmAndDelete() {
    const confirm = el("button.button.danger", { value: "delete" }, "Delete");
    if (!(await dialog(`Delete ${name}?`, el("p", `${consequence} This cannot be undone.`), confirm))) return;
    await remove(`${kind}/${id}`).then(() => location.replace(`#/${kind}`), report);
  }
  return el("button.button", { onclick: confirmAndDelete }, "Delete");
}
