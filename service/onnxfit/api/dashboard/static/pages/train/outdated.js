// Which of a spec's fields stop applying when the files or the columns change. A field is a path, as a list.

const FOLLOW_FROM_THE_COLUMNS = ["inputs", "losses", "classes", "metrics", "head.classes", "head.numbered"];
const FOLLOW_FROM_THE_FILES = [
  ...FOLLOW_FROM_THE_COLUMNS,
  ...["preprocess", "head.kind", "head.output", "head.pooling", "head.one_channel"],
  ...["window.length", "window.horizon", "window.future"],
  ...["optimizer", "optimizer.learning_rate", "schedule", "epochs"],
  ...["part", "validation.part", "validation.folds", "validation.refit", "validation.by_time"],
  ...["batch_norm", "keep_zeros", "absent_classes", "keep_best", "back_off", "oversample"],
];

const paths = (fields) => fields.map((field) => field.split("."));

export const valueAt = (spec, path) => path.reduce((section, step) => section?.[step], spec);

/** What the service may have worked out for the earlier columns, in a resolved spec. */
export const resolvedForColumns = () => paths(FOLLOW_FROM_THE_COLUMNS);

/** What it may have worked out for the earlier files. */
export function resolvedForFiles({ groups }) {
  const ofGroups = keysOf(groups).flatMap((place) => [`groups.${place}.optimizer`, `groups.${place}.schedule`]);
  return paths([...FOLLOW_FROM_THE_FILES, ...ofGroups]);
}

/** What names a column or a part that `dataset` lacks. */
export function lackingIn(dataset, spec) {
  const has = (name) => dataset.columns.some((column) => column.name === name);
  // Anything but a name is a constant, or a mistake for the service to name.
  const lacks = (columns) => [columns].flat().some((name) => typeof name === "string" && !has(name));
  const alsoRead = (column) => ["pair", "completion", "tools", "tags"].map((field) => spec.preprocess[column]?.[field]);
  const columnsRead = keysOf(spec.preprocess).filter((column) => lacks([column, ...alsoRead(column)]));
  const namesAnotherPart = (path) => [valueAt(spec, path) ?? []].flat().some((part) => !dataset.parts[part]);
  return [
    ...paths(lacks(spec.target) ? ["target", "classes"] : []),
    ...paths(lacks(spec.sample_weight) ? ["sample_weight"] : []),
    ...paths(["window.order_by", "window.series"]).filter((path) => lacks(valueAt(spec, path))),
    ...paths(["part", "validation.part"]).filter(namesAnotherPart),
    ...columnsRead.map((column) => ["preprocess", column]),
    ...inputsWhere(spec, (input) => lacks(spec.inputs[input])),
  ];
}

/** What contradicts a new `target` or `ignore`. */
export function clashingWith({ target, ignore }, spec) {
  const noInputs = [spec.window ? [] : (target ?? []), ignore ?? []].flat(); // a window holds the target's past
  const isFedOne = (input) => [spec.inputs[input]].flat().some((column) => noInputs.includes(column));
  return [...inputsWhere(spec, isFedOne), ...paths(target && spec.target ? ["classes"] : [])];
}

/** What was said of the model `earlier`, and does not hold for `model`. */
export function foreignTo(model, earlier, spec) {
  const isPattern = (name) => /[*?[]/.test(name);
  const isGone = (name) => !isPattern(name) && !model.inputs.some((input) => input.name === name);
  // An output of the same shape may well have its classes in another order.
  const hasSameClasses = model.sha256 === earlier.sha256 || model.parent_id === earlier.id;
  return [...inputsWhere(spec, isGone), ...paths(hasSameClasses ? [] : ["classes"])];
}

function inputsWhere(spec, test) {
  const found = keysOf(spec.inputs).filter(test);
  return found.map((input) => ["inputs", input]);
}

// The spec may be any JSON that was typed.
const keysOf = (section) => (section && typeof section === "object" ? Object.keys(section) : []);
