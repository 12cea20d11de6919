// Every run, and the files that are not listed. The view follows the server's folders while it is open.

import { callAll } from "../api.js";
import { fill, h } from "../dom.js";
import { bytes, counted, integer } from "../format.js";
import { Loader } from "../loader.js";
import { loadRuns } from "../registry.js";
import { button, empty, name, table } from "../widgets.js";
import { RunCard } from "./run-card.js";

const RUNS_AT_ONCE = 100;

export function runsView(signal) {
  document.title = "Runs · ckptsvc";
  const [loader, list] = [new Loader(signal), new RunList(signal)];
  const onProgress = (done, total) =>
    done < total && loader.progress(`Opened ${integer(done)} of ${counted(total, "step")}`);
  const get = async (signal) => ({
    runs: await loadRuns(signal, onProgress),
    leftOut: (await callAll(["left-out"], { signal })).items,
  });
  return h(
    "main.page",
    h("h1", "Runs"),
    loader.watch([], "Looking for runs", get, (found) => list.update(found)),
  );
}

class RunList {
  cards = new Map();
  limit = RUNS_AT_ONCE;
  totals = h("p.muted");
  search = h("input", {
    type: "search",
    placeholder: "Find a run",
    "aria-label": "Find a run",
    oninput: () => this.draw(),
  });
  bar = h("div.bar", this.totals, this.search);
  list = h("div.stack");
  more = button("Show more runs", () => this.draw((this.limit += RUNS_AT_ONCE)), "more");
  leftOut = h("details.card");
  node = h("div.stack", this.bar, this.list, this.more, this.leftOut);

  constructor(signal) {
    this.signal = signal;
  }

  update({ runs, leftOut }) {
    this.runs = runs;
    const steps = runs.flatMap((run) => run.steps);
    const size = steps.reduce((sum, step) => sum + (step.size ?? 0), 0);
    this.totals.textContent = [counted(runs.length, "run"), counted(steps.length, "step"), bytes(size)].join(" · ");
    this.bar.hidden = !runs.length;
    this.leftOut.hidden = !leftOut.length;
    fill(
      this.leftOut,
      h("summary", `Not listed: files in ${counted(leftOut.length, "folder")} that may hold a model`),
      h(
        "p.muted",
        "Their names are not ones that trainers give a model. To list one, put it in a folder of its own as model.safetensors or pytorch_model.bin.",
      ),
      table([["File", (file) => name(file.name)]], leftOut),
    );
    this.draw();
    return this.node;
  }

  draw() {
    const text = this.search.value.trim().toLowerCase();
    const found = this.runs.filter((run) => run.name.toLowerCase().includes(text));
    const nodes = found.slice(0, this.limit).map((run) => {
      if (!this.cards.has(run.id)) this.cards.set(run.id, new RunCard(this.signal));
      return this.cards.get(run.id).update(run);
    });
    this.more.hidden = found.length <= this.limit;
    const shown = this.list.children;
    if (nodes.length && nodes.length === shown.length && nodes.every((node, at) => node === shown[at])) return;
    const cure = "Steps appear here as soon as a trainer saves them under a folder that this server was given.";
    const nothing = this.runs.length ? empty("No run has that in its name") : empty("No checkpoints yet", cure);
    fill(this.list, nodes.length ? nodes : nothing);
  }
}
