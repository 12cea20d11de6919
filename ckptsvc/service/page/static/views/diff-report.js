// What changed between two steps, layer by layer.

import { heatColor, heatLegend, scaleOf } from "../charts/palette.js";
import { h, withTip } from "../dom.js";
import { counted, figure, integer, shape } from "../format.js";
import {
  badge,
  card,
  corruption,
  facts,
  name,
  notice,
  paginated,
  parameterAnchor,
  serverNotice,
  table,
} from "../widgets.js";
import { inLayerOrder } from "./outline.js";

const MAX_CELLS = 32;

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
    fromZero: rows.some((row) => row.from_zero),
    nonFinite: rows.reduce((sum, row) => sum + (row.non_finite_count ?? 0), 0),
  };
}

export function diffReport(item, diff) {
  const ordered = inLayerOrder(diff.items, (row) => row.name);
  const layers = inLayerOrder([...Map.groupBy(ordered, (row) => layerOf(row.name))], ([layer]) => layer).map(
    ([layer, rows]) => ({ layer, rows, ...summed(rows) }),
  );
  const all = summed(diff.items);
  const most = layers.reduce((most, layer) => Math.max(most, layer.relative ?? 0), 0);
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
  const [top, isCompared] = [diff.changed_most, diff.items.some((row) => row.differing_count !== null)];
  const tiles = [
    ["Tensors changed", `${integer(diff.differing_count)} of ${integer(diff.compared_count)}`],
    ["Relative change", all.relative === null ? "from zero" : isCompared ? figure(diff.relative ?? all.relative) : "–"],
    ["Largest difference", isCompared ? figure(all.largest) : "–"],
    top && ["Changed most", parameterAnchor(item.id, top.name, top.state)],
  ];
  return [
    corruption(diff),
    diff.warnings.map((text) => serverNotice(text)),
    diff.equal && notice(`Equal: no value differs in ${counted(diff.compared_count, "tensor")}.`, "good"),
    !diff.equal && diff.compared_count > 0 && facts(tiles, "tiles"),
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

function layerRow(item, { layer, rows: inOrder, relative, largest, nonFinite, fromZero }, most, scale) {
  // If a layer has too many tensors to draw, show those that changed most.
  const rows = inOrder.length > MAX_CELLS ? inOrder.toSorted((a, b) => severity(b) - severity(a)) : inOrder;
  const cell = (row) => {
    const background = row.non_finite_count
      ? "var(--not-finite)"
      : row.relative || row.from_zero
        ? heatColor(row.from_zero ? 1 : scale.share(row.relative))
        : "var(--line)";
    return withTip(h("i", { style: { background } }), () => [
      name(row.name),
      row.from_zero ? "changed from zero" : `relative change ${figure(row.relative)}`,
    ]);
  };
  const columns = [
    ["Tensor", (row) => parameterAnchor(item.id, row.name, row.state)],
    ["Differing", (row) => (row.differing_count === null ? "another shape" : integer(row.differing_count)), "number"],
    ["Largest", (row) => figure(row.max_abs), "number"],
    ["Relative", (row) => (row.from_zero ? "from zero" : figure(row.relative)), "number"],
    ["Cosine", (row) => row.cosine?.toFixed(6), "number"],
  ];
  const summary = h(
    "summary.layer",
    name(layer),
    h("span.cells", rows.slice(0, MAX_CELLS).map(cell), rows.length > MAX_CELLS && "…"),
    h("span.meter", h("i", { style: { width: `${relative === null ? 100 : (100 * relative) / (most || 1)}%` } })),
    h(
      "span.number",
      nonFinite ? badge("not finite", "bad") : relative === null ? "from zero" : figure(relative),
      fromZero && relative !== null && h("small", "part from zero"),
    ),
    h("span.number", figure(largest)),
  );
  const details = h("details", summary);
  details.addEventListener("toggle", () => details.append(table(columns, rows)), { once: true });
  return details;
}
