// A job with no name is called after its files, here and on the command line.

const stem = ({ name }) => [...name.replace(/\.\w+(?=( and \d+ more)?$)/, "")].slice(0, 90).join("");

export const defaultName = (model, dataset) => (model && dataset ? `${stem(model)} on ${stem(dataset)}` : "");

/** Whether `name` only tells the files. One that has been deleted is null, and may have had any name. */
export function couldBeDefault(name, model, dataset) {
  const spellings = (file) => (file ? [stem(file), file.id] : [""]); // the command line may be given ids
  const tellsModel = spellings(model).some((text) => (text ? name.startsWith(`${text} on `) : name.includes(" on ")));
  return tellsModel && spellings(dataset).some((text) => !text || name.endsWith(` on ${text}`));
}
