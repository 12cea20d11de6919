// Loading what has to read whole steps. A small read starts at once, and a large one waits for a click.

import { fill, h } from "./dom.js";
import { bytes, counted } from "./format.js";
import { Loader } from "./loader.js";
import { opens, versionOf } from "./registry.js";
import { button } from "./widgets.js";

const AUTOMATIC = { bytes: 200e6, tensors: 5000 };

export class LargeRead {
  #agreed = new Set();
  #shown = null;
  #newer = h("div");

  /** `offer` and `action` are the prompt and its button. `costOf(step)` gives the `size` and `tensor_count` to read. */
  constructor(signal, { offer, action, label, key, costOf = (step) => step }) {
    Object.assign(this, { offer, action, label, key, costOf });
    this.loader = new Loader(signal);
    this.node = h("div.stack", this.loader.node, this.#newer);
  }

  /** As `Loader.load`, with the steps and the choices as the key. Only steps that were not read before count. */
  load(steps, choices, make) {
    // A step that is being saved changes all the time, and is not read.
    const versions = new Map(steps.map((step) => [step.id, opens(step) ? versionOf(step, this.key) : step.health]));
    const key = [[...versions], choices];
    const unread = steps.filter((step) => opens(step) && !this.#agreed.has(versions.get(step.id)));
    const total = (name) => unread.reduce((sum, step) => sum + (this.costOf(step)[name] ?? 0), 0);
    const start = () => {
      for (const step of unread) this.#agreed.add(versions.get(step.id));
      this.#shown = { choices: JSON.stringify(choices), steps: steps.filter(opens) };
      fill(this.#newer);
      this.loader.load(key, this.label, make);
    };
    const prompt = (text) =>
      h(
        "div.offer",
        h("p.muted", `${text} This reads ${bytes(total("size"))}.`),
        button(this.action, start, "primary"),
      );
    const isUnchanged = (step) => !versions.has(step.id) || versions.get(step.id) === versionOf(step, this.key);

    if (total("size") <= AUTOMATIC.bytes && total("tensor_count") <= AUTOMATIC.tensors) start();
    else if (this.#shown?.choices === JSON.stringify(choices) && this.#shown.steps.every(isUnchanged)) {
      fill(this.#newer, prompt(`Not included: ${counted(unread.length, "new step")}.`));
    } else {
      this.#shown = null;
      fill(this.#newer);
      this.loader.show(null, prompt(this.offer));
    }
    return this.node;
  }
}
