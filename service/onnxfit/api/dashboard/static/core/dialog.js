import { el } from "./dom.js";

/** Resolves to the `value` of the button that was pressed, or to "" if the dialog was dismissed. */
export function dialog(title, content, buttons, dismissal = "Cancel") {
  const dismiss = el("button.button", { formnovalidate: true, value: "" }, dismissal);
  const form = el("form.stack", { method: "dialog" }, el("h2", title), content, el("div.actions", buttons, dismiss));
  const element = el("dialog", { "aria-label": title }, form);
  dismiss.autofocus = !form.querySelector("input"); // so that a hasty Enter deletes nothing
  document.body.append(element);
  element.showModal();
  return new Promise((resolve) => {
    element.addEventListener("close", () => {
      element.remove();
      resolve(element.returnValue);
    });
  });
}
