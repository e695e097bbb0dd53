// From files to a job. The address may name a model and data, or a job to repeat or to resume.

import { find, get } from "../../core/api.js";
import { el, refresh } from "../../core/dom.js";
import { card, pageHead } from "../../parts/frames.js";
import { failureSlot, notice } from "../../parts/states.js";
import { audioCard } from "./audio.js";
import { dataCard } from "./data.js";
import { Draft } from "./draft.js";
import { copyOf } from "./earlier.js";
import { acceptDrops, sortFiles } from "./files.js";
import { imagesCard } from "./images.js";
import { keepDraft, keptDraft, startOver } from "./keeping.js";
import { modelCard } from "./model.js";
import { optionsCard } from "./options.js";
import { planView } from "./plan.js";
import { submit } from "./submission.js";

const MOST_OFFERED = 30;

export async function trainPage({ query, signal }) {
  const [draft, models, datasets] = await Promise.all([
    draftFor(query, signal),
    get("models", { limit: MOST_OFFERED }, signal),
    get("datasets", { limit: MOST_OFFERED }, signal),
  ]);

  const takeFiles = (files, place) => take(sortFiles(files, place));

  function take(sorted) {
    badDrop.report(null);
    if (sorted.model || sorted.companions.length) model.take(sorted);
    if (sorted.data.length) data.take(sorted.data);
  }

  const model = modelCard({ draft, stored: models.items, takeFiles, signal });
  const data = dataCard({ draft, stored: datasets.items, takeFiles, signal });
  const [badDrop, failure] = [failureSlot(), failureSlot()];
  const train = el("button.button.primary.large", "Train");
  const options = optionsCard(draft, datasets.items);
  const images = imagesCard(draft, signal);
  const allow = (mayTrain) => (train.disabled = !mayTrain);
  const plan = planView(draft, { allow, pointAtScaling: images.pointAtScaling, signal });

  async function onsubmit(event) {
    event.preventDefault();
    if (train.ariaBusy) return;
    train.ariaBusy = "true";
    failure.report(null);
    try {
      location.hash = `#/jobs/${(await submit(draft, signal)).id}`;
    } catch (error) {
      failure.report(error);
      train.ariaBusy = null;
    }
  }

  draft.onChange(() => failure.report(null));
  draft.onChange(() => signal.aborted || keepDraft(draft));
  acceptDrops(take, badDrop.report, signal);
  return el(
    "div.page",
    pageHead("Train a model", {
      about: ["Drop an ONNX model and its data anywhere on this page. The same model comes back, retrained."],
      actions: el("button.button", { onclick: startOver }, "Start over"),
    }),
    badDrop.element,
    remarks(draft),
    el("div.pair", model.element, data.element),
    images.element,
    audioCard(draft),
    el("form.pair", { onsubmit }, options, card("Plan", [plan, failure.element, train])),
  );
}

/** What the draft does that its fields do not show. */
function remarks(draft) {
  const element = el("div.stack", { "aria-live": "polite" });
  function show() {
    const { resume_from } = draft.spec;
    const resumes = `This job goes on from the checkpoint of \`${resume_from}\`, whose epochs count too.`;
    const fields = draft.cleared.map((field) => `\`${field}\``).join(", ");
    const cleared = `Cleared, since they were for other files or columns: ${fields}.`;
    const details = [resume_from && resumes, fields && cleared].filter(Boolean);
    refresh(
      element,
      details.map((detail) => notice("info", { detail })),
    );
  }
  draft.onChange(show);
  show();
  return element;
}

async function draftFor(query, signal) {
  const kept = keptDraft(query);
  const address = kept ? new URLSearchParams(kept.search) : query;
  const idIn = (key) => address.get(key)?.match(/^\w+$/)?.[0];
  const earlierId = idIn("resume") ?? idIn("like");
  const earlier = earlierId && (await get(`jobs/${earlierId}`, {}, signal));
  const [modelId, datasetId] = [idIn("model") ?? earlier?.spec.model_id, idIn("dataset") ?? earlier?.spec.dataset_id];
  const [model, dataset, state] = await Promise.all([
    modelId ? find(`models/${modelId}`, signal) : null,
    datasetId ? find(`datasets/${datasetId}`, signal) : null,
    earlier ? copyOf(earlier, Boolean(idIn("resume")), signal) : kept?.state,
  ]);
  return new Draft(model, dataset, state ?? {});
}
