// From files to a job. The address keeps the model and the data, and may name a job to repeat or to resume.

import { find, get, post } from "../../core/api.js";
import { el } from "../../core/dom.js";
import { card, pageHead } from "../../parts/frames.js";
import { failureSlot } from "../../parts/states.js";
import { dataCard } from "./data.js";
import { Draft } from "./draft.js";
import { acceptDrops, sortFiles } from "./files.js";
import { modelCard } from "./model.js";
import { optionsCard } from "./options.js";
import { planView } from "./plan.js";

const MOST_OFFERED = 30;

export async function trainPage({ query, signal }) {
  const [draft, models, datasets] = await Promise.all([
    draftFor(query, signal),
    get("models", { limit: MOST_OFFERED }, signal),
    get("datasets", { limit: MOST_OFFERED }, signal),
  ]);

  function takeFiles(files, place) {
    badDrop.report(null);
    const sorted = sortFiles(files, place);
    if (sorted.model || sorted.companions.length) model.take(sorted);
    if (sorted.data.length) data.take(sorted.data);
  }

  const model = modelCard({ draft, stored: models.items, takeFiles, signal });
  const data = dataCard({ draft, stored: datasets.items, takeFiles, signal });
  const [badDrop, failure] = [failureSlot(), failureSlot()];
  const train = el("button.button.primary.large", "Train");
  const options = optionsCard(draft, datasets.items);
  const plan = planView(draft, signal, (mayTrain) => (train.disabled = !mayTrain));

  async function submit(event) {
    event.preventDefault();
    if (train.ariaBusy) return;
    train.ariaBusy = "true";
    try {
      location.hash = `#/jobs/${(await post("jobs", draft.request(), signal)).id}`;
    } catch (error) {
      failure.report(error);
      train.ariaBusy = null;
    }
  }

  draft.onChange(() => failure.report(null));
  draft.onChange(() => signal.aborted || keepInAddress(draft, query));
  acceptDrops(takeFiles, badDrop.report, signal);
  return el(
    "div.page",
    pageHead("Train a model", {
      about: ["Drop an ONNX model and its data anywhere on this page. The same model comes back, retrained."],
    }),
    badDrop.element,
    el("div.pair", model.element, data.element),
    el("form.pair", { onsubmit: submit }, options, card("Plan", [plan, failure.element, train])),
  );
}

async function draftFor(query, signal) {
  const idIn = (key) => query.get(key)?.match(/^\w+$/)?.[0];
  const earlierId = idIn("resume") ?? idIn("like");
  const earlier = earlierId && (await get(`jobs/${earlierId}`, {}, signal));
  const [modelId, datasetId] = [idIn("model") ?? earlier?.spec.model_id, idIn("dataset") ?? earlier?.spec.dataset_id];
  const [model, dataset] = await Promise.all([
    modelId ? find(`models/${modelId}`, signal) : null,
    datasetId ? find(`datasets/${datasetId}`, signal) : null,
  ]);
  const copied = earlier && { ...earlier.spec, ...(idIn("resume") && { resume_from: earlier.id }) };
  return new Draft(model, dataset, copied);
}

function keepInAddress(draft, query) {
  for (const kind of ["model", "dataset"]) {
    if (draft[kind]) query.set(kind, draft[kind].id);
    else query.delete(kind);
  }
  history.replaceState(null, "", query.size ? `#/?${query}` : "#/");
}
