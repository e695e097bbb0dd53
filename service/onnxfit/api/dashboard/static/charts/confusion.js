import { el } from "../core/dom.js";
import { count, whole } from "../core/format.js";
import { scrolling } from "../parts/table.js";

const MOST_LETTERS_ACROSS = 36;
const [FEW_CLASSES, MANY_CLASSES] = [5, 10];

/** A cell is shaded by its share of its row, so that a rare class shows as clearly as a common one. */
export function confusionMatrix(counts, names, unit) {
  const rows = counts.map((row, truth) => {
    const total = row.reduce((sum, each) => sum + each, 0);
    const cells = row.map((amount, predicted) => {
      const title = `${count(amount, unit)} of ${names[truth]} taken for ${names[predicted]}`;
      const kind = amount === 0 ? "none" : truth === predicted ? "right" : "wrong";
      return el(`td.${kind}`, { title, "--share": Math.sqrt(amount / (total || 1)) }, whole(amount));
    });
    return el("tr", el("th", { scope: "row" }, el("span", names[truth])), cells);
  });
  const head = el(
    "tr",
    el("td"),
    names.map((name) => el("th", { scope: "col" }, el("span", name))),
  );
  const longest = Math.max(...names.map((name) => name.length));
  const styles = [
    longest > 3 && longest * names.length > MOST_LETTERS_ACROSS && "crowded",
    names.length <= FEW_CLASSES && "few",
    names.length > MANY_CLASSES && "many",
  ];
  const table = el(
    "table.confusion",
    { class: styles.filter(Boolean).join(" ") },
    el("thead", head),
    el("tbody", rows),
  );
  return scrolling("Confusion matrix", table);
}
