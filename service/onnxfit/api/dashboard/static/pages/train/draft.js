import { defaultName } from "./naming.js";
import { clashingWith, foreignTo, lackingIn, resolvedForColumns, resolvedForFiles, valueAt } from "./outdated.js";

/** The job that is being put together. The fields, the JSON and the plan all show this one spec. */
export class Draft {
  #listeners = [];

  /** `state` is what `state()` gave, or a part of it. */
  constructor(model, dataset, state) {
    this.model = model;
    this.dataset = dataset;
    this.spec = withoutIds(state.spec ?? { validation: {} }); // so rows are held out even if a rate is given
    this.resolved = state.resolved ?? null; // a copied spec, in which any value may be the service's choice
    this.madeFor = state.madeFor ?? {}; // the last model and dataset, which outlast a moment with none
    this.cleared = state.cleared ?? []; // the fields that went, since they no longer applied
    this.fault = state.fault ?? null; // why what was typed is no spec, with that `text`
    this.submission = state.submission ?? null; // the Idempotency-Key of a Train that has had no answer
    if (model) this.#fitToModel();
    if (dataset) this.#fitToDataset();
  }

  /** All but the model and the dataset, as JSON can hold it. */
  state() {
    const { spec, resolved, madeFor, cleared, fault, submission } = this;
    return { spec, resolved, madeFor, cleared, fault, submission };
  }

  onChange(listener) {
    this.#listeners.push(listener);
  }

  setModel(model) {
    this.model = model;
    if (model) this.#fitToModel();
    this.#changed();
  }

  setDataset(dataset) {
    this.dataset = dataset;
    if (dataset) this.#fitToDataset();
    this.#changed();
  }

  /** A field that is undefined goes back to its default. */
  set(fields) {
    if ("target" in fields || "ignore" in fields) {
      this.#clearResolved(resolvedForColumns());
      this.#clear(clashingWith(fields, this.spec));
    }
    this.replace({ ...this.spec, ...fields });
  }

  replace(spec) {
    this.spec = withoutIds(spec);
    this.fault = null;
    this.#changed();
  }

  setFault(fault) {
    this.fault = fault;
    this.#changed();
  }

  defaultName() {
    return defaultName(this.model, this.dataset);
  }

  request() {
    return {
      ...this.spec,
      name: this.spec.name || this.defaultName(),
      model_id: this.model.id,
      dataset_id: this.dataset.id,
    };
  }

  #fitToModel() {
    const earlier = this.madeFor.model;
    this.madeFor.model = { id: this.model.id, sha256: this.model.sha256 };
    if (!earlier || earlier.id === this.model.id) return;
    this.#clear([["resume_from"]]); // a checkpoint belongs to its model
    this.#leaveEarlierFiles();
    this.#clear(foreignTo(this.model, earlier, this.spec));
  }

  #fitToDataset() {
    const earlier = this.madeFor.dataset;
    this.madeFor.dataset = { id: this.dataset.id };
    if (earlier?.id === this.dataset.id) return;
    if (earlier) this.#leaveEarlierFiles();
    this.#clear(lackingIn(this.dataset, this.spec));
    const has = (name) => this.dataset.columns.some((column) => column.name === name);
    if (Array.isArray(this.spec.ignore)) this.spec.ignore = this.spec.ignore.filter(has);
  }

  #leaveEarlierFiles() {
    if (this.spec.mismatch === "train") this.#clear([["mismatch"]]); // that was said of other files
    if (!this.spec.resume_from) this.#clearResolved(resolvedForFiles(this.spec)); // a checkpoint needs them
  }

  /** What the user has changed since the copy is their own, and stays. */
  #clearResolved(paths) {
    const text = (spec, path) => JSON.stringify(valueAt(spec, path));
    this.#clear(paths.filter((path) => text(this.spec, path) === text(this.resolved, path)));
  }

  #clear(paths) {
    for (const path of paths) {
      if (!saysSomething(valueAt(this.spec, path))) continue;
      delete valueAt(this.spec, path.slice(0, -1))[path.at(-1)];
      this.cleared = [...new Set([...this.cleared, path.join(".")])];
    }
  }

  #changed() {
    for (const listener of this.#listeners) listener();
  }
}

const withoutIds = ({ model_id, dataset_id, ...rest }) => rest;

const saysSomething = (value) => !["null", "{}", '"auto"'].includes(JSON.stringify(value ?? null));
