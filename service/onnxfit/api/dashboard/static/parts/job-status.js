import { el } from "../core/dom.js";

export const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled"];

export const isUnfinished = (job) => job.status === "queued" || job.status === "running";

export const jobTitle = (job) => job.spec.name || job.id;

export const jobLink = (job) => el("a", { href: `#/jobs/${job.id}` }, jobTitle(job));

export function statusBadge(job) {
  const isLive = isUnfinished(job); // polling takes such a badge away when it gets no news
  const text = isLive && job.cancel_requested ? "stopping" : job.status;
  return el(`span.badge.${job.status}`, { "data-live": isLive }, text);
}

/** Null until the job has started. */
export function secondsTaken({ started_at, finished_at }) {
  return started_at && Math.max(0, ((finished_at ? new Date(finished_at) : new Date()) - new Date(started_at)) / 1000);
}
