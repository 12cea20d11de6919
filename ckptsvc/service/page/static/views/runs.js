// Every run, with its steps and their health.

import { call } from "../api.js";
import { fill, h } from "../dom.js";
import { bytes, compact, counted, escaped, integer, stepLabel } from "../format.js";
import { healthOf, loadRuns, verifications } from "../registry.js";
import { link } from "../route.js";
import { button, empty, load, loading, name, notice, paginated } from "../widgets.js";

export function runsView(signal) {
  document.title = "Runs · ckptsvc";
  const list = async () => {
    const onProgress = (done, total) =>
      done < total && fill(body, loading(`Opened ${integer(done)} of ${counted(total, "step")}`));
    const runs = await loadRuns({ fresh: true, onProgress });
    if (!runs.length) {
      const cure = "Steps appear here as soon as a trainer saves them under a folder that this server was given.";
      return empty(
        "No checkpoints yet",
        cure,
        button("Look again", () => load(body, signal, "Looking for runs", list)),
      );
    }
    const cards = h("div.stack");
    const show = (text) => {
      const found = runs.filter((run) => run.name.toLowerCase().includes(text.trim().toLowerCase()));
      const stack = h("div.stack");
      const more = paginated(stack, found, (run) => runCard(run, signal));
      fill(cards, found.length ? [stack, more] : empty("No run has that in its name"));
    };
    show("");
    const steps = runs.flatMap((run) => run.steps);
    const size = steps.reduce((sum, step) => sum + (step.size ?? 0), 0);
    const oninput = (event) => show(event.target.value);
    const search = h("input", { type: "search", placeholder: "Find a run", "aria-label": "Find a run", oninput });
    const totals = [counted(runs.length, "run"), counted(steps.length, "step"), bytes(size)].join(" · ");
    return [h("div.bar", h("p.muted", totals), search), cards];
  };
  const body = h("div.stack");
  return h("main.page", h("h1", "Runs"), load(body, signal, "Looking for runs", list));
}

function settingsOf(item) {
  const stage = item.stage !== null && `ZeRO stage ${item.stage}`;
  return [item.format, stage, item.world_size && counted(item.world_size, "rank"), item.precision].filter(Boolean);
}

function runCard(run, signal) {
  const newest = run.steps.findLast((step) => step.health === "ok");
  const about = newest && [`${compact(newest.element_count)} parameters`, ...settingsOf(newest)].join(" · ");
  const steps = h("ol.steps");
  const outcome = h("div");
  const showSteps = () =>
    fill(
      steps,
      run.steps.map((step) => h("li", stepTile(step))),
    );
  const verify = async () => {
    const result = await call(["runs", run.id, "verify"], { signal });
    const at = (path) => run.steps.find((step) => step.path === path);
    for (const step of result.steps) if (at(step.path)) verifications.set(at(step.path).id, step);
    showSteps();
    const last = at(result.last_intact);
    return [
      last
        ? h("p.notice.good", "The last intact step is ", h("a", { href: link(last.id) }, stepLabel(last)), ".")
        : notice(result.last_intact ? `The last intact step is ${result.last_intact}.` : "No step is intact.", "bad"),
      result.findings.map((finding) => notice(finding.message, finding.severity === "fault" ? "bad" : "warn")),
    ];
  };
  showSteps();
  return h(
    "section.card.run",
    h(
      "header",
      h("div", h("h2", h("a", { href: link((newest ?? run.steps.at(-1)).id) }, name(run.name))), h("p.muted", about)),
      button("Verify all steps", () => load(outcome, signal, `Reading ${counted(run.steps.length, "step")}`, verify)),
    ),
    steps,
    outcome,
  );
}

function stepTile(step) {
  const [word, tone] = healthOf(step);
  return h(
    "a.step",
    { href: link(step.id), class: tone, title: escaped(step.problem?.detail ?? step.name) },
    h("strong", stepLabel(step)),
    h("span", h("i.dot"), word, step.size !== null && h("span.muted", ` · ${bytes(step.size)}`)),
  );
}
