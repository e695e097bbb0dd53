// How images reach the model: their settings as fields, and the first of them as the model will get them.

import { post } from "../../core/api.js";
import { el } from "../../core/dom.js";
import { field, select } from "../../parts/controls.js";
import { card } from "../../parts/frames.js";
import { Gallery } from "../../parts/gallery.js";
import { AUGMENTATIONS, FITS, OWN_NUMBERS, SCALING_NAMES } from "../../parts/image-settings.js";
import { imageColumn, isAnnotated, isOn, scalingName, scalingNumbers } from "../../parts/image-settings.js";
import { controlsFor, numberIn } from "./binding.js";

const TYPING_PAUSE_MS = 350;
const SHOWN_AT_ONCE = 4;
const AUGMENTATION_FIELDS = ["flip", ...AUGMENTATIONS.flatMap(({ fields }) => Object.keys(fields))];
const CHANNELS = [
  ["", "Automatic"],
  ["rgb", "RGB"],
  ["bgr", "BGR"],
  ["grey", "Grey"],
];

/** The card shows only for a model and a dataset of images. `pointAtScaling` takes the user to that field. */
export function imagesCard(draft, signal) {
  const { valued, checkbox, follow } = controlsFor(draft);
  const settings = () => draft.spec.preprocess?.[imageColumn(draft.dataset)] ?? {};
  const changed = (fields) => withSettings(draft, { ...settings(), ...fields });
  let wantsOwnNumbers = false; // so that their fields stay while they are empty, or equal to a named scaling's

  const chosenScaling = () => (wantsOwnNumbers ? OWN_NUMBERS : scalingName(settings()));
  function scaledAs(name, channels) {
    // A preset would fill in the numbers that are left empty, so its own take its place.
    if (name === OWN_NUMBERS)
      return settings().preset && { preset: undefined, ...scalingNumbers("ImageNet", channels) };
    const none = { preset: undefined, scale: undefined, mean: undefined, std: undefined };
    // The preset also crops off a margin, which suits a classifier, but would cut objects and masks.
    if (name === "ImageNet" && !isAnnotated(draft.dataset)) return { ...none, preset: "imagenet" };
    return { ...none, ...scalingNumbers(name, channels) };
  }
  const scaling = valued(
    select(
      {},
      ["", ...SCALING_NAMES, OWN_NUMBERS].map((name) => [name, name]),
    ),
    chosenScaling,
    (name) => {
      wantsOwnNumbers = name === OWN_NUMBERS;
      return changed(scaledAs(name, settings().channels));
    },
  );
  const numbers = (name, placeholder) =>
    valued(
      el("input", { placeholder }),
      () => [settings()[name] ?? []].flat().map(numberText).join(", "),
      (text) => {
        wantsOwnNumbers = true;
        return changed({ [name]: numbersIn(text) });
      },
    );
  const ownNumbers = el(
    "div.stack",
    el(
      "div.fields.roomy",
      field("Scale", numbers("scale", "such as 1/255")),
      field("Mean", numbers("mean", "0")),
      field("Standard deviation", numbers("std", "1")),
    ),
    el(
      "p.muted",
      "The model gets (pixel × scale − mean) / deviation. The last two may have a number for each channel.",
    ),
  );

  const fit = valued(
    select({}, FITS),
    () => settings().fit,
    (value) => changed({ fit: value || undefined }),
  );
  const channels = valued(
    select({}, CHANNELS),
    () => settings().channels,
    (value) => {
      const reordered = chosenScaling() === "ImageNet" && scaledAs("ImageNet", value);
      return changed({ ...reordered, channels: value || undefined });
    },
  );
  const size = field(
    "Width × height",
    valued(
      el("input", { placeholder: "auto" }),
      () => [settings().resize ?? []].flat().toReversed().join(" × "),
      (text) => changed({ resize: sizeIn(text) }),
    ),
  );

  const flips = (direction) => [direction, "both"].includes(settings().flip);
  function mirror(label, direction, other) {
    const flipFor = (checked) => [undefined, other, direction, "both"][2 * checked + flips(other)];
    return checkbox(
      label,
      () => flips(direction),
      (checked) => changed({ flip: flipFor(checked) }),
    );
  }
  const augmentations = AUGMENTATIONS.map((augmentation) => {
    const off = Object.fromEntries(Object.keys(augmentation.fields).map((name) => [name, undefined]));
    return checkbox(
      augmentation.label,
      () => isOn(augmentation, settings()),
      (checked) => changed(checked ? augmentation.fields : off),
    );
  });
  const randomCrop = augmentations[AUGMENTATIONS.findIndex(({ fields }) => fields.random_crop)];

  // The service chooses only while the spec has no word on augmentation, and a null is such a word.
  const unset = Object.fromEntries(AUGMENTATION_FIELDS.map((name) => [name, undefined]));
  const automatic = checkbox(
    "Automatic",
    () => AUGMENTATION_FIELDS.every((name) => settings()[name] === undefined),
    (checked) => changed(checked ? unset : { flip: null }),
  );

  const element = card("Images", [
    el("div.fields.roomy", field("Pixel scaling", scaling), field("Fit", fit), field("Channels", channels), size),
    ownNumbers,
    el(
      "fieldset.augmentation",
      el("legend", "At random, in training"),
      automatic,
      mirror("Mirror left to right", "horizontal", "vertical"),
      mirror("Mirror top to bottom", "vertical", "horizontal"),
      augmentations,
    ),
    el("h3", "As the model will get them"),
    plannedImages(draft, signal),
  ]);
  follow(() => {
    const { preset, resize, crop, random_crop } = settings();
    element.hidden = !takesImages(draft);
    ownNumbers.hidden = chosenScaling() !== OWN_NUMBERS;
    size.hidden = !resize && !leavesSizeFree(draft.model);
    const hasBoxes = draft.dataset?.columns.some(({ dtype }) => dtype === "boxes");
    automatic.hidden = !(hasBoxes && hasAutoRate(draft.spec));
    randomCrop.hidden = !(preset || crop || random_crop); // it needs a margin to move in
    scaling.options[0].text = draft.model?.pixel_scaling ? "The model's own" : "Choose…";
  });

  function pointAtScaling() {
    scaling.scrollIntoView({ block: "center" });
    scaling.focus({ focusVisible: true });
  }
  return { element, pointAtScaling };
}

