// Conversion jobs, kept current by polling.

import { call, url } from "../api.js";
import { fill, h } from "../dom.js";
import { bytes, counted } from "../format.js";
import { link } from "../route.js";
import { session } from "../session.js";
import { badge, button, empty, failure, loading, name, notice } from "../widgets.js";

const TONES = { running: "busy", succeeded: "good", failed: "bad", cancelled: "warn" };
const [BUSY_MILLISECONDS, IDLE_MILLISECONDS] = [500, 3000];
const JOBS = 50;
const ITEMS = 20;
const isActive = (job) => job.state === "queued" || job.state === "running";

export function jobsView(signal) {
  document.title = "Jobs · ckptsvc";
  const message = h("div", loading("Listing the jobs"));
  const list = h("div.stack");
  const cards = new Map();
  const poll = async () => {
    let pause = IDLE_MILLISECONDS;
    try {
      const { items: jobs, next_page_token } = await call(["jobs"], { query: { page_size: JOBS }, signal });
      for (const job of jobs) cards.set(job.id, (cards.get(job.id) ?? new JobCard(job)).update(job));
      const nodes = jobs.map((job) => cards.get(job.id).node);
      // Update it only if needed, so that a button keeps the focus.
      if (nodes.length !== list.children.length || nodes.some((node, at) => node !== list.children[at]))
        fill(list, nodes);
      const none = empty("No jobs yet", "Open a step and choose Download and convert to start one.");
      fill(message, !jobs.length && none, next_page_token && h("p.muted", `These are the newest ${jobs.length}.`));
      if (jobs.some(isActive)) pause = BUSY_MILLISECONDS;
    } catch (error) {
      fill(message, failure(error));
    }
    if (!signal.aborted) setTimeout(poll, pause);
  };
  poll();
  return h("main.page", h("h1", "Jobs"), message, list);
}

class JobCard {
  constructor(job) {
    this.state = h("span", { role: "status" });
    this.progress = h("progress", { max: 1, "aria-label": "Progress" });
    this.amount = h("span.muted.number");
    this.complaint = h("div", { role: "alert" });
    this.items = h("div.stack");
    this.cancel = button("Cancel", () => this.requestCancel(job.id));
    const title = job.items.length === 1 ? name(job.items[0].name) : counted(job.items.length, "checkpoint");
    const options = Object.entries(job.options)
      .filter(([, value]) => value === true)
      .map(([key]) => key.replaceAll("_", " "));
    const about = [new Date(job.created_at).toLocaleString(), job.options.dtype, ...options]
      .filter(Boolean)
      .join(" · ");
    this.gauge = h("div.gauge", this.progress, this.amount);
    const header = h(
      "header",
      h("div", h("h2", title), h("p.muted", about)),
      h("div.actions", this.state, this.cancel),
    );
    this.node = h("section.card.job", header, this.gauge, this.complaint, this.items);
  }

  async requestCancel(id) {
    this.cancel.disabled = true;
    try {
      this.update(await call(["jobs", id, "cancel"], { method: "POST" }));
    } catch (error) {
      fill(this.complaint, notice(error.message, "bad"));
      this.cancel.disabled = false;
    }
  }

  update(job) {
    const shares = job.items.map((item) => (isActive(item) ? item.bytes_done / (item.bytes_total || 1) : 1));
    this.progress.value = shares.reduce((sum, share) => sum + share, 0) / shares.length || 0;
    this.amount.textContent = job.bytes_total ? `${bytes(job.bytes_done)} of ${bytes(job.bytes_total)}` : "waiting";
    this.gauge.hidden = !isActive(job);
    this.cancel.hidden = !isActive(job) || session.access !== "write";
    const states = [job.state, ...job.items.map((item) => item.state)].join();
    if (states === this.states) return this;
    this.states = states;
    fill(this.state, badge(job.state, TONES[job.state]));
    const shown = job.items.toSorted((a, b) => Boolean(b.problem) - Boolean(a.problem)).slice(0, ITEMS);
    const rest = job.items.length - shown.length;
    fill(
      this.items,
      shown.map((item) => itemRow(job, item)),
      rest > 0 && h("p.muted", `and ${rest} more`),
    );
    return this;
  }
}

function itemRow(job, item) {
  const file = ({ name: file, size }) => {
    const href = url(["jobs", job.id, "items", item.checkpoint, "files", file]);
    return h("a.button", { href, download: true }, name(file), h("span.muted", bytes(size)));
  };
  return [
    job.items.length > 1 &&
      h("div.bar", h("a", { href: link(item.checkpoint) }, name(item.name)), badge(item.state, TONES[item.state])),
    item.problem && notice(item.problem.detail, "bad"),
    item.warnings.map((text) => notice(text)),
    item.state === "succeeded" && [
      h("p.muted", "Written to ", name(item.output)),
      h("div.actions", item.files.map(file)),
    ],
  ];
}
