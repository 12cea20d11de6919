// One parameter: where it is stored, its statistics, and its norm over the run.

import { call, url } from "../api.js";
import { fragmentMap, TensorFiles } from "../charts/fragments.js";
import { heatMap } from "../charts/heatmap.js";
import { histogram } from "../charts/histogram.js";
import { stateColor } from "../charts/palette.js";
import { trend } from "../charts/trend.js";
import { fill, h } from "../dom.js";
import { escaped, figure, integer, percent, shape } from "../format.js";
import { parameterLink, remember } from "../route.js";
import { badge, card, corruption, empty, facts, load, name, segmented, table } from "../widgets.js";

export async function parameterView({ item, run, query, signal }) {
  if (!query.name) return empty("Choose a parameter", "The tree lists them, and / finds one.");
  const path = ["checkpoints", item.id, "parameters", query.name];
  const detail = await call(path, { signal });
  const byState = h("div.stack");
  const history = h("div");
  let series = null;
  let showing = new AbortController();
  const show = (state) => {
    showing.abort();
    const until = AbortSignal.any([signal, (showing = new AbortController()).signal]);
    const holders = new TensorFiles(detail.fragments[state], detail.shape);
    const heat = load(h("div.fit"), until, "Reading the tensor", async () => {
      const grid = await call([...path, "heatmap"], { query: { state }, signal: until });
      return grid.cells.length ? heatMap(grid, holders) : empty("This tensor has no elements");
    });
    const map = holders.list.length ? fragmentMap(holders, item.world_size) : empty("This tensor has no elements");
    fill(byState, h("div.pair", card("Fragments across the ranks", map), card("Heat map", heat)));
    fill(fragments, h("summary", "Where each fragment lies"), fragmentTable(detail.fragments[state]));
    load(history, until, "Reading the other steps", async () => {
      series ??= await seriesOf(await run, detail.name, signal);
      return normOverSteps(series, await run, item, detail.name, state);
    });
  };
  const fragments = h("details.card");
  const state = detail.states.includes(query.state) ? query.state : "weight";
  const choose = (state) => {
    remember({ state });
    show(state);
  };
  show(state);
  const distributions = load(h("div.stack"), signal, "Reading the weight and its states", async () => {
    const stats = await call([...path, "stats"], { signal });
    return [corruption(stats), h("div.states", stats.items.map(stateCard))];
  });
  const download = h("a.button", { href: url([...path, "state"]), download: true }, "Download");
  const chooser = detail.states.length > 1 && segmented("State", detail.states, state, choose);
  return [
    h("div.bar", title(item, detail), h("div.actions", chooser, download)),
    byState,
    distributions,
    card("Norm across the run", history),
    fragments,
  ];
}

function title(item, detail) {
  const { lr } = detail.hyperparameters;
  const tie = detail.tied_to && h("a", { href: parameterLink(item.id, detail.tied_to) }, name(detail.tied_to));
  return h(
    "div",
    h("h2.title", name(detail.name)),
    h(
      "p.badges",
      badge(shape(detail.shape)),
      badge(detail.dtype),
      detail.kind !== "unknown" && badge(detail.kind),
      typeof lr === "number" && badge(`lr ${figure(lr)}`),
      tie && badge(["tied to ", tie]),
    ),
  );
}

function stateCard(row) {
  const nonFinite = [
    [row.nan_count, "NaN"],
    [row.inf_count, "infinite"],
  ].filter(([count]) => count);
  const heading = [h("i.swatch", { style: { background: stateColor(row.state) } }), name(row.state)];
  const figures = facts([
    ["min", figure(row.min)],
    ["mean", figure(row.mean)],
    ["max", figure(row.max)],
    ["std", figure(row.std)],
    ["norm", figure(row.norm)],
    ["zeros", percent(row.zero_share)],
  ]);
  return card(
    heading,
    [row.histogram ? histogram(row.histogram, row.state) : empty("No finite values"), figures],
    nonFinite.map(([count, what]) => badge(`${integer(count)} ${what}`, "bad")),
    row.update_ratio !== null &&
      h(
        "span.badge",
        { title: "The norm of Adam's next update, over the weight's" },
        `update ${figure(row.update_ratio, 2)}`,
      ),
  );
}

async function seriesOf(run, parameter, signal) {
  if (!run || run.steps.filter((step) => step.step !== null).length < 2) return null;
  return call(["runs", run.id, "stats"], { query: { include: parameter }, signal });
}

function normOverSteps(series, run, item, parameter, state) {
  const ours = (entry) => entry.name === parameter && entry.state === state;
  const track = series?.items.find(ours);
  if (!track) return empty("There is only this step", "With a second numbered step, the norm's course appears here.");
  const linkTo = (number) =>
    parameterLink((run.steps.find((step) => step.step === number) ?? item).id, parameter, state);
  const skipped = series.skipped.map((step) => (step.step === null ? escaped(step.path) : `step ${integer(step.step)}`));
  return [
    trend(track, series.jumps.filter(ours), item.step, linkTo),
    skipped.length > 0 && h("p.caption", `Not read: ${skipped.join(", ")}.`),
  ];
}

function fragmentTable(fragments) {
  const box = (row) => `[${row.corner.map((at, axis) => `${at}:${at + row.shape[axis]}`).join(", ")}]`;
  return table(
    [
      ["Elements", (row) => `${integer(row.start)} to ${integer(row.stop)}${row.corner ? ` of ${box(row)}` : ""}`],
      ["Rank", (row) => row.rank, "number"],
      ["File", (row) => name(row.file)],
      ["At byte", (row) => integer(row.offset), "number"],
      ["Stored as", (row) => row.dtype + (row.strides ? `, strides [${row.strides.join(", ")}]` : "")],
    ],
    fragments,
  );
}
