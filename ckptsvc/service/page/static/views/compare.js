// What changed between two steps, layer by layer.

import { callAll } from "../api.js";
import { heatColor, heatLegend, scaleOf } from "../charts/palette.js";
import { fill, h, keepsFocus, withTip } from "../dom.js";
import { counted, escaped, figure, integer, shape, stepLabel } from "../format.js";
import { loadRuns } from "../registry.js";
import { link, parameterLink, remember } from "../route.js";
import { badge, card, corruption, empty, facts, load, name, notice, paginated, segmented, table } from "../widgets.js";

const MAX_CELLS = 32;

export async function compareView({ item, run: pending, query, signal }) {
  const [run, runs] = [await pending, await loadRuns()];
  const usable = (steps) => steps.filter((step) => step.health === "ok" && step.id !== item.id);
  const siblings = usable(run?.steps ?? []);
  const other = query.with ?? (siblings.findLast((step) => step.step < item.step) ?? siblings[0])?.id;
  const state = item.states.includes(query.state) ? query.state : "weight";
  const go = (changes) => (location.hash = link(item.id, "compare", { ...query, with: other, ...changes }));
  const option = (owner) => (step) => {
    const label = owner.id === run?.id ? stepLabel(step) : `${stepLabel(step)} of ${escaped(owner.name)}`;
    return h("option", { value: step.id, selected: step.id === other }, label);
  };
  const groups = runs.filter((run) => usable(run.steps).length);
  if (!groups.length) return empty("Nothing to compare with", "This is the only step that opens.");
  const picker = h(
    "select",
    { id: "other", onchange: (event) => go({ with: event.target.value }) },
    !other && h("option", { value: "" }, "Choose a step"),
    groups.map((run) => h("optgroup", { label: escaped(run.name) }, usable(run.steps).map(option(run)))),
  );
  const states = segmented("State", ["weight", ...item.states], state, (state) => go({ state }));
  const body = h("div.stack");
  if (!other) fill(body, empty("Choose a step to compare with"));
  else {
    if (!signal.aborted) remember({ with: other }); // so that a shared link still compares the same steps later
    load(body, signal, "Reading both steps", async () => {
      const diff = await callAll(["checkpoints", other, "diff", item.id], { query: { states: state }, signal });
      return report(item, diff);
    });
  }
  const choice = h("div.actions", h("label", { for: "other" }, "Changes since"), keepsFocus("other", picker));
  return [h("div.bar", choice, item.states.length > 0 && keepsFocus("state", states)), body];
}

/** A name up to its first number, such as model.layers.3, or else its module. */
function layerOf(tensor) {
  return tensor.match(/^(.*?\.)??\d+(?=\.)/s)?.[0] ?? (tensor.replace(/\.[^.]*$/s, "") || tensor);
}

function summed(rows) {
  const total = (key) => Math.sqrt(rows.reduce((sum, row) => sum + (row[key] ?? 0) ** 2, 0));
  const [distance, norm] = [total("distance"), total("norm_a")];
  return {
    relative: distance ? (norm ? distance / norm : null) : 0,
    largest: rows.reduce((most, row) => Math.max(most, row.max_abs ?? 0), 0),
    changed: rows.filter((row) => !row.equal).length,
    nonFinite: rows.reduce((sum, row) => sum + (row.non_finite_count ?? 0), 0),
  };
}

function report(item, diff) {
  const layers = [...Map.groupBy(diff.items, (row) => layerOf(row.name))].map(([layer, rows]) => ({
    layer,
    rows,
    ...summed(rows),
  }));
  const all = summed(diff.items);
  const most = layers.reduce((most, layer) => Math.max(most, layer.relative ?? 0), 0);
  const top = layers.find((layer) => layer.nonFinite) ?? (most > 0 && layers.find((layer) => layer.relative === most));
  const scale = scaleOf(diff.items.map((row) => row.relative));
  const list = h("div.layers");
  const more = paginated(list, layers, (layer) => layerRow(item, layer, most, scale));
  const head = h(
    "div.layer.head",
    ["Layer", "Its tensors", "Relative change", "", "Largest"].map((text) => h("span", text)),
  );
  const reshaped = diff.items.filter((row) => `${row.shape_a}${row.dtype_a}` !== `${row.shape_b}${row.dtype_b}`);
  const structure = [
    ...diff.only_in_a.map((only) => ({ ...only, change: "only in the other step" })),
    ...diff.only_in_b.map((only) => ({ ...only, change: "only in this step" })),
    ...reshaped.map((row) => ({
      ...row,
      change: `${shape(row.shape_a)} ${row.dtype_a} → ${shape(row.shape_b)} ${row.dtype_b}`,
    })),
  ];
  const tiles = [
    ["Tensors changed", `${integer(all.changed)} of ${integer(diff.items.length)}`],
    ["Relative change", figure(all.relative)],
    ["Largest difference", figure(all.largest)],
    top && ["Changed most", name(top.layer)],
  ];
  return [
    corruption(diff),
    diff.warnings.map((text) => notice(text)),
    diff.equal
      ? notice(`Equal: all ${counted(diff.items.length, "tensor")} hold the same values.`, "good")
      : facts(tiles, "tiles"),
    structure.length > 0 &&
      card(
        "Names, shapes and types",
        table(
          [
            ["Tensor", (row) => name(row.name)],
            ["Change", (row) => row.change],
          ],
          structure,
        ),
      ),
    layers.length > 0 && card("By layer", [head, list, more], !diff.equal && heatLegend(scale)),
  ];
}

/** Sorts non-finite values first, then changes from zero or of shape, then by relative change. */
const severity = (row) => (row.non_finite_count ? Number.MAX_VALUE : (row.relative ?? Number.MAX_VALUE / 2));

function layerRow(item, { layer, rows: inOrder, relative, largest, nonFinite }, most, scale) {
  // If a layer has too many tensors to draw, show those that changed most.
  const rows = inOrder.length > MAX_CELLS ? inOrder.toSorted((a, b) => severity(b) - severity(a)) : inOrder;
  const cell = (row) => {
    const background = row.non_finite_count
      ? "var(--not-finite)"
      : row.relative
        ? heatColor(scale.share(row.relative))
        : "var(--line)";
    return withTip(h("i", { style: { background } }), () => [
      name(row.name),
      `relative change ${figure(row.relative)}`,
    ]);
  };
  const columns = [
    ["Tensor", (row) => h("a", { href: parameterLink(item.id, row.name, row.state) }, name(row.name))],
    ["Differing", (row) => (row.differing_count === null ? "another shape" : integer(row.differing_count)), "number"],
    ["Largest", (row) => figure(row.max_abs), "number"],
    ["Relative", (row) => figure(row.relative), "number"],
    ["Cosine", (row) => row.cosine?.toFixed(6), "number"],
  ];
  const summary = h(
    "summary.layer",
    name(layer),
    h("span.cells", rows.slice(0, MAX_CELLS).map(cell), rows.length > MAX_CELLS && "…"),
    h("span.meter", h("i", { style: { width: `${most ? (100 * (relative ?? most)) / most : 0}%` } })),
    h("span.number", nonFinite ? badge("not finite", "bad") : relative === null ? "from zero" : figure(relative)),
    h("span.number", figure(largest)),
  );
  const details = h("details", summary);
  details.addEventListener("toggle", () => details.append(table(columns, rows)), { once: true });
  return details;
}
