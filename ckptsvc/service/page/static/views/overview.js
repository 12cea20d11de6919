// One step at a glance: its settings, its health, its outliers, and the jumps that led to it.

import { call } from "../api.js";
import { sparkHistogram } from "../charts/histogram.js";
import { h } from "../dom.js";
import { bytes, compact, counted, escaped, figure, formatName, integer, meshText, rankNoun } from "../format.js";
import { LargeRead } from "../large-read.js";
import { idInSeries, isSeries } from "../registry.js";
import { remember } from "../route.js";
import {
  badge,
  card,
  corruption,
  empty,
  facts,
  name,
  notice,
  parameterAnchor,
  segmented,
  serverNotice,
  table,
} from "../widgets.js";
import { healthCard } from "./health.js";

const OUTLIERS = 12;
const ORDERS = [
  ["outlier", "Outlier"],
  ["peak", "Peak"],
  ["norm", "Norm"],
  ["update", "Update"],
  ["zeros", "Zeros"],
];

export function overview(context) {
  const { item } = context;
  const missing = `This step does not hold ${counted(item.missing.length, "weight")} of the model: ${item.missing.slice(0, 3).join(", ")}${item.missing.length > 3 ? " and others" : ""}.`;
  return [
    settings(item),
    item.warnings.map((text) => serverNotice(text)),
    item.missing.length > 0 && notice(missing),
    item.optimizer_problem && serverNotice(`Some optimizer state is left out: ${item.optimizer_problem}.`),
    healthCard(context),
    outliers(context),
    jumps(context),
  ];
}

export function unopened(context) {
  const { health, problem } = context.item;
  if (health === "ambiguous") return empty("This step holds several models", "Choose one under “Model”, above.");
  if (health === "damaged" || health === "incomplete") return healthCard(context);
  return card("This step does not open", serverNotice(problem));
}

function settings(item) {
  const devices = { optimizer: item.offload_optimizer, parameters: item.offload_param };
  const offloaded = Object.entries(devices).filter(([, device]) => device && device !== "none");
  const offload = offloaded.map(([what, device]) => `${what} to ${device}`).join(", ") || item.offload_optimizer;
  const within = Object.entries(item.model_parallel).filter(([axis, size]) => size > 1 && !(axis in item.mesh));
  const mesh = [meshText(item.mesh), ...within.map(([axis, size]) => `${axis} parallel ${size}`)].filter(Boolean);
  const withNote = (value, note) => (note ? [value, h("small", escaped(note))] : value);
  return facts(
    [
      ["Parameters", compact(item.element_count)],
      ["Size", bytes(item.size)],
      ["Format", formatName(item.format)],
      ["ZeRO stage", item.stage],
      item.rank_count && ["Ranks", withNote(integer(item.rank_count), mesh.join(", "))],
      ["Precision", item.precision],
      ["Offload", offload],
      item.skipped_steps > 0 && ["Skipped steps", integer(item.skipped_steps)],
    ],
    "tiles",
  );
}

function outliers({ item, key, query, signal }) {
  const score = (row) => {
    const nonFinite = row.nan_count + row.inf_count;
    if (nonFinite) return badge(`${integer(nonFinite)} not finite`, "bad");
    return row.outlier === null ? null : badge(`${figure(+row.outlier.toFixed(1))} σ`, row.outlier >= 5 && "warn");
  };
  const columns = [
    ["Tensor", (row) => parameterAnchor(item.id, row.name, row.state)],
    ["State", (row) => name(row.state)],
    ["Values", (row) => row.histogram && sparkHistogram(row.histogram, row.state)],
    ["Peak", (row) => figure(row.peak), "number"],
    item.rank_count && [
      `On ${rankNoun(item)}`,
      (row) => (row.nan_count + row.inf_count ? row.non_finite_rank : row.peak_rank),
      "number",
    ],
    ["Norm", (row) => figure(row.norm), "number"],
    ["Zeros", (row) => (row.zero_share === null ? null : `${figure(100 * row.zero_share)}%`), "number"],
    ["Update", (row) => figure(row.update_ratio), "number"],
    ["Outlier score", score, "number"],
  ].filter(Boolean);
  const offer = "Compare every tensor with the same tensor in the other layers.";
  const read = new LargeRead(signal, { offer, action: "Find outliers", label: "Reading every tensor", key });
  const show = (sort) =>
    read.load([item], sort, async (signal) => {
      const stats = await call(["checkpoints", item.id, "stats"], {
        query: { sort, key, page_size: OUTLIERS },
        signal,
      });
      return [
        corruption(stats),
        stats.items.length ? table(columns, stats.items) : empty("This step holds no tensors"),
      ];
    });
  const choose = (sort) => {
    remember({ sort });
    show(sort);
  };
  const sort = ORDERS.some(([order]) => order === query.sort) ? query.sort : "outlier";
  return card("Outliers", show(sort), segmented("Sort by", ORDERS, sort, choose));
}

function jumps({ item, key, onRun, signal }) {
  const read = new LargeRead(signal, {
    offer: "Follow every tensor across the steps.",
    action: "Find jumps",
    label: "Reading every step",
    key,
    costOf: (step) => (step.size === null ? item : step),
  });
  const section = card("Jumps in this run", read.node);
  section.hidden = true;
  onRun((run) => {
    section.hidden = !isSeries(run);
    if (section.hidden) return;
    read.load(run.steps, null, async (signal) => {
      const series = await call(["runs", run.id, "stats"], { query: { key, page_size: 1 }, signal });
      const noJumps = notice(`No tensor jumps over ${counted(series.steps.length, "step")}.`, "good");
      const skipped = series.skipped.map((step) => serverNotice(`Skipped: ${step.message}`));
      return [corruption(series), series.jumps.length ? jumpTable(item, run, series) : noJumps, skipped];
    });
  });
  return section;
}

function jumpTable(item, run, series) {
  const factor = (jump) =>
    jump.factor === null ? badge("not finite", "bad") : badge(`${figure(jump.factor)}×`, "warn");
  const columns = [
    ["Steps", (jump) => `${integer(jump.from_step)} → ${integer(jump.step)}`, "nowrap"],
    ["Tensor", (jump) => parameterAnchor(idInSeries(run, series, jump.step) ?? item.id, jump.name, jump.state)],
    ["State", (jump) => name(jump.state)],
    ["Statistic", (jump) => escaped(jump.figure.replace("_", "-")), "nowrap"],
    ["Before", (jump) => figure(jump.before), "number"],
    ["After", (jump) => figure(jump.after), "number"],
    item.rank_count && [
      `On ${rankNoun(item)}`,
      (jump) => (jump.factor === null ? jump.non_finite_rank : jump.peak_rank),
      "number",
    ],
    ["Change", factor, "number"],
  ];
  return table(columns.filter(Boolean), series.jumps);
}
