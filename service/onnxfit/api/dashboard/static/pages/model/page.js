import { get } from "../../core/api.js";
import { el } from "../../core/dom.js";
import { bytes, when } from "../../core/format.js";
import { deleteButton, modelDownload } from "../../parts/controls.js";
import { card, pageHead } from "../../parts/frames.js";
import { modelFacts, modelProblems } from "../../parts/model-summary.js";
import { failureSlot, later } from "../../parts/states.js";
import { graphCard } from "./graph.js";
import { lineage } from "./lineage.js";
import { weights } from "./weights.js";

export async function modelPage({ id, signal }) {
  const model = await get(`models/${id}`, {}, signal);
  const { element: failure, report } = failureSlot();
  const head = pageHead(model.name, {
    badge: !model.trainable && el("span.badge.failed", "not trainable"),
    about: [bytes(model.size_bytes), when(model.created_at), el("code", id)],
    actions: [
      modelDownload(model, report),
      model.trainable && el("a.button", { href: `#/?model=${id}` }, "Train this"),
      deleteButton({ kind: "models", id, name: model.name, consequence: "The models retrained from it stay.", report }),
    ],
  });
  return el(
    "div.page",
    head,
    failure,
    modelProblems(model),
    el(
      "div.pair",
      card("Overview", modelFacts(model)),
      card(
        "Lineage",
        later(() => lineage(model, signal)),
      ),
    ),
    card("Weights", el("div.weights", weights(model, signal))),
    graphCard(model, signal),
  );
}
