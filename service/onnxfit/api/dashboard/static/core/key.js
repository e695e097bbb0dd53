// Keeps the user's key, and asks for it.

import { dialog } from "./dialog.js";
import { el } from "./dom.js";
import { withCode } from "./format.js";

const ITEM = "onnxfit.key";
let asking = null;

export const storedKey = () => sessionStorage.getItem(ITEM) ?? localStorage.getItem(ITEM);

/** Whether the key was changed. Requests that are refused together share one dialog. */
export function askForKey(problem) {
  const reason = problem.code === "invalid_key" ? "The key is not known, or has been revoked." : null;
  asking ??= keyDialog("This service needs a key", reason).finally(() => (asking = null));
  return asking;
}

export const changeKey = () => keyDialog(storedKey() ? "Change the key" : "Use a key", null);

async function keyDialog(title, refusal) {
  // A header cannot hold other characters.
  const secret = el("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  const remember = el("input", { type: "checkbox", checked: localStorage.getItem(ITEM) !== null });
  const content = [
    refusal && el("p.notice.error", { role: "alert" }, refusal),
    el("p.muted", withCode("A key opens one project. Make one on the server with `onnxfit keys create`.")),
    el("label.field", el("span", "Key"), secret),
    el("label.check", remember, "Remember it in this browser"),
  ];
  const answer = await dialog(title, content, [
    el("button.button.primary", { value: "use" }, "Use this key"),
    storedKey() && el("button.button", { value: "forget", formnovalidate: true }, "Forget the key"),
  ]);
  if (!answer) return false;
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(ITEM);
  if (answer === "use") (remember.checked ? localStorage : sessionStorage).setItem(ITEM, secret.value.trim());
  return true;
}
