// The images that a job was measured on, with the truth and with what the model finds before and after.

import { get } from "../../core/api.js";
import { el } from "../../core/dom.js";
import { card } from "../../parts/frames.js";
import { Gallery } from "../../parts/gallery.js";

const [LOWEST_SCORE, USUAL_SCORE] = [0.05, 0.3];
const [COMPARED_AT_ONCE, LABELLED_AT_ONCE] = [3, 12];
const SOURCES = { dataset: "The dataset", model: "The uploaded model", retrained: "The retrained model" };

/** `found` has the job's model, its dataset and its retrained model, each null if deleted. Null if nothing can be shown. */
export function imagesCard({ id, spec, result }, found, signal) {
  const takesImages = Object.values(spec.preprocess).some(({ kind }) => kind === "image");
  const detects = spec.losses.some(({ kind }) => kind === "detection");
  if (!takesImages || !(detects || result.per_class)) return null;

  const title = result.measured_on === "validation" ? "Held-out images" : "Images";
  const deleted = Object.keys(SOURCES).find((source) => !found[source]);
  if (deleted) return card(title, el("p.muted", `${SOURCES[deleted]} has been deleted, so no images can be shown.`));

  const segments = result.per_class?.some(({ dice }) => dice !== null);
  async function load(page) {
    try {
      return await get(`jobs/${id}/images`, { ...page, min_score: LOWEST_SCORE }, signal);
    } catch (error) {
      element.hidden = error.code === "no_images"; // as for a model that gives an image several labels
      throw error;
    }
  }
  const gallery = new Gallery({
    load,
    limit: detects || segments ? COMPARED_AT_ONCE : LABELLED_AT_ONCE,
    minScore: USUAL_SCORE,
    signal,
  });
  const element = card(title, gallery.element, detects && scoreSlider(gallery));
  gallery.show();
  return element;
}

function scoreSlider(gallery) {
  const shown = el("span", { "aria-hidden": "true" }, USUAL_SCORE.toFixed(2));
  function oninput({ target: { valueAsNumber } }) {
    shown.textContent = valueAsNumber.toFixed(2);
    gallery.setMinScore(valueAsNumber);
  }
  const slider = el("input", { type: "range", min: LOWEST_SCORE, max: 0.95, step: 0.05, value: USUAL_SCORE, oninput });
  return el("label.check.slider", "Lowest score shown", slider, shown);
}
