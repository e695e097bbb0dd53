// How clips reach the model: its sample rate, and for a streaming model the step from frame to frame.

import { el } from "../../core/dom.js";
import { field } from "../../parts/controls.js";
import { hasAudio } from "../../parts/dataset-tables.js";
import { card } from "../../parts/frames.js";
import { controlsFor, numberIn } from "./binding.js";

/** The card shows only for a model and a dataset of audio. */
export function audioCard(draft) {
  const { valued, follow } = controlsFor(draft);
  const entries = () => Object.entries(draft.spec.preprocess ?? {});
  const ofAudio = () => entries().filter(([, settings]) => settings?.kind === "audio");

  /** The spec's `preprocess`, with this value for each column of audio. */
  function changed(name, value) {
    const earlier = ofAudio().length ? ofAudio() : [["*", { kind: "audio" }]];
    const now = earlier.map(([column, settings]) => [column, { ...settings, [name]: value }]);
    return { preprocess: Object.fromEntries([...entries(), ...now]) };
  }

  function numberField(label, name, placeholder) {
    const input = el("input", { placeholder, inputMode: "numeric" });
    const read = () => ofAudio()[0]?.[1][name] ?? "";
    return field(
      label,
      valued(input, read, (text) => changed(name, numberIn(text))),
    );
  }

  const element = card(
    "Audio",
    el(
      "div.fields.roomy",
      numberField("Sample rate in Hz", "rate", "the model's own"),
      numberField("Samples from frame to frame", "frame_step", "only if it streams"),
    ),
  );
  follow(() => (element.hidden = !(draft.model && draft.dataset && hasAudio(draft.dataset))));
  return element;
}
