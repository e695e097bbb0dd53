// One image of a gallery, with its boxes or its mask laid over it.

import { el } from "../core/dom.js";

const MOST_BOXES_NAMED = 6; // the names of more would hide the image, so they show under the pointer
const SMALL_SIDE = 128; // such an image shows its pixels as squares

/** `colours` maps each class's name to its colour. Boxes that score less than `minScore` are hidden. */
export function annotatedImage(item, annotation, colours, minScore) {
  const isSmall = Math.max(item.width, item.height) <= SMALL_SIDE;
  const element = el(
    "span.annotated",
    { "--ratio": item.width / item.height, class: isSmall && "pixelated" },
    image(item.image, `The image of row ${item.row}`),
    el(
      "span.marks",
      annotation.mask && image(annotation.mask, "Its mask"),
      (annotation.boxes ?? []).toReversed().map((each) => box(each, colours.get(each.label))),
    ),
  );
  hideBoxesBelow(element, minScore);
  return element;
}

export function hideBoxesBelow(element, minScore) {
  const boxes = [...element.querySelectorAll(".box")];
  for (const each of boxes) each.hidden = Number(each.dataset.score ?? 1) < minScore;
  element.classList.toggle("named", boxes.filter(({ hidden }) => !hidden).length <= MOST_BOXES_NAMED);
}

// The answer holds the files themselves, since an image's address could not carry the key.
function image(base64, alt) {
  const src = URL.createObjectURL(new Blob([Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0))]));
  return el("img", { src, alt, onload: () => URL.revokeObjectURL(src) });
}

function box({ corners: [left, top, right, bottom], label, score, is_crowd }, colour) {
  const name = [label, is_crowd && "(crowd)", score?.toFixed(2)].filter(Boolean).join(" ");
  const place = { "--left": left, "--top": top, "--right": right, "--bottom": bottom };
  return el(
    "span.box",
    { ...place, "--colour": colour, "data-score": score, class: is_crowd && "crowd" },
    el("i", name),
  );
}