const takesImages = ({ model, dataset }) => Boolean(model && imageColumn(dataset));

const hasAutoRate = ({ optimizer }) => (optimizer?.learning_rate ?? "auto") === "auto";

const leavesSizeFree = (model) =>
  Boolean(model?.inputs.some(({ shape }) => !shape || shape.slice(1).some((size) => typeof size !== "number")));

/** The spec's `preprocess`, with these settings for the column of images. */
function withSettings({ spec, dataset }, { kind, ...settings }) {
  const { [imageColumn(dataset)]: earlier, ...preprocess } = spec.preprocess ?? {};
  const given = Object.entries(settings).filter(([, value]) => value !== undefined);
  if (given.length) preprocess[imageColumn(dataset)] = { kind: "image", ...Object.fromEntries(given) };
  return { preprocess: Object.keys(preprocess).length ? preprocess : undefined };
}

/** One number, or a list of several. Each may be a fraction, such as 1/255. */
function numbersIn(text) {
  const numbers = (text.replace(/\s*\/\s*/g, "/").match(/[^\s,;[\]()]+/g) ?? []).map((piece) => {
    const [above, below = 1] = piece.split("/");
    return Number.isFinite(above / below) ? above / below : piece;
  });
  return numbers.length > 1 ? numbers : numbers[0];
}

const numberText = (value) => (value === 1 / 255 ? "1/255" : value);

/** The spec has the height first. One number is the side of a square. */
function sizeIn(text) {
  const [width, height = width] = text
    .split(/[\s×x,*]+/i)
    .filter(Boolean)
    .map(numberIn);
  return width === undefined ? undefined : [height, width];
}

/** It asks again only when something changes that the pictures depend on. */
function plannedImages(draft, signal) {
  let request, timer;
  const part = () => (draft.dataset?.parts.train ? "train" : null); // no other is augmented
  const load = (page) => post("plans/images", request, signal, { query: { ...page, part: part(), augmented: true } });
  const gallery = new Gallery({ load, limit: SHOWN_AT_ONCE, signal });

  function update() {
    if (!takesImages(draft)) return;
    const { model_id, dataset_id, preprocess, inputs, ignore, target, seed } = draft.request();
    const optimizer = { learning_rate: hasAutoRate(draft.spec) ? "auto" : 1 }; // no other rate changes the pictures
    const wanted = { model_id, dataset_id, preprocess, inputs, ignore, target, seed, optimizer };
    if (JSON.stringify(wanted) === JSON.stringify(request)) return;
    if (dataset_id !== request?.dataset_id) gallery.rewind();
    request = structuredClone(wanted);
    clearTimeout(timer);
    timer = setTimeout(() => gallery.show(), TYPING_PAUSE_MS);
  }

  draft.onChange(update);
  update();
  return gallery.element;
}
