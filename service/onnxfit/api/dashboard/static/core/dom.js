// Builds elements. Strings always become text nodes, never markup.

/** `el("a.button", {href}, "Text")`. The attributes may be left out. Children that are null or false are skipped. */
export function el(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return filled(document.createElement(tag), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

function filled(element, classes, rest) {
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (name === "checked") element.checked = value;
    else if (isGiven(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.classList.add(...classes);
  fill(element, rest);
  return element;
}

const isGiven = (value) => value !== null && value !== undefined && value !== false;

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity).filter(isGiven)) element.append(child);
}

/** As `fill`, but what has not changed stays, so that polling takes away neither the focus nor a selection. */
export function refresh(element, ...children) {
  const wanted = element.cloneNode();
  fill(wanted, children);
  patchChildren(element, wanted);
}

function patchChildren(current, wanted) {
  const [have, want] = [[...current.childNodes], [...wanted.childNodes]];
  want.forEach((node, index) => {
    const old = have[index];
    if (!old) current.append(node);
    else if (old.isEqualNode(node)) return;
    else if (holdsOnlyContent(old) && old.cloneNode().isEqualNode(node.cloneNode())) patchChildren(old, node);
    else old.replaceWith(node);
  });
  for (const node of have.slice(want.length)) node.remove();
}

// A button with another label does another thing, so it cannot keep its listener.
const holdsOnlyContent = (node) => node instanceof Element && node.tagName !== "BUTTON";
