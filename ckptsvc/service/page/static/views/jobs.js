// All jobs, a page at a time, or the one that the URL names: #/jobs/ID. Both are kept current by polling.

import { call } from "../api.js";
import { fill, h } from "../dom.js";
import { Loader, POLL_MILLISECONDS, poll } from "../loader.js";
import { current } from "../route.js";
import { button, empty, serverNotice } from "../widgets.js";
import { isActive, JobCard } from "./job-card.js";

const BUSY_MILLISECONDS = 500;
const JOBS_ON_A_PAGE = 10;

export function jobsView(signal) {
  document.title = "Jobs · ckptsvc";
  const { id } = current();
  const loader = new Loader(signal);
  const tokens = [""]; // of the pages up to the one shown
  const show = () =>
    loader.reload([id, tokens.at(-1)], "Listing the jobs", (signal) =>
      id ? oneJob(id, signal) : pageOfJobs(tokens, show, signal),
    );
  show();
  const heading = h("div.bar", h("h1", id ? "Job" : "Jobs"), id && h("a", { href: "#/jobs" }, "All jobs"));
  return h("main.page", heading, loader.node);
}

function oneJob(id, signal) {
  const fetchJobs = async (signal) => {
    try {
      return { items: [await call(["jobs", id], { signal })] };
    } catch (error) {
      if (error.code === "job_not_found") return { items: [] };
      throw error;
    }
  };
  return liveList(
    fetchJobs,
    signal,
    ({ items }) => !items.length && empty("This job does not exist", "It may have been deleted."),
  );
}

function pageOfJobs(tokens, show, signal) {
  const query = { page_size: JOBS_ON_A_PAGE, page_token: tokens.at(-1) };
  let next = "";
  const newer = button("Newer", () => (tokens.pop(), show()));
  const older = button("Older", () => (tokens.push(next), show()));
  const pager = h(
    "nav.pager",
    { "aria-label": "Pages of jobs" },
    newer,
    h("span.muted", `Page ${tokens.length}`),
    older,
  );
  const none =
    tokens.length > 1
      ? empty("No older jobs")
      : empty("No jobs yet", "Open a step and choose “Download and convert” to start one.");
  const footer = h("div", none, pager);
  return liveList(
    (signal) => call(["jobs"], { query, signal }),
    signal,
    ({ items, next_page_token }) => {
      next = next_page_token;
      none.hidden = items.length > 0;
      newer.disabled = tokens.length === 1;
      older.disabled = !next;
      pager.hidden = newer.disabled && older.disabled;
      return footer;
    },
  );
}

/** `footerOf` gives what follows the cards, for each answer of `fetchJobs`. */
async function liveList(fetchJobs, signal, footerOf) {
  const [complaint, list, footer] = [h("div", { role: "alert" }), h("div.stack"), h("div")];
  let cards = new Map();
  let asking = new AbortController();
  const refresh = async () => {
    asking.abort(); // an answer from before a job was cancelled or deleted must not bring it back
    const { signal: own } = (asking = new AbortController());
    const page = await fetchJobs(AbortSignal.any([signal, own]));
    own.throwIfAborted();
    cards = new Map(
      page.items.map((job) => [job.id, (cards.get(job.id) ?? new JobCard(job, refreshOrSayWhy)).update(job)]),
    );
    setChildren(
      list,
      [...cards.values()].map(({ node }) => node),
    );
    setChildren(footer, [footerOf(page)].filter(Boolean));
    fill(complaint);
    return page.items.some(isActive) ? BUSY_MILLISECONDS : POLL_MILLISECONDS;
  };
  const refreshOrSayWhy = () =>
    refresh().catch((error) => {
      if (error.name !== "AbortError") fill(complaint, serverNotice(error, "bad"));
      return POLL_MILLISECONDS;
    });
  poll(signal, refreshOrSayWhy, await refresh());
  return h("div.jobs", complaint, list, footer);
}

/** Only if they differ, so that a button keeps the focus. */
function setChildren(parent, nodes) {
  if (nodes.length !== parent.children.length || nodes.some((node, at) => node !== parent.children[at]))
    fill(parent, nodes);
}
