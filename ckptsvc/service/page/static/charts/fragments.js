// A tensor drawn as a matrix of shape (first dimension, rest), coloured by the rank that holds each part.

import { h, responsive, svg, withTip } from "../dom.js";
import { axesOf, compact, counted, escaped, integer, meshText, percent, rankNoun } from "../format.js";
import { rankColor } from "./palette.js";

export const MAP_HEIGHT = 208;
const MAX_RANKS_NAMED = 16;
// With more holders than MAX_COLORS the stripes get too thin, so neighbours share one of GROUPS colours.
const [MAX_COLORS, GROUPS] = [32, 8];
const product = (sizes) => sizes.reduce((a, b) => a * b, 1);
const valueCount = (count, format) => `${format(count)} value${count === 1 ? "" : "s"}`;

/** Who wrote a fragment, such as "rank 2" or "data 1, tensor 0". Null if that is not known. */
export function placeText({ place, rank }, item) {
  const axes = axesOf(item.mesh).filter((axis) => axis in place);
  if (axes.length) return axes.map((axis) => `${axis} ${place[axis]}`).join(", ");
  return rank === null ? null : `${rankNoun(item)} ${rank}`;
}

/** Its position among all ranks, in row-major order of the mesh. Null if that is not known. */
function position({ place, rank }, { mesh }) {
  const axes = axesOf(mesh);
  if (!axes.length) return rank;
  return axes.every((axis) => axis in place) ? axes.reduce((at, axis) => at * mesh[axis] + place[axis], 0) : null;
}

/** The ranks that hold one tensor, or else its files, each with its rectangles as fractions of the map. */
export class Holders {
  constructor(fragments, shape, item) {
    // A state may have another shape than its weight. Then only its length is known.
    const lengthOf = (fragments) => fragments.reduce((sum, { start, stop }) => sum + stop - start, 0);
    this.item = item;
    this.count = lengthOf(fragments);
    this.shape = this.count === product(shape) ? shape : [this.count];
    this.byRank = fragments.every((fragment) => position(fragment, item) !== null);
    const holders = [...Map.groupBy(fragments, (fragment) => placeText(fragment, item) ?? escaped(fragment.file))];
    const perGroup = holders.length > MAX_COLORS ? 2 ** Math.ceil(Math.log2(holders.length / GROUPS)) : 1;
    this.list = holders.map(([label, own], index) => {
      const at = this.byRank ? position(own[0], item) : index;
      const group = Math.floor(at / perGroup);
      return {
        label,
        at,
        group,
        rank: own[0].rank,
        files: [...new Set(own.map((fragment) => fragment.file))],
        color: rankColor(group),
        count: lengthOf(own),
        rectangles: own.flatMap((fragment) => rectangles(fragment, this.shape)),
      };
    });
    this.fileCount = new Set(fragments.map((fragment) => fragment.file)).size;
  }

  /** The holders grouped by colour, each group with the area for its label. */
  groups() {
    return [...Map.groupBy(this.list, (holder) => holder.group).values()].map((holders) => {
      const areas = holders.flatMap((holder) => holder.rectangles);
      const count = holders.reduce((sum, holder) => sum + holder.count, 0);
      const [{ label, color, at }, last] = [holders[0], holders.at(-1)];
      if (holders.length === 1) return { label, color, count, areas, labelArea: areas.reduce(larger) };
      const isRange = this.byRank && !axesOf(this.item.mesh).length;
      const all = isRange
        ? `ranks ${integer(at)} to ${integer(last.at)}`
        : counted(holders.length, this.byRank ? "rank" : "file");
      return { label: all, color, count, areas, labelArea: areas.reduce(boundingBox) };
    });
  }

  at(x, y) {
    const holds = (area) => area.x <= x && x < area.x + area.width && area.y <= y && y < area.y + area.height;
    return this.list.find((holder) => holder.rectangles.some(holds));
  }
}

const larger = (a, b) => (b.width * b.height > a.width * a.height ? b : a);

function boundingBox(a, b) {
  const [x, y] = [Math.min(a.x, b.x), Math.min(a.y, b.y)];
  const [right, bottom] = [Math.max(a.x + a.width, b.x + b.width), Math.max(a.y + a.height, b.y + b.height)];
  return { x, y, width: right - x, height: bottom - y };
}

