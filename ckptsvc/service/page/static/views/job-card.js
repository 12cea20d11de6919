// One job: its options, its progress, its items a page at a time, and cancelling or deleting it.

import { call, url } from "../api.js";
import { fill, h } from "../dom.js";
import { downloadLink } from "../download.js";
import { bytes, counted, integer } from "../format.js";
import { OPTIONS, RUN_OPTIONS } from "../options.js";
import { link } from "../route.js";
import { session } from "../session.js";
import { badge, button, name, segmented, serverNotice, table } from "../widgets.js";
import { AIMS } from "./export-choices.js";

const TONES = { running: "busy", succeeded: "good", failed: "bad", cancelled: "warn" };
const ITEMS_ON_A_PAGE = 10;

export const isActive = ({ state }) => state === "queued" || state === "running";

export class JobCard {
  /** `onChanged` is awaited after the job was cancelled or deleted. */
  constructor(job, onChanged) {
    this.state = h("span", { role: "status" });
    this.progress = h("progress", { max: 1, "aria-label": "Progress" });
    this.amount = h("span.muted.number");
    this.gauge = h("div.gauge", this.progress, this.amount);
    this.items = new Items(job);
    const complaint = h("div", { role: "alert" });
    const request = (label, kind, segments, method) => {
      const control = button(
        label,
        async () => {
          control.disabled = true;
          fill(complaint);
          try {
            await call(segments, { method });
          } catch (error) {
            if (error.code !== "job_not_found") fill(complaint, serverNotice(error, "bad"));
          }
          await onChanged();
          control.disabled = false;
        },
        kind,
      );
      return control;
    };
    const keep = button("Keep", () => ((this.question.hidden = true), this.delete.focus()));
    this.warning = h("span");
    const answers = h(
      "div.actions",
      request("Delete the job and its output", "danger", ["jobs", job.id], "DELETE"),
      keep,
    );
    this.question = h("div.notice.bad.bar", { hidden: true }, this.warning, answers);
    this.delete = button("Delete", () => ((this.question.hidden = false), keep.focus()));
    this.cancel = request("Cancel", null, ["jobs", job.id, "cancel"], "POST");
    const title = h("a", { href: `#/jobs/${job.id}` }, AIMS[aimOf(job.options)].title);
    const about = `${counted(job.items.length, "step")} · ${new Date(job.created_at).toLocaleString()}`;
    const header = h(
      "header",
      h("div", h("h2", title), h("p.muted", about)),
      h("div.actions", this.state, this.cancel, this.delete),
    );
    this.node = h(
      "section.card.job",
      header,
      this.question,
      complaint,
      optionList(job.options),
      this.gauge,
      this.items.node,
    );
  }

  update(job) {
    const shares = job.items.map((item) => (isActive(item) ? item.bytes_done / (item.bytes_total || 1) : 1));
    this.progress.value = shares.reduce((sum, share) => sum + share, 0) / shares.length || 0;
    const finished =
      job.items.length > 1 &&
      `${integer(job.items.filter((item) => !isActive(item)).length)} of ${counted(job.items.length, "step")}`;
    this.amount.textContent =
      finished || (job.bytes_total ? `${bytes(job.bytes_done)} of ${bytes(job.bytes_total)}` : "waiting");
    this.gauge.hidden = !isActive(job);
    this.cancel.hidden = !isActive(job) || session.access !== "write";
    this.delete.hidden = isActive(job) || session.access !== "write";
    const files = job.items.flatMap((item) => item.files);
    this.warning.textContent = files.length
      ? `This removes ${counted(files.length, "file")}, ${bytes(sizeOf(files))}, from the server for good.`
      : "This removes the job's record. It has no files.";
    if (this.state.textContent !== job.state) fill(this.state, badge(job.state, TONES[job.state]));
    this.items.update(job);
    return this;
  }
}

const sizeOf = (files) => files.reduce((sum, { size }) => sum + size, 0);

function aimOf(options) {
  if (options.target) return "resume";
  if (options.last || options.average_with.length) return "average";
  return options.adapter ? "adapter" : options.merge_lora ? "merged" : options.optimizer ? "state" : "model";
}

