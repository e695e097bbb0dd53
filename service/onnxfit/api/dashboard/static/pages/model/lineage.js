import { find, get } from "../../core/api.js";
import { el } from "../../core/dom.js";
import { when } from "../../core/format.js";
import { linkTo } from "../../parts/frames.js";
import { jobLink } from "../../parts/job-status.js";

const MOST_ANCESTORS = 10;
const MOST_CHILDREN = 10;

/** From the oldest ancestor down to this model, and below it those that were retrained from it. */
export async function lineage(model, signal) {
  const [ancestors, children] = await Promise.all([
    ancestorsOf(model, signal),
    get("models", { parent_id: model.id, limit: MOST_CHILDREN }, signal),
  ]);
  const entry = async (each) => {
    const name = each === model ? el("b", each.name) : linkTo("models", each);
    return el(
      "li",
      { "aria-current": each === model && "true" },
      name,
      el("p.about", el("span", await originOf(each, signal)), when(each.created_at)),
    );
  };
  const [line, below] = await Promise.all(
    [[...ancestors, model], children.items].map((models) => Promise.all(models.map(entry))),
  );
  const { parent_id: beyond } = ancestors[0] ?? model;
  const earlier =
    ancestors.length < MOST_ANCESTORS
      ? linkTo("models", null, beyond)
      : el("a", { href: `#/models/${beyond}` }, "Earlier models");
  const more =
    children.next_cursor &&
    el("li", el("a", { href: `#/models?parent_id=${model.id}` }, "All that were retrained from it"));
  return el(
    "div",
    el("ol.lineage", beyond && el("li", earlier), line),
    below.length > 0 && el("ul.lineage.children", below, more),
  );
}

async function ancestorsOf(model, signal) {
  const ancestors = [];
  for (let child = model; child?.parent_id && ancestors.length < MOST_ANCESTORS;) {
    child = await find(`models/${child.parent_id}`, signal);
    if (child) ancestors.unshift(child);
  }
  return ancestors;
}

async function originOf({ parent_id, job_id }, signal) {
  if (!parent_id) return "Uploaded";
  const job = job_id && (await find(`jobs/${job_id}`, signal));
  return job ? ["Retrained by ", jobLink(job)] : "Retrained by a job that has been deleted";
}
