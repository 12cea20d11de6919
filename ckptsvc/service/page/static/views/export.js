// The export form: one aim, some steps and the declared options, for a download or for a job.

import { call } from "../api.js";
import { fill, h } from "../dom.js";
import { Loader } from "../loader.js";
import { card } from "../widgets.js";
import { AIMS, Choices } from "./export-choices.js";
import { OptionControls, stepControls } from "./export-controls.js";
import { ExportResult } from "./export-result.js";

export function exportView({ item, onRun, query, key, signal }) {
  return new Loader(signal).load([item.version, key], "Looking at what this step holds", async (signal) => {
    const offer =
      item.health === "ok" ? await call(["checkpoints", item.id, "aims"], { query: { key }, signal }) : unopened(item);
    return form(new Choices(item, offer, query, key), onRun, signal);
  });
}

/** For a step that opens only with one of the options. */
function unopened({ path, problem }) {
  const aims = [{ name: "model", options: {} }];
  if (problem.option !== "allow_missing")
    aims.push({ name: "state", options: { optimizer: true } }, { name: "resume", options: {} });
  return { aims, missing: null, warnings: [], source: path };
}

function form(choices, onRun, signal) {
  const steps = h("div");
  const controls = new OptionControls(choices, signal, () => result.show());
  const result = new ExportResult(choices, signal, (option) => controls.pointTo(option));
  const showSteps = () =>
    fill(
      steps,
      stepControls(choices, () => result.show()),
    );
  const aim = ({ name }) => {
    const onchange = () => {
      choices.chooseAim(name);
      controls.draw();
      result.show();
    };
    const input = h("input", { type: "radio", name: "aim", checked: name === choices.aim, onchange });
    return h("label.aim", input, h("strong", AIMS[name].title), h("span", AIMS[name].about));
  };
  controls.draw();
  result.show();
  onRun((run) => {
    if (signal.aborted || !choices.follow(run)) return;
    showSteps();
    result.show();
  });
  return [
    h("div.aims", { role: "radiogroup", "aria-label": "What to export" }, choices.offer.aims.map(aim)),
    h("div.export", card("Options", h("div.fields", steps, controls.node)), result.node),
  ];
}
