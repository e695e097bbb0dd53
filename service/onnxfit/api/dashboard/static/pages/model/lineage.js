import { find, get } from "../../core/api.js";
import { el } from "../../core/dom.js";
import { when } from "../../core/format.js";
import { linkTo } from "../../parts/frames.js";
import { jobLink } from "../../parts/job-status.js";

const MOST_ANCESTORS = 10;
const MOST_CHILDREN = 10;

/** From the oldest ancestor down to this model, and below it those that were retrained from it. */
export async function lineage(model, signal) {
  const { ancestors, descendants, has_more_descendants } = await get(`models/${model.id}/lineage`, {}, signal);
  const childrenOf = (parent) => descendants.filter(({ parent_id }) => parent_id === parent.id);

  async function entry(each, below = []) {
    const about = [
      each.deleted && el("span", linkTo("models", null, each.id)),
      each.created_at && [el("span", await originOf(each, signal)), when(each.created_at)],
    ];
    const name = each === model ? el("b", each.name) : nameOf(each);
    return el("li", { "aria-current": each === model && "true" }, name, el("p.about", about), below);
  }

  /** A deleted model has no page, so its children are listed under it. */
  async function branch(child) {
    const below = await Promise.all(childrenOf(child).map(branch));
    return entry(child, below.length > 0 && el("ul.lineage.children", below));
  }

  // Only a model that exists can be listed on another page.
  const existing = childrenOf(model).filter(({ deleted }) => !deleted);
  const children = [...existing.slice(0, MOST_CHILDREN), ...childrenOf(model).filter(({ deleted }) => deleted)];
  const beyond = ancestors.find(({ deleted }, index) => index >= MOST_ANCESTORS && !deleted);
  const shown = beyond ? ancestors.slice(0, ancestors.indexOf(beyond)) : ancestors;
  const [line, below] = await Promise.all([
    Promise.all([...shown.toReversed(), model].map((each) => entry(each))),
    Promise.all(children.map(branch)),
  ]);
  const earlier = beyond && el("li", el("a", { href: `#/models/${beyond.id}` }, "Earlier models"));
  const more =
    (existing.length > MOST_CHILDREN || has_more_descendants) &&
    el("li", el("a", { href: `#/models?parent_id=${model.id}` }, "All that were retrained from it"));
  return el("div", el("ol.lineage", earlier, line), below.length > 0 && el("ul.lineage.children", below, more));
}

function nameOf(relative) {
  return relative.deleted ? el("span.muted", relative.name ?? "A model") : linkTo("models", relative);
}

async function originOf({ parent_id, job_id }, signal) {
  if (!parent_id) return "Uploaded";
  const job = job_id && (await find(`jobs/${job_id}`, signal));
  return job ? ["Retrained by ", jobLink(job)] : "Retrained by a job that has been deleted";
}
