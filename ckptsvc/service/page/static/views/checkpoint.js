// The frame around one step: its run's steps, its models, the parameter tree, and the tabs. It follows their changes.

import { call, callAll } from "../api.js";
import { fill, h, keepsFocus } from "../dom.js";
import { escaped, stepLabel } from "../format.js";
import { Loader, poll } from "../loader.js";
import { healthOf, loadRunOf, versionOf } from "../registry.js";
import { current, following, link, linkWithChoices } from "../route.js";
import { empty, failure, longName, notice } from "../widgets.js";
import { compareView } from "./compare.js";
import { exportView } from "./export.js";
import { overview, unopened } from "./overview.js";
import { parameterView } from "./parameter.js";
import { RunCard } from "./run-card.js";
import { ParameterTree } from "./tree.js";

const VIEWS = new Map(Object.entries({ overview, parameter: parameterView, compare: compareView, export: exportView }));
const TABS = { overview: "Overview", parameter: "Parameter", compare: "Compare", export: "Download and convert" };
let frame = null;

export function checkpointView(route, signal) {
  if (!frame?.node.isConnected) {
    frame?.tree.close();
    frame = new Frame();
  }
  frame.show(route, signal);
  return frame.node;
}

class Frame extends EventTarget {
  tree = new ParameterTree();
  title = h("h1");
  pills = h("nav.pills", { "aria-label": "Steps of this run" });
  tabs = h("nav.tabs", { "aria-label": "Views of this step" });
  models = h("div.models");
  body = h("div.stack");
  main = h("main", h("div.masthead", h("div.heading", this.title, this.pills), this.tabs, this.models), this.body);
  node = h("div.workspace", this.tree.node, this.main);
  item = null;
  run = null; // null until it is known, and undefined if there is none

  show(route, signal) {
    const { id, query } = route;
    if (id !== this.route?.id || query.key !== this.route.query.key) {
      this.item = this.modelsOf = null;
      this.tree.clear();
      this.models.inert = true; // its choices are those of the step before
      if (!this.run?.checkpoints.includes(id)) this.run = this.centered = null;
    }
    this.route = route;
    this.showHeading();
    this.showTabs();
    this.tree.follow(route.view === "parameter" ? query.name : null, query.q ?? "");
    for (const scrolled of [this.main, this.node.parentNode]) scrolled?.scrollTo(0, 0); // the outer one on a phone
    this.followRun(signal);
    const view = new Loader(signal);
    const open = (signal) => openStep(id, query.key, signal);
    new Loader(signal, this.body).watch([id, query.key], "Opening the step", open, ({ item, error }) => {
      this.item = item;
      this.showHeading();
      this.showModels(error?.code, signal);
      this.node.classList.toggle("without-tree", item?.health !== "ok");
      this.showTabs(!item);
      if (item?.health === "ok") this.tree.load(item, query.key);
      const key = item ? [versionOf(item, query.key), item.health] : error;
      return view.load(key, "Opening the step", (signal) =>
        item ? this.viewOf(item, signal) : this.absent(error, signal),
      );
    });
  }

  viewOf(item, signal) {
    const { view, query } = current();
    const onRun = (callback) => this.onRun(callback, signal);
    const make = isPossible(item, view) ? VIEWS.get(view) : unopened;
    const context = { item, query, key: query.key, signal, onRun, run: new Promise(onRun) };
    return make ? make({ ...context, showHealth: () => this.showHeading() }) : empty("There is no such view");
  }

  /** For a step that is gone, or that lacks the chosen model. */
  absent(error, signal) {
    if (error.code !== "checkpoint_not_found") return failure(error);
    const body = h("div.stack");
    const card = new RunCard(signal, (step) => linkWithChoices(step.id, this.route.view));
    const gone = notice("This step no longer exists. Its trainer may have pruned it. These steps of its run remain.");
    const unknown = empty(
      "There is no such step",
      "It may have been moved or deleted.",
      h("a", { href: "#/" }, "Go to the runs"),
    );
    this.onRun((run) => fill(body, run ? [gone, card.update(run)] : unknown), signal);
    return body;
  }

  /** Calls back with the run as soon as it is known, and again whenever it changes. */
  onRun(callback, signal) {
    if (this.run !== null) callback(this.run);
    this.addEventListener("run", () => callback(this.run), { signal });
  }

