// The common options as fields, and the whole spec as JSON. Each follows the other.

import { el, fill } from "../../core/dom.js";
import { listed } from "../../core/format.js";
import { field, select } from "../../parts/controls.js";
import { card } from "../../parts/frames.js";

const OPTIMIZERS = ["lbfgs", "adam", "adamw", "sgd", "rmsprop", "adagrad"];

export function optionsCard(draft, datasets) {
  const followers = [];

  /** `show` puts the spec into the control, unless the user is typing there. `read` gives the fields that it sets. */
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

  const input = (attributes, valueIn, fieldsFor) =>
    bound(
      el("input", attributes),
      (control, spec) => (control.value = valueIn(spec) ?? ""),
      ({ value }) => draft.set(fieldsFor(value.trim())),
    );
  const count = (name, placeholder) =>
    input(
      { type: "number", min: 1, placeholder },
      (spec) => spec[name],
      (text) => ({ [name]: numberIn(text) }),
    );
  const toggle = (label, name, whenOn, isOn = Boolean) => {
    const show = (control, spec) => (control.checked = isOn(spec[name]));
    return el(
      "label.check",
      bound(el("input", { type: "checkbox" }), show, ({ checked }) =>
        draft.set({ [name]: checked ? whenOn : undefined }),
      ),
      label,
    );
  };

  const name = input(
    { maxlength: 200 },
    (spec) => spec.name,
    (text) => ({ name: text || undefined }),
  );
  followers.push(() => (name.placeholder = draft.defaultName()));
  const target = bound(
    el("select"),
    (control) => showTargets(control, draft),
    ({ value }) => draft.set({ target: value ? JSON.parse(value) : undefined }),
  );
  const optimizer = bound(
    select({}, [["", "Automatic"], ...OPTIMIZERS.map((kind) => [kind, kind])]),
    (control, spec) => (control.value = spec.optimizer?.kind ?? ""),
    ({ value }) =>
      draft.set({ optimizer: { kind: value || undefined, learning_rate: draft.spec.optimizer?.learning_rate } }),
  );
  const rate = input(
    { inputmode: "decimal", placeholder: "auto" },
    (spec) => spec.optimizer?.learning_rate,
    (text) => ({ optimizer: { ...draft.spec.optimizer, learning_rate: numberIn(text) } }),
  );
  const heldOut = input(
    { type: "number", min: 0, max: 99, step: "any", placeholder: "auto" },
    heldOutPercent,
    (text) => ({ validation: holdingOut(text, draft.spec.validation) }),
  );
  const oldRows = bound(
    select({}, [["", "None"], ...datasets.map(({ id, name }) => [id, name])]),
    (control, spec) => (control.value = spec.preserve?.dataset_id ?? ""),
    ({ value }) => draft.set({ preserve: { ...draft.spec.preserve, dataset_id: value || undefined } }),
  );
  const json = bound(
    el("textarea", { rows: 12, spellcheck: "false", "aria-label": "The spec as JSON" }),
    (control, spec) => (control.value = draft.fault?.text ?? JSON.stringify(spec, null, 2)),
    ({ value }) => readJson(value, draft),
  );

  const element = card("Options", [
    el("div.fields.wide", field("Column to predict", target), field("Name of the job", name)),
    el(
      "div.fields",
      field("Epochs", count("epochs", "auto")),
      field("Batch size", count("batch_size", 32)),
      field("Rows held out, %", heldOut),
      field("Optimizer", optimizer),
      field("Learning rate", rate),
      field("Old rows to stay good on", oldRows),
    ),
    el(
      "div.checks",
      toggle("Leave out rows with missing values", "missing", "drop", (value) => value === "drop"),
      toggle("Stop when validation stops improving", "early_stopping", {}),
      toggle("Give the model a new last layer for the target's classes", "head", {}),
    ),
    el(
      "details",
      { open: Boolean(draft.fault) },
      el("summary", "The whole spec, as JSON"),
      json,
      el(
        "p.muted",
        "The model and the data are those chosen above. ",
        el("a", { href: "docs", target: "_blank" }, "The API's page"),
        " describes every field, under JobSpec.",
      ),
    ),
  ]);
  const follow = () => followers.forEach((follower) => follower());
  draft.onChange(follow);
  follow();
  return element;
}

/** Text that is no number goes to the service as it is, which says what is wrong with it. */
function numberIn(text) {
  if (!text) return undefined;
  return Number.isFinite(Number(text)) ? Number(text) : text;
}

function heldOutPercent({ validation }) {
  if (validation === null) return 0;
  return validation?.fraction && Number((validation.fraction * 100).toPrecision(10));
}

/** An empty field leaves it to the service, and 0 holds nothing out. */
function holdingOut(text, validation) {
  if (text && !Number(text)) return null;
  const kept = validation === "auto" ? {} : validation;
  const fraction = text ? Number(text) / 100 : undefined;
  return { ...kept, dataset_id: undefined, part: undefined, folds: undefined, refit: undefined, fraction };
}

function showTargets(control, { dataset, spec: { target } }) {
  const choices = new Map([["", "Automatic"]]);
  for (const { name } of dataset?.columns ?? []) choices.set(JSON.stringify(name), name);
  if (target) choices.set(JSON.stringify(target), listed(target));
  fill(
    control,
    [...choices].map(([value, text]) => el("option", { value }, text)),
  );
  control.value = target ? JSON.stringify(target) : "";
}

function readJson(text, draft) {
  let spec;
  try {
    spec = JSON.parse(text);
  } catch (error) {
    return draft.setFault({ code: "invalid_json", detail: error.message, text });
  }
  if (spec?.constructor === Object) draft.replace(spec);
  else draft.setFault({ code: "invalid_json", detail: "The spec must be an object, between { and }.", text });
}
