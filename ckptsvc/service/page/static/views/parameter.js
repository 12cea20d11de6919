// One parameter: where it is stored, its statistics, and its norm over the run.

import { call, url } from "../api.js";
import { fragmentMap, Holders, placeText } from "../charts/fragments.js";
import { heatMap } from "../charts/heatmap.js";
import { histogram } from "../charts/histogram.js";
import { stateColor } from "../charts/palette.js";
import { trend } from "../charts/trend.js";
import { fill, h } from "../dom.js";
import { downloadLink } from "../download.js";
import { escaped, figure, integer, percent, rankNoun, shape } from "../format.js";
import { LargeRead } from "../large-read.js";
import { Loader } from "../loader.js";
import { idInSeries, isSeries } from "../registry.js";
import { parameterLink, remember } from "../route.js";
import {
  badge,
  card,
  corruption,
  empty,
  facts,
  longName,
  name,
  parameterAnchor,
  segmented,
  serverNotice,
  table,
} from "../widgets.js";

export async function parameterView(context) {
  const { item, key, query, signal } = context;
  if (!query.name) return empty("Choose a parameter", "The tree lists them, and / finds one.");
  const path = ["checkpoints", item.id, "parameters", query.name];
  const detail = await call(path, { query: { key }, signal });
  const [heat, distributions] = [new Loader(signal, h("div.fit")), new Loader(signal)];
  const history = new History(context, detail);
  const [map, fragments, refusal] = [h("div"), h("details.card"), h("div", { role: "alert" })];
  const show = (state) => {
    const holders = new Holders(detail.fragments[state], detail.shape, item);
    heat.load([state], "Reading the tensor", async (signal) => {
      const grid = await call([...path, "heatmap"], { query: { state, key }, signal });
      return grid.cells.length ? heatMap(grid, holders) : empty("This tensor has no elements");
    });
    fill(map, holders.list.length ? fragmentMap(holders) : empty("This tensor has no elements"));
    fill(fragments, h("summary", "Where each fragment lies"), fragmentTable(detail.fragments[state], item));
    history.show(state);
  };
  const state = detail.states.includes(query.state) ? query.state : "weight";
  const choose = (state) => {
    remember({ state });
    show(state);
  };
  show(state);
  distributions.load([], "Reading the weight and its states", async (signal) => {
    const stats = await call([...path, "stats"], { query: { key }, signal });
    return [
      corruption(stats),
      h(
        "div.states",
        stats.items.map((row) => stateCard(row, item)),
      ),
    ];
  });
  const onRefused = (error) => fill(refusal, error && serverNotice(error, "bad"));
  const download = downloadLink("a.button", { href: url([...path, "state"], { key }), onRefused }, "Download");
  const chooser = detail.states.length > 1 && segmented("State", detail.states, state, choose);
  return [
    h("div.bar", title(item, detail), h("div.actions", chooser, download)),
    refusal,
    h("div.pair", card(item.rank_count ? "Fragments across the ranks" : "Fragments", map), card("Heat map", heat.node)),
    distributions.node,
    history.node,
    fragments,
  ];
}

function title(item, detail) {
  const { lr } = detail.hyperparameters;
  const tie = detail.tied_to && parameterAnchor(item.id, detail.tied_to);
  return h(
    "div",
    h("h2.title", longName(detail.name)),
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

function stateCard(row, item) {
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
    row.non_finite_rank !== null && badge(`first on ${rankNoun(item)} ${row.non_finite_rank}`, "bad"),
    row.update_ratio !== null &&
      h(
        "span.badge",
        { title: "The norm of Adam's next update, over the weight's" },
        `update ${figure(row.update_ratio, 2)}`,
      ),
  );
}

/** The norm of one state over the run, which grows as steps are saved. */
class History {
  constructor({ item, key, onRun, signal }, detail) {
    Object.assign(this, { item, key, parameter: detail.name });
    const size = 4 * detail.shape.reduce((product, size) => product * size, detail.states.length);
    const prompt = { offer: "Follow this tensor across the steps.", action: "Show the norm" };
    this.read = new LargeRead(signal, { ...prompt, label: "Reading the other steps", key, costOf: () => ({ size }) });
    this.node = card("Norm across the run", this.read.node);
    onRun((run) => this.show(this.state, run));
  }

  show(state, run = this.run) {
    Object.assign(this, { state, run });
    this.node.hidden = !isSeries(run);
    if (!state || this.node.hidden) return;
    this.read.load(run.steps, state, async (signal) => {
      const query = { include: this.parameter, key: this.key };
      return this.chart(run, await call(["runs", run.id, "stats"], { query, signal }), state);
    });
  }

  chart(run, series, state) {
    const { item, parameter } = this;
    const ours = (entry) => entry.name === parameter && entry.state === state;
    const track = series.items.find(ours);
    if (!track) return empty("No numbered step holds this tensor");
    const linkTo = (number) => parameterLink(idInSeries(run, series, number) ?? item.id, parameter, state);
    const skipped = series.skipped.map((step) =>
      step.step === null ? escaped(step.path) : `step ${integer(step.step)}`,
    );
    const here = series.steps[series.paths.indexOf(item.path)];
    return h(
      "div",
      trend(track, series.jumps.filter(ours), here, linkTo, rankNoun(item)),
      skipped.length > 0 && h("p.caption", `Not read: ${skipped.join(", ")}.`),
    );
  }
}

function fragmentTable(fragments, item) {
  const box = (row) => `[${row.corner.map((at, axis) => `${at}:${at + row.shape[axis]}`).join(", ")}]`;
  return table(
    [
      [
        "Elements",
        (row) => `${integer(row.start)} to ${integer(row.stop)}${row.corner ? ` of ${box(row)}` : ""}`,
        "nowrap",
      ],
      ["Written by", (row) => placeText(row, item), "nowrap"],
      ["File", (row) => name(row.file)],
      ["At byte", (row) => integer(row.offset), "number"],
      ["Stored as", (row) => row.dtype + (row.strides ? `, strides [${row.strides.join(", ")}]` : ""), "nowrap"],
    ],
    fragments,
  );
}
