// Makes one job of a draft, however often Train is pressed before an answer comes.

import { post } from "../../core/api.js";
import { closeDraft, keepDraft } from "./keeping.js";

const MAY_BE_QUEUED = "The job may have been queued all the same. Press Train again: that makes no second one.";
const WAS_QUEUED =
  "The Train that got no answer did queue a job, as the draft was then: see Jobs. Press Train again for a second one.";

/** Resolves to the job. */
export async function submit(draft, signal) {
  function keepKey(key) {
    signal.throwIfAborted(); // or the draft would land in another page's address
    draft.submission = key;
    keepDraft(draft);
  }

  keepKey(draft.submission ?? newKey());
  try {
    const headers = { "Idempotency-Key": draft.submission };
    const job = await post("jobs", draft.request(), signal, { headers });
    keepKey(null);
    closeDraft();
    return job;
  } catch (error) {
    if (error.code === "idempotency_key_reused") {
      keepKey(null);
      throw new Error(WAS_QUEUED);
    }
    if (error.status === 0 || error.status >= 500) error.advice = MAY_BE_QUEUED;
    throw error;
  }
}

// `crypto.randomUUID` is missing over plain HTTP.
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
