// The common options as fields, and the whole spec as JSON. Each follows the other.

import { el, fill } from "../../core/dom.js";
import { count as rowCount, listed } from "../../core/format.js";
import { field, select } from "../../parts/controls.js";
import { card } from "../../parts/frames.js";
import { controlsFor, numberIn } from "./binding.js";

const OPTIMIZERS = ["lbfgs", "adam", "adamw", "sgd", "rmsprop", "adagrad"];

export function optionsCard(draft, datasets) {
  const { bound, valued, checkbox, follow } = controlsFor(draft);
  const input = (attributes, valueIn, fieldsFor) => valued(el("input", attributes), valueIn, fieldsFor);
  const count = (name, placeholder) =>
    input(
      { type: "number", min: 1, placeholder },
      (spec) => spec[name],
      (text) => ({ [name]: numberIn(text) }),
    );
  const toggle = (label, name, whenOn, isOn = Boolean) =>
    checkbox(
      label,
      (spec) => isOn(spec[name]),
      (checked) => ({ [name]: checked ? whenOn : undefined }),
    );

  const name = input(
    { maxlength: 200 },
    (spec) => spec.name,
    (text) => ({ name: text || undefined }),
  );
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
  const part = bound(
    el("select"),
    (control) => showParts(control, draft),
    ({ value }) =>
      draft.set({ validation: { every_epochs: draft.spec.validation?.every_epochs, part: value || undefined } }),
  );
  const partField = field("Validate on", part);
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
    el("div.fields.wide", field("Column to predict", target), field("Name of the job", name), partField),
    el(
      "div.fields",
      field("Epochs", count("epochs", "auto")),
      field("Batch size", count("batch_size", "auto")),
      field("Rows held out, %", heldOut),
      field("Optimizer", optimizer),
      field("Learning rate", rate),
      field("Old rows to stay good on", oldRows),
    ),
    el(
      "div.checks",
      toggle("Leave out rows with missing values", "missing", "drop", (value) => value === "drop"),
      toggle("Stop when validation stops improving", "early_stopping", {}),
      toggle("Give the model the data's classes, in a new last layer", "head", {}),
      toggle("Train small adapters in place of the weights (LoRA)", "lora", {}),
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
  follow(() => {
    name.placeholder = draft.defaultName();
    partField.hidden = !heldOutParts(draft.dataset).length;
  });
  return element;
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

const heldOutParts = (dataset) => ["validation", "test"].filter((part) => dataset?.parts[part]);

/** Left alone, the service validates on the dataset's own validation part, if no share is held out. */
function showParts(control, { dataset, spec: { validation } }) {
  const parts = heldOutParts(dataset).map((part) => [
    part,
    `Its ${part} part (${rowCount(dataset.parts[part], "row")})`,
  ]);
  fill(
    control,
    [["", "Automatic"], ...parts].map(([value, text]) => el("option", { value }, text)),
  );
  control.value = validation?.part ?? "";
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
