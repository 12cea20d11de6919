// Choosing what a step is compared with: another step, or another model of the same step.

import { call, callAll } from "../api.js";
import { fill, h, keepsFocus } from "../dom.js";
import { escaped, stepLabel } from "../format.js";
import { LargeRead } from "../large-read.js";
import { Loader } from "../loader.js";
import { loadRuns, opens, versionOf } from "../registry.js";
import { linkWithChoices, remember } from "../route.js";
import { empty, failure, segmented } from "../widgets.js";
import { diffReport } from "./diff-report.js";

export async function compareView({ item, key, run: pending, onRun, query, signal }) {
  let [run, { items: models }] = await Promise.all([pending, callAll(["checkpoints", item.id, "models"], { signal })]);
  signal.throwIfAborted();
  const others = (run) => run?.steps.filter((step) => opens(step) && step.id !== item.id) ?? [];
  const before = others(run).findLast((step) => step.step < item.step) ?? others(run)[0];
  const other = query.with
    ? { with: query.with, with_key: query.with_key }
    : before && { with: before.id, with_key: key };
  if (other) remember(other); // so that a shared link still compares the same steps later
  const state = item.states.includes(query.state) ? query.state : "weight";
  const go = (changes) => (location.hash = linkWithChoices(item.id, "compare", changes));

  let runs = [];
  const picker = h("select", { id: "other", onchange: ({ target }) => go(target.selectedOptions[0].choice) });
  const option = (label, id, key) => {
    const selected = id === other?.with && (key || null) === (other.with_key || null);
    return Object.assign(h("option", { selected }, label), { choice: { with: id, with_key: key } });
  };
  const group = (label, options) => options.length > 0 && h("optgroup", { label: escaped(label) }, options);
  const isShown = (model) => model.checkpoint === item.id && [null, item.key ?? "model"].includes(model.key);
  const drawPicker = () => {
    const ofStep = models.filter((model) => !isShown(model));
    const foreign = (owner) => (step) => option(`${stepLabel(step)} of ${escaped(owner.name)}`, step.id);
    fill(
      picker,
      run &&
        group(
          run.name,
          others(run).map((step) => option(stepLabel(step), step.id, key)),
        ),
      group(
        "This step",
        ofStep.map((model) => option(escaped(model.name), model.checkpoint, model.key)),
      ),
      runs.filter(({ id }) => id !== run?.id).map((owner) => group(owner.name, others(owner).map(foreign(owner)))),
    );
    if (!picker.querySelector("[selected]"))
      picker.prepend(h("option", { selected: true, disabled: true }, "Choose a step"));
  };
  onRun((changed) => drawPicker((run = changed)));
  // Not awaited, because it opens every step on the server.
  loadRuns(signal).then(
    (all) => drawPicker((runs = all)),
    () => {},
  );

  const states = segmented("State", ["weight", ...item.states], state, (state) => go({ state }));
  const choice = h("div.actions", h("label", { for: "other" }, "Changes since"), keepsFocus("other", picker));
  return [
    h("div.bar", choice, item.states.length > 0 && keepsFocus("state", states)),
    other ? comparison(item, key, other, state, signal) : empty("Choose a step to compare with"),
  ];
}

function comparison(item, key, other, state, signal) {
  const read = new LargeRead(signal, {
    offer: "Compare the two, tensor by tensor.",
    action: "Compare",
    label: "Reading both steps",
    costOf: (step) => ({ size: Math.min(step.size, 4 * step.element_count), tensor_count: step.tensor_count / 2 }),
  });
  const open = (signal) =>
    call(["checkpoints", other.with], { query: { key: other.with_key }, signal }).catch((error) =>
      error.code === "checkpoint_not_found" ? null : Promise.reject(error),
    );
  return new Loader(signal).watch([other], "Opening the other step", open, (found) => {
    if (!found) return empty("The other step no longer exists", "Its trainer may have pruned it. Choose another.");
    if (found.problem) return failure(found.problem);
    return read.load([found, item], [state, versionOf(found)], async (signal) => {
      const query = { states: state, key_a: other.with_key, key_b: key };
      return diffReport(item, await callAll(["checkpoints", found.id, "diff", item.id], { query, signal }));
    });
  });
}
