// What a draft takes from an earlier job.

import { find } from "../../core/api.js";
import { couldBeDefault } from "./naming.js";

// A resolved spec has all of these, and hardly a request that someone wrote.
const ALWAYS_RESOLVED = ["inputs", "preprocess", "losses", "groups", "penalty", "seed", "shuffle"];

/**
 * A draft's state. One that `resumes` has every choice of the job, since its checkpoint depends on them. Any other has
 * what the user asked for, and starts from the model's own weights.
 */
export async function copyOf(job, resumes, signal) {
  const { model_id, dataset_id } = job.spec;
  const [model, dataset, { spec, isResolved }] = await Promise.all([
    find(`models/${model_id}`, signal),
    find(`datasets/${dataset_id}`, signal),
    resumes ? { spec: { ...job.spec, resume_from: job.id }, isResolved: true } : chosenFor(job, signal),
  ]);
  if (spec.name && couldBeDefault(spec.name, model, dataset)) delete spec.name;
  // As in a new draft, rows are then still held out once a rate is typed.
  if (job.spec.validation && (spec.validation ?? "auto") === "auto") spec.validation = {};
  return {
    spec,
    resolved: isResolved ? structuredClone(spec) : null,
    madeFor: { model: { id: model_id, sha256: model?.sha256 }, dataset: { id: dataset_id } },
  };
}

/** `isResolved` says that the service's choices are mixed in, and cannot be told from the user's. */
async function chosenFor(job, signal) {
  const { resume_from, ...spec } = job.request ?? job.spec; // a job from 0.1.0 has no request
  if (!ALWAYS_RESOLVED.every((field) => field in spec)) return { spec, isResolved: false };
  const resumed = resume_from && job.request && (await find(`jobs/${resume_from}`, signal));
  if (!resumed) return { spec, isResolved: true };
  const before = await chosenFor(resumed, signal);
  return { ...before, spec: withEdits(before.spec, resumed.spec, spec) };
}

/** `chosen`, with what the user changed when `offered` was posted as `posted`. */
function withEdits(chosen, offered, posted) {
  const edited = {};
  for (const [field, value] of Object.entries(posted)) {
    const [own, before] = [chosen?.[field], offered[field]];
    if (JSON.stringify(value) === JSON.stringify(before)) edited[field] = own;
    else if (isSection(value) && isSection(before)) edited[field] = withEdits(own, before, value);
    else edited[field] = value;
  }
  return edited;
}

const isSection = (value) => value?.constructor === Object;
