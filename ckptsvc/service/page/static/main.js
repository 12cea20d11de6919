// Shows the view that the URL names.

import { fill, h, hideTip } from "./dom.js";
import { current } from "./route.js";
import { refresh, session, signInForm } from "./session.js";
import { checkpointView } from "./views/checkpoint.js";
import { jobsView } from "./views/jobs.js";
import { runsView } from "./views/runs.js";
import { empty, failure, loading } from "./widgets.js";

const view = document.getElementById("view");
let leaving = new AbortController();

async function show() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const route = current();
  hideTip();
  document.getElementById("nav-runs").setAttribute("aria-current", route.section === "jobs" ? "false" : "page");
  document.getElementById("nav-jobs").setAttribute("aria-current", route.section === "jobs" ? "page" : "false");
  try {
    const isKnown = session.access || session.tokens;
    if (!isKnown) fill(view, loading("Connecting"));
    const admitted = isKnown ? session.access : await refresh({ quietly: true });
    if (signal.aborted) return;
    const content = admitted ? viewOf(route, signal) : signInForm();
    if (view.firstChild !== content) fill(view, content); // an unchanged view keeps its focus and scroll position
  } catch (error) {
    if (signal.aborted) return;
    fill(view, failure(error, show));
    addEventListener("reconnected", show, { signal });
  }
}

function viewOf(route, signal) {
  if (route.section === "c" && route.id) return checkpointView(route, signal);
  if (route.section === "jobs") return jobsView(signal);
  if (!route.section) return runsView(signal);
  return h("main.page", empty("There is no such page", h("a", { href: "#/" }, "Go to the runs")));
}

addEventListener("hashchange", show);
addEventListener("session-changed", show);
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, select, textarea")) return;
  event.preventDefault();
  search.select();
});
show();
