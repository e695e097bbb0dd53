import { apiUrl, request } from "../../core/api.js";
import { el, fill } from "../../core/dom.js";
import { segmented } from "../../parts/controls.js";
import { card, codeBlock } from "../../parts/frames.js";
import { later, notice } from "../../parts/states.js";
import { scrolling } from "../../parts/table.js";

const VIEWS = Object.entries({ picture: "Picture", listing: "Listing" });

export function graphCard(model, signal) {
  const fetchAs = (format) => request("GET", apiUrl(`models/${model.id}/graph`, { format }), { signal });
  const listing = async () => codeBlock("The graph's listing", await (await fetchAs("text")).text());

  // An <img> cannot send a key, so it gets the picture from memory. No script can run in it.
  async function picture() {
    try {
      const src = URL.createObjectURL(await fetchAs("svg"));
      signal.addEventListener("abort", () => URL.revokeObjectURL(src));
      const onload = () => (frame.scrollLeft = (frame.scrollWidth - frame.clientWidth) / 2);
      const frame = scrolling("The graph's picture", el("img", { src, alt: `The graph of ${model.name}`, onload }));
      return frame;
    } catch (error) {
      if (error.code !== "too_large_to_draw") throw error;
      return [notice("info", error), await listing()];
    }
  }

  const content = el("div.graph", later(picture));
  const views = segmented("Show", VIEWS, "picture", (view) => fill(content, later({ picture, listing }[view])));
  return card("Graph", content, views);
}
