// Finds a model in its folder, and the files that go with it. `schemas/model_folders.py` has the same rule.

import { listed } from "../../core/format.js";

const USUAL_NAMES = ["model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx"];
const ENCODER = "encoder_model.onnx"; // beside it, a decoder is only half of a model
const LARGEST_SEARCHED = 2 ** 27; // a model whose weights are in other files is small

// By the part that each is uploaded as, as in `schemas/companions.py`.
export const COMPANIONS = {
  tokenizer: "tokenizer.json",
  config: "config.json",
  preprocessor_config: "preprocessor_config.json",
  tokenizer_config: "tokenizer_config.json",
  special_tokens_map: "special_tokens_map.json",
  chat_template: "chat_template.jinja",
  tool_template: "additional_chat_templates/tool_use.jinja",
  generation_config: "generation_config.json",
  genai_config: "genai_config.json",
  pooling_config: "1_Pooling/config.json",
  sentence_bert_config: "sentence_bert_config.json",
  modules: "modules.json",
  vocabulary: "vocab.json",
};
const WITHOUT_A_TOKENIZER = ["config", "preprocessor_config", "vocabulary"];

const isOnnx = (path) => /\.onnx$/i.test(path);
const folderOf = (path) => path.slice(0, path.lastIndexOf("/") + 1);
const foldersOf = (path) => (path.includes("/") ? [folderOf(path), ...foldersOf(folderOf(path).slice(0, -1))] : [""]);

/** Whether these [path, file] are a model's folder. One of images may hold a model too, but not its configs. */
export function isModelFolder(members) {
  const has = (pattern) => members.some(([path]) => pattern.test(path));
  return has(/\.onnx$/i) && (has(/\/(tokenizer|config|genai_config)\.json$/) || !has(/\.(jpe?g|png|bmp|webp|tiff?)$/i));
}

/** The model among [path, file], and its companions as [part, file]. Throws if no file is clearly the model. */
export async function modelIn(members) {
  const files = new Map(members);
  const path = mainModel([...files.keys()].filter(isOnnx));
  const nearest = (name) =>
    foldersOf(path)
      .map((folder) => files.get(folder + name))
      .find(Boolean);
  const parts = nearest(COMPANIONS.tokenizer) ? Object.keys(COMPANIONS) : WITHOUT_A_TOKENIZER;
  const companions = parts.map((part) => [part, nearest(COMPANIONS[part])]).filter(([, file]) => file);
  const model = files.get(path);
  const beside = members.filter(([other]) => other.startsWith(folderOf(path)) && !isOnnx(other));
  const weights = await dataFilesOf(model, beside);
  return { model, companions: [...companions, ...weights.map((file) => ["external_data", file])] };
}

function mainModel(paths) {
  if (!paths.length) throw new Error("It holds no .onnx file. Export a PyTorch or Keras checkpoint to ONNX first.");
  if (paths.length === 1) return paths[0];
  const top = foldersOf(paths[0]).find((folder) => paths.every((path) => path.startsWith(folder)));
  const folders = [top, `${top}onnx/`].filter((folder) => !paths.includes(folder + ENCODER));
  const usual = USUAL_NAMES.flatMap((name) => folders.map((folder) => folder + name));
  const found = usual.find((path) => paths.includes(path));
  if (!found) throw new Error(`None of its models is clearly the main one: ${listed(paths)}. Drop the files of one.`);
  return found;
}

/** The files that the model names. A large one is not searched, and gets those whose names begin with its own. */
async function dataFilesOf(model, members) {
  const files = members.map(([, file]) => file);
  if (model.size > LARGEST_SEARCHED) return files.filter(({ name }) => name.startsWith(model.name));
  const content = await model.text();
  // In protobuf, a string follows its length. A name in a subfolder follows a slash.
  const isNamed = ({ name }) => [String.fromCharCode(name.length), "/"].some((lead) => content.includes(lead + name));
  return content.includes("\x08location") ? files.filter(isNamed) : [];
}
