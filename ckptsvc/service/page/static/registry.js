// What the server holds: runs, their steps, and what is known of each step's health.

import { call, callAll } from "./api.js";

const HEALTH = {
  ok: ["opens", "plain"],
  intact: ["intact", "good"],
  faulty: ["faulty", "bad"],
  damaged: ["damaged", "bad"],
  incomplete: ["incomplete", "warn"],
  ambiguous: ["several models", "plain"],
};
const verifications = new Map();

/** The server opens each step for its health, which is slow the first time. `onProgress` gets the count so far. */
export async function loadRuns(signal, onProgress) {
  const runs = await callAll(["runs"], { signal });
  const total = runs.items.reduce((sum, run) => sum + run.checkpoints.length, 0);
  const onPage = (items) => onProgress?.(items.length, total);
  const steps = await callAll(["checkpoints"], { query: { page_size: 100 }, onPage, signal });
  return withSteps(runs.items, steps.items);
}

/** The run that holds the step, or that held it. Undefined if there is none. */
export async function loadRunOf(id, signal) {
  const runs = await call(["runs"], { query: { checkpoint: id }, signal });
  if (!runs.items.length) return undefined;
  const steps = await callAll(["checkpoints"], { query: { run: runs.items[0].id }, signal });
  return withSteps(runs.items, steps.items)[0];
}

function withSteps(runs, steps) {
  const byId = new Map(steps.map((step) => [step.id, step]));
  const stepsOf = (run) => run.checkpoints.flatMap((id) => byId.get(id) ?? []);
  return runs
    .map((run) => ({ ...run, steps: stepsOf(run).sort((a, b) => (a.step ?? -1) - (b.step ?? -1)) }))
    .filter((run) => run.steps.length);
}

/** Whether the step can be read, if need be with a key. */
export const opens = (step) => step.health === "ok" || step.health === "ambiguous";

/** Names what is read: the step's files as they are now, and the model in them. */
export const versionOf = (step, key) => [step.id, step.version, key].join(" ");

export const verificationOf = (step, key) => verifications.get(versionOf(step, key));

export function keepVerification(step, key, result) {
  if (result.verdict !== "skipped") verifications.set(versionOf(step, key), result);
}

/** [word, tone]. Until a step is verified, only its metadata and file sizes have been checked. */
export function healthOf(step, key) {
  const word = (step.health === "ok" && verificationOf(step, key)?.verdict) || step.health;
  return HEALTH[word] ?? [word, "warn"];
}

/** Whether tensors can be followed across the run. */
export const isSeries = (run) => run?.steps.filter((step) => step.step !== null).length > 1;

/** A series numbers a step by its folder's name, which may differ from the number that the checkpoint records. */
export function idInSeries(run, series, number) {
  const path = series.paths[series.steps.indexOf(number)];
  return run.steps.find((step) => step.path === path)?.id;
}
