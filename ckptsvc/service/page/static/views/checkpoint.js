// The frame around one step: its run's steps, the parameter tree, and the tabs.

import { call } from "../api.js";
import { fill, h, keepsFocus } from "../dom.js";
import { escaped, stepLabel } from "../format.js";
import { healthOf, runOf } from "../registry.js";
import { current, link } from "../route.js";
import { empty, load, name } from "../widgets.js";
import { compareView } from "./compare.js";
import { exportView } from "./export.js";
import { overview } from "./overview.js";
import { parameterView } from "./parameter.js";
import { ParameterTree } from "./tree.js";

const VIEWS = new Map(Object.entries({ overview, parameter: parameterView, compare: compareView, export: exportView }));
const TABS = { overview: "Overview", compare: "Compare", export: "Download and convert" };
let frame = null;

export function checkpointView(route, signal) {
  if (frame?.id !== route.id || !frame.node.isConnected) frame = new Frame(route.id, frame);
  frame.show(route, signal);
  return frame.node;
}

class Frame {
  constructor(id, before) {
    before?.tree.close();
    this.id = id;
    this.tree = new ParameterTree(id, before?.tree);
    this.heading = h("div.heading");
    this.tabs = h("nav.tabs", { "aria-label": "Views of this step" });
    this.body = h("div.stack");
    this.main = h("main", h("div.masthead", this.heading, this.tabs), this.body);
    this.node = h("div.workspace", this.tree.node, this.main);
  }

  show(route, signal) {
    const tabs = { ...TABS, ...(route.view === "parameter" && { parameter: "Parameter" }) };
    const tab = ([view, label]) => {
      const here = view === route.view;
      const href = here ? location.hash : link(this.id, view, { q: route.query.q });
      return h("a", { href, "aria-current": here && "page" }, label);
    };
    keepsFocus("tabs", fill(this.tabs, Object.entries(tabs).map(tab)));
    this.tree.follow(route.view === "parameter" ? route.query.name : null, route.query.q ?? "");
    this.main.scrollTop = 0;
    load(this.body, signal, "Opening the step", async () => {
      const item = await call(["checkpoints", this.id], { signal });
      document.title = `${escaped(route.query.name ?? item.name)} · ckptsvc`;
      const run = runOf(this.id); // not awaited, because it lists every step
      const showHealth = async () => this.showHeading(item, await run.catch(() => null));
      if (!this.heading.firstChild) this.showHeading(item, null);
      showHealth();
      const view = item.health === "ok" ? VIEWS.get(route.view) : overview;
      return view ? view({ item, run, query: route.query, signal, showHealth }) : empty("There is no such view");
    });
  }

  showHeading(item, run) {
    const pill = (step) => {
      const [word, tone] = healthOf(step);
      // Read the URL again, so that the other step opens in the current view.
      const target = () => link(step.id, current().view, { ...current().query, with: null });
      const refresh = (event) => event.currentTarget.setAttribute("href", target());
      const label = `${stepLabel(step)}, ${word}`;
      const about = { title: label, "aria-label": label, "aria-current": step.id === item.id && "step" };
      const text = step.step === null ? stepLabel(step) : String(step.step);
      return h(
        "a.pill",
        { href: target(), class: tone, onpointerenter: refresh, onfocus: refresh, ...about },
        h("i.dot"),
        text,
      );
    };
    const pills = h("nav.pills", { "aria-label": "Steps of this run" }, run?.steps.length > 1 && run.steps.map(pill));
    const title =
      item.step === null ? name(item.name) : [name(run?.name ?? item.name), h("span.muted", stepLabel(item))];
    fill(this.heading, h("h1", title), keepsFocus("steps", pills));
    const here = pills.querySelector("[aria-current]");
    if (here) pills.scrollLeft = here.offsetLeft - pills.clientWidth / 2;
  }
}
