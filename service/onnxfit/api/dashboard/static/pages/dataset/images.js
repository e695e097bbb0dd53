// A dataset's images: as they are stored, or as a model would get them.

import { get, post } from "../../core/api.js";
import { el } from "../../core/dom.js";
import { when } from "../../core/format.js";
import { segmented, select } from "../../parts/controls.js";
import { card } from "../../parts/frames.js";
import { Gallery } from "../../parts/gallery.js";
import { AUGMENTATIONS, FITS, imageColumn } from "../../parts/image-settings.js";

const SHOWN_AT_ONCE = 12;
const MOST_OFFERED = 30;
// All that needs no margin to crop from.
const USUAL_AUGMENTATION = Object.assign({ flip: "horizontal" }, ...AUGMENTATIONS.map(({ fields }) => fields), {
  random_crop: false,
});

export async function imagesCard(dataset, signal) {
  const { items: models } = await get("models", { limit: MOST_OFFERED }, signal);
  const view = { part: "", model_id: "", fit: "", augmented: false };
  const gallery = new Gallery({ load, limit: SHOWN_AT_ONCE, signal });

  function load(page) {
    const { part, model_id, fit, augmented } = view;
    if (!model_id) return get(`datasets/${dataset.id}/images`, { ...page, part }, signal);
    const settings = { kind: "image", fit: fit || undefined, ...(augmented && USUAL_AUGMENTATION) };
    const spec = { model_id, dataset_id: dataset.id, preprocess: { [imageColumn(dataset)]: settings } };
    return post("plans/images", spec, signal, { query: { ...page, part, augmented } });
  }

  function change(settings) {
    Object.assign(view, settings);
    if ("part" in settings) gallery.rewind();
    forAModel.hidden = !view.model_id;
    gallery.show();
  }

  const offered = models
    .filter(({ inputs }) => inputs.some(({ shape }) => !shape || shape.length > 1))
    .map(({ id, name, created_at }) => [id, `As ${name} gets them (${when(created_at).textContent})`]);
  const model = select({ "aria-label": "Model", onchange: ({ target }) => change({ model_id: target.value }) }, [
    ["", "As they are stored"],
    ...offered,
  ]);
  const augmented = el("input", { type: "checkbox", onchange: ({ target }) => change({ augmented: target.checked }) });
  const forAModel = el(
    "div.actions",
    { hidden: true },
    segmented("Fit", FITS, "", (fit) => change({ fit })),
    el("label.check", augmented, "Augmented"),
  );
  const parts = ["", ...Object.keys(dataset.parts)].map((part) => [part, part || "all"]);

  gallery.show();
  return card(
    "Images",
    [offered.length > 0 && el("div.actions.roomy", model, forAModel), gallery.element],
    parts.length > 2 && segmented("Part", parts, "", (part) => change({ part })),
  );
}