/** A row-major range is up to three rectangles: a partial row, complete rows and a partial row. */
function rectangles(fragment, tensorShape) {
  const padded = (sizes, filler) => (sizes.length > 1 ? sizes : [filler, sizes[0] ?? filler]);
  const [rows, columns] = padded(tensorShape, 1);
  const box = padded(fragment.shape ?? tensorShape, 1);
  const [top, left] = padded(fragment.corner ?? tensorShape.map(() => 0), 0);
  const perRow = product(box.slice(1));
  const found = [];
  for (let at = fragment.start; at < fragment.stop;) {
    const within = at % perRow;
    const fullRows = within ? 0 : Math.floor((fragment.stop - at) / perRow);
    const length = fullRows ? perRow : Math.min(perRow - within, fragment.stop - at);
    found.push({
      x: (left + (box[1] * within) / perRow) / columns,
      y: (top + Math.floor(at / perRow)) / rows,
      width: (box[1] * length) / perRow / columns,
      height: (fullRows || 1) / rows,
    });
    at += length * (fullRows || 1);
  }
  return found;
}

export function fragmentMap(holders) {
  const map = responsive(MAP_HEIGHT, (width, height) => {
    const place = (area) => ({
      x: area.x * width,
      y: area.y * height,
      width: area.width * width,
      height: area.height * height,
    });
    const groups = holders.groups();
    const shapes = groups.map((group) =>
      svg(
        "g",
        { style: { fill: group.color } },
        group.areas.map((area) => svg("rect", place(area))),
      ),
    );
    const labels = groups.map((group) => {
      const area = place(group.labelArea);
      const texts = [`${group.label} · ${valueCount(group.count, compact)}`, group.label];
      const text = area.height >= 15 && texts.find((text) => text.length * 7 < area.width);
      return text && svg("text.holder", { x: area.x + area.width / 2, y: area.y + area.height / 2 }, text);
    });
    const about = `${valueCount(holders.count, integer)} in ${counted(holders.fileCount, "file")}`;
    return svg("svg.fragments", { width, height, role: "img", "aria-label": about }, shapes, labels);
  });
  withTip(map, (x, y) => describe(holders.at(x, y), holders));
  return [map, rankStrip(holders)];
}

function describe(holder, { count, item }) {
  if (!holder) return [];
  const [file, ...more] = holder.files;
  const hasOwnNumber = holder.rank !== null && axesOf(item.mesh).length > 0 && rankNoun(item) === "rank";
  return [
    h("strong", holder.label, hasOwnNumber && ` (rank ${holder.rank})`),
    `${valueCount(holder.count, integer)}, ${percent(holder.count / count)}`,
    escaped(file) + (more.length ? ` and ${counted(more.length, "more file")}` : ""),
  ];
}

/** A strip with every rank of the run, including those that hold none of this tensor. */
function rankStrip(holders) {
  const { mesh, rank_count } = holders.item;
  if (!holders.byRank || !rank_count) return h("p.caption", `In ${counted(holders.fileCount, "file")}`);
  const byPosition = new Map(holders.list.map((holder) => [holder.at, holder]));
  const count = holders.list.reduce((most, holder) => Math.max(most, holder.at + 1), rank_count);
  const axes = axesOf(mesh);
  const sizes = axes.map((axis) => mesh[axis]);
  const cell = (_, at) => {
    const holder = byPosition.get(at);
    const indices = sizes.map((size, axis) => Math.floor(at / product(sizes.slice(axis + 1))) % size);
    const place = Object.fromEntries(axes.map((axis, number) => [axis, indices[number]]));
    const node = h(
      "span",
      { class: !holder && "idle", style: { "--color": holder?.color ?? "var(--line)" } },
      count <= MAX_RANKS_NAMED && (indices.join("·") || String(at)),
    );
    const idle = `${placeText({ place, rank: at }, holders.item)}: none of it is read from here`;
    return withTip(node, () => (holder ? describe(holder, holders) : [idle]));
  };
  const strip = h("span.ranks", { class: count > MAX_RANKS_NAMED && "many" }, Array.from({ length: count }, cell));
  const text = `On ${integer(byPosition.size)} of ${counted(count, "rank")}${axes.length ? ` (${meshText(mesh)})` : ""}`;
  return h("div.caption", h("span", text), strip);
}
