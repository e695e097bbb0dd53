// Packs folders as a tar file. It only refers to their files, so the browser reads each as it is uploaded.

const BLOCK = 512;
const utf8 = (text) => new TextEncoder().encode(text);
const isHidden = (name) => name.startsWith("."); // .git alone may outweigh the images

/** One archive of dropped entries, of which at least one is a folder. */
export async function packDropped(entries) {
  const { name } = entries.find(({ isDirectory }) => isDirectory);
  const members = await Promise.all(entries.map((entry) => membersOf(entry, entry.name)));
  return tar(name, members.flat());
}

/** One archive of the files that a browser lists for a chosen folder. */
export function packChosen(files) {
  const members = files.map((file) => [file.webkitRelativePath, file]);
  const [name] = members[0][0].split("/");
  return tar(
    name,
    members.filter(([path]) => !path.split("/").slice(1).some(isHidden)),
  );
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

// The members are sorted, and have no times, so the same folder gives the same bytes.
function tar(name, members) {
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