/** The format and the type, and all that differ from their defaults. */
function optionList(options) {
  const isReshard = Boolean(options.target);
  const values = isReshard ? { ...options, to: options.target } : options;
  const always = isReshard ? ["to"] : ["to", "dtype"];
  const declared = isReshard ? { ...OPTIONS, ...RUN_OPTIONS } : OPTIONS;
  const changed = Object.keys(declared).filter(
    (key) => JSON.stringify(values[key]) !== JSON.stringify(declared[key].default),
  );
  const entry = (key) =>
    h(
      "li",
      h("span.muted", declared[key].label),
      " ",
      values[key] === true ? "yes" : name([values[key]].flat().join(", ")),
    );
  return h("ul.job-options", { "aria-label": "Options" }, [...new Set([...always, ...changed])].map(entry));
}

/** The newest step first. */
class Items {
  #page = 0;
  #onlyFailed = false;
  #rows = new Map(); // by checkpoint: [state, node], so that a row stays open while others change

  constructor(job) {
    this.list = h("ol.job-items");
    this.filter = h("div");
    this.place = h("span.muted.number");
    this.newer = button("Newer steps", () => this.#draw(this.#page - 1));
    this.older = button("Older steps", () => this.#draw(this.#page + 1));
    this.pager = h("nav.pager", { "aria-label": "Pages of steps" }, this.newer, this.place, this.older);
    this.node = h("div.stack", this.filter, this.list, this.pager);
    this.job = job;
  }

  update(job) {
    this.job = job;
    const failed = job.items.filter(({ state }) => state === "failed").length;
    if (failed !== this.failed && failed > 0 && job.items.length > ITEMS_ON_A_PAGE) {
      const kinds = [
        [false, `All ${integer(job.items.length)}`],
        [true, `${integer(failed)} failed`],
      ];
      fill(
        this.filter,
        segmented("Steps to show", kinds, this.#onlyFailed, (only) => ((this.#onlyFailed = only), this.#draw(0))),
      );
    }
    this.failed = failed;
    this.#draw(this.#page);
  }

  #draw(page) {
    const items = this.job.items.filter(({ state }) => !this.#onlyFailed || state === "failed").sort(newestFirst);
    const start = (this.#page = page) * ITEMS_ON_A_PAGE;
    const rows = items.slice(start, start + ITEMS_ON_A_PAGE).map((item) => {
      if (this.#rows.get(item.checkpoint)?.[0] !== item.state)
        this.#rows.set(item.checkpoint, [item.state, itemRow(this.job, item)]);
      return this.#rows.get(item.checkpoint)[1];
    });
    if (rows.length !== this.list.children.length || rows.some((row, at) => row !== this.list.children[at]))
      fill(this.list, rows);
    this.place.textContent = `${integer(start + 1)}–${integer(start + rows.length)} of ${integer(items.length)}`;
    this.newer.disabled = page === 0;
    this.older.disabled = start + rows.length >= items.length;
    this.pager.hidden = items.length <= ITEMS_ON_A_PAGE;
  }
}

const byName = new Intl.Collator("en", { numeric: true });
const newestFirst = (a, b) => byName.compare(b.name, a.name);

function itemRow(job, item) {
  const complaint = h("div", { role: "alert" });
  const onRefused = (error) => fill(complaint, error && serverNotice(error, "bad"));
  const download = (selector, path, ...children) =>
    downloadLink(selector, { href: url(["jobs", job.id, "items", item.checkpoint, ...path]), onRefused }, children);
  const columns = [
    ["File", (file) => download("a", ["files", file.name], name(file.name))],
    ["Size", ({ size }) => bytes(size), "number"],
  ];
  const [shown, folded] = job.items.length === 1 ? [item.warnings, []] : [[], item.warnings];
  const hasFiles = item.files.length > 0;
  const contents = [counted(item.files.length, "file"), folded.length && counted(folded.length, "warning")];
  return h(
    "li.stack",
    h(
      "div.bar",
      h("a", { href: link(item.checkpoint, "overview", { key: job.options.key }) }, name(item.name)),
      h(
        "div.actions",
        job.items.length > 1 && badge(item.state, TONES[item.state]),
        hasFiles && download("a.button", ["export.tar"], "Download", h("span.muted", bytes(sizeOf(item.files)))),
      ),
    ),
    complaint,
    item.problem && serverNotice(item.problem, "bad"),
    shown.map((text) => serverNotice(text)),
    hasFiles &&
      h(
        "details",
        h("summary", { class: folded.length > 0 && "warn" }, contents.filter(Boolean).join(", ")),
        h(
          "div.stack",
          folded.map((text) => serverNotice(text)),
          h("p.muted", "Written to ", name(item.output)),
          table(columns, item.files),
        ),
      ),
  );
}
