// One run, with its steps and their health.

import { call } from "../api.js";
import { fill, h, keepsFocus } from "../dom.js";
import { bytes, compact, counted, escaped, formatName, meshText, stepLabel } from "../format.js";
import { Loader } from "../loader.js";
import { healthOf, keepVerification, versionOf } from "../registry.js";
import { link } from "../route.js";
import { button, name, notice, serverNotice } from "../widgets.js";
import { inPageWords } from "../wording.js";

const NEWEST_SHOWN = 12;

export class RunCard {
  showsAll = false;
  verified = null; // the last verification, and the steps as they were when it began

  constructor(signal, linkTo = (step) => link(step.id)) {
    this.linkTo = linkTo;
    this.outcome = new Loader(signal);
    this.title = h("div");
    this.steps = h("div.stack");
    this.verdict = h("div.stack");
    this.verifyButton = button("Verify all steps", () => this.verify());
    this.node = h("section.card.run", h("header", this.title, this.verifyButton), this.steps, this.outcome.node);
  }

  update(run) {
    if (JSON.stringify(run) !== JSON.stringify(this.run)) {
      this.run = run;
      this.draw();
    }
    return this.node;
  }

  draw() {
    const { steps } = this.run;
    const newest = steps.findLast((step) => step.health === "ok");
    const heading = h("h2", h("a", { href: this.linkTo(newest ?? steps.at(-1)) }, name(this.run.name)));
    fill(this.title, heading, newest && h("p.muted", settingsOf(newest).join(" · ")));
    this.verifyButton.title = `This reads ${bytes(steps.reduce((sum, step) => sum + (step.size ?? 0), 0))}.`;

    const earlier = this.showsAll ? [] : steps.slice(0, -NEWEST_SHOWN);
    const troubled = earlier.filter((step) => ["bad", "warn"].includes(healthOf(step)[1])).length;
    const label = `Show ${counted(earlier.length, "earlier step")}${troubled ? `, ${troubled} with a problem` : ""}`;
    const showAll = () => {
      this.showsAll = true;
      this.draw();
    };
    const tiles = steps.slice(earlier.length).map((step) => h("li", keepsFocus(step.id, this.tile(step))));
    fill(this.steps, earlier.length > 0 && h("div", button(label, showAll)), h("ol.steps", tiles));
    if (this.verified) fill(this.verdict, this.verdictOf(this.verified));
  }

  tile(step) {
    const [word, tone] = healthOf(step);
    return h(
      "a.step",
      { href: this.linkTo(step), class: tone, title: escaped(step.problem ? inPageWords(step.problem) : step.name) },
      h("strong", stepLabel(step)),
      h("span", h("i.dot"), word, step.size !== null && h("span.muted", ` · ${bytes(step.size)}`)),
    );
  }

  verify() {
    this.outcome.reload([], `Reading ${counted(this.run.steps.length, "step")}`, async (signal) => {
      const { id, steps } = this.run;
      const result = await call(["runs", id, "verify"], { signal });
      const byPath = new Map(steps.map((step) => [step.path, step]));
      for (const found of result.steps)
        if (byPath.has(found.path)) keepVerification(byPath.get(found.path), null, found);
      this.verified = { result, steps };
      this.draw();
      return this.verdict;
    });
  }

  verdictOf({ result, steps }) {
    const versions = (steps) => steps.map((step) => versionOf(step)).join();
    if (versions(steps) !== versions(this.run.steps)) {
      return notice("The run has changed since it was verified. Steps that changed are no longer marked.", "plain");
    }
    const last = steps.find((step) => step.path === result.last_intact);
    return [
      last && h("p.notice.good", "The last intact step is ", h("a", { href: this.linkTo(last) }, stepLabel(last)), "."),
      !result.last_intact && notice("No step was found intact.", "bad"),
      result.findings.map((finding) => serverNotice(finding, finding.severity === "fault" ? "bad" : "warn")),
    ];
  }
}

function settingsOf(item) {
  const mesh = meshText(item.mesh);
  return [
    `${compact(item.element_count)} parameter${item.element_count === 1 ? "" : "s"}`,
    formatName(item.format),
    item.stage !== null && `ZeRO stage ${item.stage}`,
    item.rank_count && `${counted(item.rank_count, "rank")}${mesh && ` (${mesh})`}`,
    item.precision,
  ].filter(Boolean);
}
