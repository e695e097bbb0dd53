import { el } from "../../core/dom.js";
import { card } from "../../parts/frames.js";
import { table } from "../../parts/table.js";

const TITLES = { prompt: "Prompt", reference: "In the data", before: "Before", after: "After" };

/** A few prompts of a job on chats, with what the model answered before and after it. */
export function answersCard({ answers, measured_on }) {
  if (!answers?.length) return null;
  const rows = measured_on === "validation" ? "that the job did not train on" : "that the job trained on";
  const columns = Object.entries(TITLES).map(([field, title]) => ({
    title,
    style: "passage",
    cell: (answer) => answer[field],
  }));
  return card("Answers", [
    el("p.muted", `To prompts ${rows}, with the likeliest token at each step. Long answers are cut short.`),
    table("Answers", columns, answers),
  ]);
}
