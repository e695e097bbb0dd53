// Shows the page that the address names. A page is an async function from {id, query, signal} to its element.

import { signIn } from "./core/api.js";
import { el } from "./core/dom.js";
import { changeKey } from "./core/key.js";
import { shownProject } from "./core/project.js";
import { comparePage } from "./pages/compare.js";
import { datasetPage } from "./pages/dataset/page.js";
import { datasetsPage } from "./pages/datasets.js";
import { jobPage } from "./pages/job/page.js";
import { jobsPage } from "./pages/jobs.js";
import { modelPage } from "./pages/model/page.js";
import { modelsPage } from "./pages/models.js";
import { trainPage } from "./pages/train/page.js";
import { loading, state } from "./parts/states.js";

const ROUTES = [
  { pattern: /^\/$/, section: "train", page: trainPage },
  { pattern: /^\/jobs$/, section: "jobs", page: jobsPage },
  { pattern: /^\/jobs\/(\w+)$/, section: "jobs", page: jobPage },
  { pattern: /^\/compare$/, section: "jobs", page: comparePage },
  { pattern: /^\/models$/, section: "models", page: modelsPage },
  { pattern: /^\/models\/(\w+)$/, section: "models", page: modelPage },
  { pattern: /^\/datasets$/, section: "datasets", page: datasetsPage },
  { pattern: /^\/datasets\/(\w+)$/, section: "datasets", page: datasetPage },
];

const main = document.querySelector("main");
let visit = new AbortController();

async function show() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const [path, search] = (location.hash.slice(1) || "/").split("?");
  const route = ROUTES.find(({ pattern }) => pattern.test(path));
  for (const link of document.querySelectorAll("[data-section]")) {
    link.setAttribute("aria-current", link.dataset.section === route?.section ? "page" : "false");
  }
  main.replaceChildren(loading());
  let content;
  try {
    await signIn();
    signal.throwIfAborted();
    content = route
      ? await route.page({ id: path.match(route.pattern)[1], query: new URLSearchParams(search), signal })
      : notFound("The dashboard has no such page.", "jobs");
  } catch (error) {
    content = failedPage(error, route?.section);
    error.passed?.then(() => signal.aborted || show());
  }
  if (signal.aborted) return;
  main.replaceChildren(content);
  document.title = [main.querySelector("h1").textContent, shownProject(), "onnxfit"].filter(Boolean).join(" · ");
}

function notFound(detail, kind) {
  return state(el("h1", "Not found"), detail, el("a.button", { href: `#/${kind}` }, `See the ${kind}`));
}

function failedPage(error, section) {
  const gone = "It may have been deleted, or belong to the project of another key.";
  if (error.status === 404 && section) return notFound(gone, section === "train" ? "jobs" : section);
  const title = error.status === 401 ? "A key is needed" : "This page could not be loaded";
  return state(el("h1", title), error.message, el("button.button", { onclick: show }, "Try again"));
}

addEventListener("hashchange", () => {
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
  show();
});
document.querySelector("#skip").addEventListener("click", () => main.focus());
document.querySelector("#key").addEventListener("click", async () => {
  if (await changeKey()) location.reload(); // which leaves nothing of the last project, shown or under way
});
show();
