// What the server holds: runs, their steps, and what is known of each step's health.

import { callAll } from "./api.js";

const HEALTH = {
  ok: ["opens", "plain"],
  intact: ["intact", "good"],
  faulty: ["faulty", "bad"],
  damaged: ["damaged", "bad"],
  incomplete: ["incomplete", "warn"],
  skipped: ["deleted", "plain"],
};
const FRESH_MILLISECONDS = 10_000;

/** By checkpoint id, the verifications that this page has asked for. */
export const verifications = new Map();
let listed = { at: -Infinity };

/** The server opens each step for its health, which is slow the first time. `onProgress` gets the count so far. */
export function loadRuns({ fresh = false, onProgress } = {}) {
  if (fresh || performance.now() - listed.at > FRESH_MILLISECONDS) {
    const request = (listed = { at: Infinity, runs: fetchRuns(onProgress) });
    request.runs.then(
      () => (request.at = performance.now()),
      () => (request.at = -Infinity),
    );
  }
  return listed.runs;
}

async function fetchRuns(onProgress) {
  const runs = await callAll(["runs"]);
  const total = runs.items.reduce((sum, run) => sum + run.checkpoints.length, 0);
  const onPage = (items) => onProgress?.(items.length, total);
  const checkpoints = await callAll(["checkpoints"], { query: { page_size: 100 }, onPage });
  const byId = new Map(checkpoints.items.map((item) => [item.id, item]));
  const stepsOf = (run) => run.checkpoints.flatMap((id) => byId.get(id) ?? []);
  return runs.items
    .map((run) => ({ ...run, steps: stepsOf(run).sort((a, b) => (a.step ?? -1) - (b.step ?? -1)) }))
    .filter((run) => run.steps.length);
}

export async function runOf(id) {
  const find = (runs) => runs.find((run) => run.checkpoints.includes(id));
  return find(await loadRuns()) ?? find(await loadRuns({ fresh: true }));
}

/** [word, tone]. Until a step is verified, only its metadata and file sizes have been checked. */
export function healthOf(item) {
  const verdict = item.health === "ok" ? verifications.get(item.id)?.verdict : null;
  return HEALTH[verdict ?? item.health] ?? [verdict ?? item.health, "warn"];
}
