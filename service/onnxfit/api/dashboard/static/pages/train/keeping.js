// Keeps the draft. Its entry in the tab's history has it for Reload and Back, and the session for the link "Train".

import { shownProject } from "../../core/project.js";

const item = () => `onnxfit.draft.${shownProject()}`;

/** The draft's `state` and the `search` of its address, or null. Never another project's. */
export function keptDraft(query) {
  const text = history.state?.[item()] ?? (query.size ? null : sessionStorage.getItem(item()));
  return JSON.parse(text);
}

export function keepDraft(draft) {
  const query = new URLSearchParams();
  for (const kind of ["model", "dataset"]) {
    if (draft[kind]) query.set(kind, draft[kind].id);
  }
  const text = JSON.stringify({ search: String(query), state: draft.state() });
  history.replaceState({ [item()]: text }, "", query.size ? `#/?${query}` : "#/");
  sessionStorage.setItem(item(), text);
}

/** The link "Train" then leads to an empty draft, and Back still to this one. */
export function closeDraft() {
  sessionStorage.removeItem(item());
}

export function startOver() {
  closeDraft();
  history.replaceState(null, "", "#/");
  dispatchEvent(new HashChangeEvent("hashchange"));
}
