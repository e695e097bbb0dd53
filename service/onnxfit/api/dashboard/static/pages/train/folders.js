// Lists folders, and packs them as a tar file. That only refers to their files, so the browser reads each as it is sent.

import { el } from "../../core/dom.js";

const BLOCK = 512;
const utf8 = (text) => new TextEncoder().encode(text);
const isHidden = (name) => name.startsWith("."); // .git alone may outweigh the images

/** A dropped folder's name, and its members as [path, file]. */
export const droppedFolder = async (entry) => ({ name: entry.name, members: await membersOf(entry, entry.name) });

/** A button that gives `take` the same of a chosen folder. A browser's dialog picks either files or a folder. */
export function folderButton(label, take) {
  function onchange({ target }) {
    const listed = [...target.files].map((file) => [file.webkitRelativePath, file]);
    const members = listed.filter(([path]) => !path.split("/").slice(1).some(isHidden));
    if (listed.length) take({ name: listed[0][0].split("/")[0], members });
  }
  const input = el("input", { type: "file", webkitdirectory: true, onchange });
  return el("button.link", { type: "button", "aria-label": label, onclick: () => input.click() }, "a folder");
}

/** Each file at or under an entry, as [path, file]. */
async function membersOf(entry, path) {
  if (entry.isFile) return [[path, await new Promise((resolve, reject) => entry.file(resolve, reject))]];
  const [reader, members] = [entry.createReader(), []];
  for (;;) {
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) return members.flat(2);
    const visible = batch.filter(({ name }) => !isHidden(name));
    members.push(await Promise.all(visible.map((inner) => membersOf(inner, `${path}/${inner.name}`))));
  }
}

/** One archive of [path, file]. They are sorted, and have no times, so the same folder gives the same bytes. */
export function tar(name, members) {
  const sorted = members.toSorted(([first], [second]) => (first < second ? -1 : 1));
  const parts = sorted.flatMap(([path, file]) => {
    const longName = utf8(`${path}\0`); // in an entry of GNU's type L, as a header has room for only 100 bytes
    return [
      header("L", longName.length),
      longName,
      padding(longName.length),
      header("0", file.size),
      file,
      padding(file.size),
    ];
  });
  return new File([...parts, new Uint8Array(2 * BLOCK)], `${name}.tar`);
}

const padding = (size) => new Uint8Array((BLOCK - (size % BLOCK)) % BLOCK);

function header(type, size) {
  const block = new Uint8Array(BLOCK);
  const put = (offset, text) => block.set(utf8(text), offset);
  const octal = (value, digits) => value.toString(8).padStart(digits, "0");
  put(0, "././@LongLink");
  put(100, octal(0o644, 7));
  put(124, octal(size, 11));
  put(148, " ".repeat(8)); // as the checksum counts its own field
  put(156, type);
  put(257, "ustar  ");
  const checksum = block.reduce((sum, byte) => sum + byte, 0);
  put(148, `${octal(checksum, 6)}\0`);
  return block;
}
