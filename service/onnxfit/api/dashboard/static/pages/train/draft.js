const FOLLOW_FROM_THE_COLUMNS = ["inputs", "losses", "classes", "metrics"];

/** The job that is being put together. The fields, the JSON and the plan all show this one spec. */
export class Draft {
  #listeners = [];
  #isCopy;

  constructor(model, dataset, copiedSpec) {
    this.model = model;
    this.dataset = dataset;
    this.spec = withoutIds(copiedSpec || { validation: {} }); // so rows are held out even if a rate is given
    this.fault = null; // why what was typed is no spec
    this.#isCopy = Boolean(copiedSpec);
  }

  onChange(listener) {
    this.#listeners.push(listener);
  }

  setModel(model) {
    this.model = model;
    this.#changed();
  }

  setDataset(dataset) {
    this.dataset = dataset;
    if (dataset) {
      const has = (name) => dataset.columns.some((column) => column.name === name);
      const { target, ignore } = this.spec;
      if (target && ![target].flat().every(has)) this.#setColumns({ target: undefined });
      if (Array.isArray(ignore) && !ignore.every(has)) this.#setColumns({ ignore: ignore.filter(has) });
    }
    this.#changed();
  }

  /** A field that is undefined goes back to its default. */
  set(fields) {
    if ("target" in fields || "ignore" in fields) this.#setColumns(fields);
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
    const stem = ({ name }) => [...name.replace(/\.\w+(?=( and \d+ more)?$)/, "")].slice(0, 90).join("");
    return this.model && this.dataset ? `${stem(this.model)} on ${stem(this.dataset)}` : "";
  }

  request() {
    return {
      ...this.spec,
      name: this.spec.name || this.defaultName(),
      model_id: this.model.id,
      dataset_id: this.dataset.id,
    };
  }

  // A copied spec holds what the service worked out for its columns, which would contradict other ones.
  #setColumns(fields) {
    if (this.#isCopy) {
      for (const name of FOLLOW_FROM_THE_COLUMNS) delete this.spec[name];
      delete this.spec.head?.classes;
    }
    this.#isCopy = false;
    Object.assign(this.spec, fields);
  }

  #changed() {
    for (const listener of this.#listeners) listener();
  }
}

const withoutIds = ({ model_id, dataset_id, ...rest }) => rest;
