// Ties controls to the draft, so that each shows the spec and changes it.

import { el } from "../../core/dom.js";

/** Makes a card's controls. Call `follow` once they are all made. */
export function controlsFor(draft) {
  const followers = [];

  /** `show` puts the spec into the control, unless the user is typing there. `read` puts the control into the spec. */
  function bound(control, show, read) {
    let isSource = false;
    control.addEventListener("input", () => {
      isSource = true;
      read(control);
      isSource = false;
    });
    followers.push(() => isSource || show(control, draft.spec));
    return control;
  }

  /** `valueIn` takes the spec, and `fieldsFor` gives the spec's fields for the control's text. */
  const valued = (control, valueIn, fieldsFor) =>
    bound(
      control,
      (_, spec) => (control.value = valueIn(spec) ?? ""),
      ({ value }) => draft.set(fieldsFor(value.trim())),
    );

  function checkbox(label, isOn, fieldsFor) {
    const box = bound(
      el("input", { type: "checkbox" }),
      (control, spec) => (control.checked = Boolean(isOn(spec))),
      ({ checked }) => draft.set(fieldsFor(checked)),
    );
    return el("label.check", box, label);
  }

  /** `first` brings up to date whatever else depends on the draft. */
  function follow(first) {
    const update = () => [first, ...followers].forEach((follower) => follower());
    draft.onChange(update);
    update();
  }

  return { bound, valued, checkbox, follow };
}

/** Text that is no number goes to the service as it is, which says what is wrong with it. */
export function numberIn(text) {
  if (!text) return undefined;
  return Number.isFinite(Number(text)) ? Number(text) : text;
}
