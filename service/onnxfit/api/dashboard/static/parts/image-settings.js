// The settings of a column of images, as the choices that people know them by.

import { listed, number } from "../core/format.js";

const IMAGENET = { scale: 1 / 255, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225] };
const SCALINGS = {
  "0 to 1": { scale: 1 / 255 },
  "0 to 255": { scale: 1 },
  "−1 to 1": { scale: 1 / 255, mean: 0.5, std: 0.5 },
  ImageNet: IMAGENET,
};
export const SCALING_NAMES = Object.keys(SCALINGS);
export const OWN_NUMBERS = "Own numbers";

export const FITS = [
  ["", "Automatic"],
  ["stretch", "Stretch"],
  ["letterbox", "Letterbox"],
];

/** Each has the `fields` that it sets, and the `word` for it in a summary. */
export const AUGMENTATIONS = [
  { label: "Scale and shift", word: "scaled and shifted", fields: { random_scale: [0.75, 1.25], random_shift: 0.1 } },
  {
    label: "Vary the colours",
    word: "recoloured",
    fields: { brightness: 0.2, contrast: 0.2, saturation: 0.2, hue: 0.02 },
  },
  { label: "Crop at a random place", word: "cropped", fields: { random_crop: true } },
];

export const imageColumn = (dataset) => dataset?.columns.find(({ dtype }) => dtype === "image")?.name;

export const isAnnotated = (dataset) =>
  Boolean(dataset?.columns.some(({ dtype }) => ["boxes", "mask"].includes(dtype)));

export const isOn = ({ fields }, settings) => Object.keys(fields).some((name) => settings[name]);

/** The `scale`, `mean` and `std` of a named scaling, for these `channels`. */
export function scalingNumbers(name, channels) {
  if (name !== "ImageNet" || channels !== "bgr") return SCALINGS[name];
  return { ...IMAGENET, mean: IMAGENET.mean.toReversed(), std: IMAGENET.std.toReversed() };
}

/** The name of the scaling that these settings have, or "" if they have none. */
export function scalingName(settings) {
  const { scale, mean, std, preset, channels } = settings;
  if ([scale, mean, std].every((value) => value === undefined || value === null)) return preset ? "ImageNet" : "";
  const spelt = ({ scale, mean, std }) =>
    [scale, mean ?? 0, std ?? 1].map((values) => [...new Set([values].flat().map(rounded))]).join(";");
  return SCALING_NAMES.find((name) => spelt(scalingNumbers(name, channels)) === spelt(settings)) ?? OWN_NUMBERS;
}

const rounded = (value) => Number(value).toPrecision(5);

/** Resolved settings, in a few words. */
export function imageSummary(settings) {
  const { crop, resize, fit, channels, flip } = settings;
  const [height, width] = [crop, crop].flat();
  const isCropped = String(resize) !== String(crop);
  const how = fit === "letterbox" ? "Letterboxed" : "Stretched";
  const changes = [flip && "mirrored", ...AUGMENTATIONS.map((each) => isOn(each, settings) && each.word)].filter(
    Boolean,
  );
  return [
    `${isCropped ? "Resized and cropped" : how} to ${width} × ${height}`,
    channels === "grey" ? channels : channels?.toUpperCase(),
    scalingSummary(settings),
    changes.length > 0 && `at random ${listed(changes)}`,
  ]
    .filter(Boolean)
    .join("; ");
}

function scalingSummary(settings) {
  const name = scalingName(settings);
  if (name === "ImageNet") return "ImageNet's scaling";
  if (name !== OWN_NUMBERS) return name && `pixels from ${name}`;
  const text = (values) => [...new Set([values].flat())].map((value) => number(value)).join(", ");
  const scaled = settings.scale === 1 / 255 ? "pixel / 255" : `pixel × ${text(settings.scale)}`;
  return `(${scaled} − ${text(settings.mean)}) / ${text(settings.std)}`;
}
