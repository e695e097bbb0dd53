// Shows what the service would do with the draft, or why it would refuse it.

import { post } from "../../core/api.js";
import { el, fill } from "../../core/dom.js";
import { facts } from "../../parts/frames.js";
import { imageColumn, isAnnotated } from "../../parts/image-settings.js";
import { specFacts } from "../../parts/spec-summary.js";
import { loading, notice, notices } from "../../parts/states.js";

const TYPING_PAUSE_MS = 350;
const NO_SCALING =
  "The model does not say how its pixels are scaled, and a guess could spoil it. Choose what the code that runs it " +
  "does, or add its `preprocessor_config.json`.";
const WINDOW_TO_GIVE = /ive "window": (\{(?:[^"}]|"(?:[^"\\]|\\.)*")*\})/;
const USUAL_TARGET = /^(targets?|labels?|class|y)$/i;

/** `allow` is told whether the job may be submitted. It may while a check is under way, as submitting checks too. */
export function planView(draft, { allow, pointAtScaling, signal }) {
  const element = el("div.stack.plan", { "aria-live": "polite" });
  let [version, isAsking, timer] = [0, false, null];

  function settle(content, mayTrain) {
    fill(element, content);
    element.ariaBusy = null;
    allow(mayTrain);
  }

  function update() {
    version++;
    clearTimeout(timer);
    const obstacle = obstacleIn(draft);
    if (obstacle) return settle(obstacle, false);
    if (!element.querySelector(".facts")) fill(element, loading("Checking the model against the data…"));
    element.ariaBusy = "true";
    allow(true);
    timer = setTimeout(ask, TYPING_PAUSE_MS);
  }

  // One at a time, since each check is a process on the server, which giving up on it would not stop.
  async function ask() {
    if (isAsking) return;
    isAsking = true;
    const asked = version;
    const answer = await post("plans", draft.request(), signal).catch((error) => error);
    isAsking = false;
    if (signal.aborted) return;
    if (asked !== version) update();
    else if (answer instanceof Error) settle(refusal(answer, draft, update, pointAtScaling), false);
    else settle([facts(specFacts(answer.spec, answer.progress)), notices("warning", answer.warnings)], true);
    answer.passed?.then(() => asked === version && !signal.aborted && update());
  }

  draft.onChange(update);
  update();
  return element;
}

function obstacleIn({ model, dataset, fault }) {
  if (fault) return notice("error", fault);
  if (model && !model.trainable) return el("p.muted", "This model cannot be trained. Its card says why.");
  const lacking = [!model && "a model", !dataset && "data"].filter(Boolean);
  return lacking.length ? el("p.muted", `Add ${lacking.join(" and ")} to see what onnxfit will do.`) : null;
}

function hasTarget({ spec, dataset }) {
  if (spec.target || spec.losses || isAnnotated(dataset)) return true;
  return dataset.columns.some(({ name }) => USUAL_TARGET.test(name));
}

function refusal(error, draft, retry, pointAtScaling) {
  // Until a target is picked, it counts as an input, so the refusal may be about something else.
  // A job on text may need no target, so its refusal is always shown.
  if (error.status === 422 && !hasTarget(draft) && !draft.model.tokenizer_sha256) {
    const answer = el("details", el("summary", "Why the job would be refused as it is"), notice("error", error));
    return [notice("info", { detail: "Pick the column to predict, under Options." }), answer];
  }
  const remedy = (text, onclick) => el("div.actions", el("button.button", { type: "button", onclick }, text));
  if (error.code === "preprocess_needed" && imageColumn(draft.dataset)) {
    return [notice("info", { detail: NO_SCALING }), remedy("Choose the pixel scaling", pointAtScaling)];
  }
  const window = WINDOW_TO_GIVE.exec(error.detail)?.[1];
  return [
    notice("error", error),
    window && remedy("Cut the table into windows", () => draft.set({ window: JSON.parse(window) })),
    (error.code === "unknown_class" || error.detail?.includes('"head": {}')) &&
      !draft.spec.head &&
      remedy("Give the model the data's classes", () => draft.set({ head: {} })),
    error.code === "missing_values" && remedy("Leave those rows out", () => draft.set({ missing: "drop" })),
    error.code === "data_mismatch" && remedy("Train all the same", () => draft.set({ mismatch: "train" })),
    error.code === "unknown_class" &&
      Boolean(draft.spec.classes) &&
      remedy("Leave the spec's classes out", () => draft.set({ classes: undefined })),
    error.status !== 422 && remedy("Check again", retry),
  ];
}
