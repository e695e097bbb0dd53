// Keeps the user's key, and asks for it.
//
// Each tab has its own key, in the session's storage. A remembered one, in the local storage, is only what a new tab
// starts with, so changing it moves no open tab to another project. Forgetting it signs out all that relied on one.

import { dialog } from "./dialog.js";
import { el } from "./dom.js";
import { withCode } from "./format.js";

const ITEM = "onnxfit.key";
const RELIES_ON_REMEMBERED = "onnxfit.key.remembered";

let asking = null;
let key = keyAtStart();

/** Null without one. */
export const tabKey = () => key;

function keyAtStart() {
  if (wasForgottenElsewhere()) keepInTab(null, false);
  const remembered = localStorage.getItem(ITEM);
  if (remembered && !sessionStorage.getItem(ITEM)) keepInTab(remembered, true);
  return sessionStorage.getItem(ITEM);
}

function keepInTab(secret, isRemembered) {
  for (const item of [ITEM, RELIES_ON_REMEMBERED]) sessionStorage.removeItem(item);
  if (secret) sessionStorage.setItem(ITEM, secret);
  if (isRemembered) sessionStorage.setItem(RELIES_ON_REMEMBERED, "true");
}

function wasForgottenElsewhere() {
  return RELIES_ON_REMEMBERED in sessionStorage && !(ITEM in localStorage);
}

// A page that Back restores has missed the events, and may also have been given another key since.
for (const event of ["storage", "pageshow"]) {
  addEventListener(event, () => {
    if (wasForgottenElsewhere() || sessionStorage.getItem(ITEM) !== key) location.reload();
  });
}

/** Whether the key was changed. Requests that are refused together share one dialog. */
export function askForKey(problem) {
  const reason = problem.code === "invalid_key" ? "The key is not known, or has been revoked." : null;
  asking ??= keyDialog("This service needs a key", reason).finally(() => (asking = null));
  return asking;
}

export const changeKey = () => keyDialog(key ? "Change the key" : "Use a key", null);

async function keyDialog(title, refusal) {
  // A header cannot hold other characters.
  const secret = el("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  const remember = el("input", { type: "checkbox", checked: RELIES_ON_REMEMBERED in sessionStorage });
  const content = [
    refusal && el("p.notice.error", { role: "alert" }, refusal),
    el("p.muted", withCode("A key opens one project. Make one on the server with `onnxfit keys create`.")),
    el("label.field", el("span", "Key"), secret),
    el("label.check", remember, "Remember it in this browser"),
  ];
  const answer = await dialog(title, content, [
    el("button.button.primary", { value: "use" }, "Use this key"),
    key && el("button.button", { value: "forget", formnovalidate: true }, "Forget the key"),
  ]);
  if (answer === "use") use(secret.value.trim(), remember.checked);
  else if (answer === "forget") use(null, false);
  return Boolean(answer);
}

function use(secret, shouldRemember) {
  if (shouldRemember) localStorage.setItem(ITEM, secret);
  else if (!secret || secret === localStorage.getItem(ITEM)) localStorage.removeItem(ITEM);
  keepInTab(secret, shouldRemember);
  key = secret;
}