  async followRun(signal) {
    const update = async () => {
      const run = await loadRunOf(this.route.id, signal);
      if (signal.aborted || JSON.stringify(run) === JSON.stringify(this.run)) return;
      this.run = run;
      this.showHeading();
      this.dispatchEvent(new Event("run"));
    };
    if (!this.run) await update().catch(() => {}); // the poll tries again
    poll(signal, update);
  }

  showTabs(isAbsent = false) {
    const { id, view: shown, query } = this.route;
    const tab = ([view, label]) => {
      const target = () => (view === shown ? location.hash : linkWithChoices(id, view));
      return following(target, h("a", { "aria-current": view === shown && "page" }, label));
    };
    const isUseful = (view) => (view !== "parameter" || query.name || view === shown) && isPossible(this.item, view);
    const tabs = Object.entries(TABS).filter(([view]) => view === "overview" || isUseful(view));
    this.tabs.hidden = tabs.length < 2 || isAbsent;
    keepsFocus("tabs", fill(this.tabs, tabs.map(tab)));
  }

  showHeading() {
    const { id, view, query } = this.route;
    const steps = this.run?.steps.map((step) => (step.id === this.item?.id ? this.item : step)) ?? [];
    const item = this.item ?? steps.find((step) => step.id === id);
    const isNumbered = item && item.step !== null;
    const owner = isNumbered || !item ? (this.run ?? item) : item;
    fill(this.title, owner && longName(owner.name), isNumbered && h("span.muted", stepLabel(item)));
    document.title = `${escaped((view === "parameter" && query.name) || (item?.name ?? "Step"))} · ckptsvc`;

    const pill = (step) => {
      const [word, tone] = healthOf(step, query.key);
      const label = `${stepLabel(step)}, ${word}`;
      const about = { class: tone, title: label, "aria-label": label, "aria-current": step.id === id && "step" };
      const text = step.step === null ? stepLabel(step) : String(step.step);
      const target = () => link(step.id, current().view, { ...current().query, with: null, with_key: null });
      return following(target, h("a.pill", about, h("i.dot"), text));
    };
    const { scrollLeft } = this.pills;
    keepsFocus("steps", fill(this.pills, steps.length > 1 && steps.map(pill)));
    const here = this.centered !== id && this.pills.querySelector("[aria-current]");
    const centered = here && (here.nextSibling ? here.offsetLeft - this.pills.clientWidth / 2 : this.pills.scrollWidth);
    this.pills.scrollLeft = here ? centered : scrollLeft;
    if (here) this.centered = id;
  }

  async showModels(errorCode, signal) {
    const { id, query } = this.route;
    const { item } = this;
    const version = [id, item?.version, errorCode].join(" ");
    if (version === this.modelsOf) return;
    const models = await callAll(["checkpoints", id, "models"], { signal }).then(
      (answer) => answer.items,
      () => [], // the view tells what is wrong
    );
    if (signal.aborted || item !== this.item) return;
    this.modelsOf = version;
    this.models.inert = false;
    const key = query.key ?? item?.key ?? (item?.health === "ambiguous" ? null : "model");
    const chosen = models.find((model) => model.checkpoint === id && item && [key, null].includes(model.key));
    const onchange = ({ target }) => {
      const model = models[target.value];
      location.hash = linkWithChoices(model.checkpoint, this.route.view, { key: model.key, with_key: null });
    };
    const select = h(
      "select",
      { id: "model", onchange },
      !chosen && h("option", { selected: true, disabled: true }, "Choose one"),
      models.map((model, at) => h("option", { value: at, selected: model === chosen }, escaped(model.name))),
    );
    const isNeeded = models.length > 1 || (models.length > 0 && !chosen);
    fill(this.models, isNeeded && [h("label", { for: "model" }, "Model"), keepsFocus("model", select)]);
  }
}

/** A step that does not open may still be exported with an option, such as allow_missing. */
function isPossible(item, view) {
  return !item?.problem || (view === "export" && Boolean(item.problem.option) && item.health !== "ambiguous");
}

async function openStep(id, key, signal) {
  try {
    return { item: await call(["checkpoints", id], { query: { key }, signal }) };
  } catch (error) {
    if (error.status !== 404) throw error;
    return { item: null, error: { code: error.code, detail: error.message } };
  }
}
