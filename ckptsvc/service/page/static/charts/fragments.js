// A tensor drawn as a matrix of shape (first dimension, rest), coloured by the rank that holds each part.

import { h, responsive, svg, withTip } from "../dom.js";
import { compact, counted, escaped, integer, percent } from "../format.js";
import { rankColor } from "./palette.js";

export const MAP_HEIGHT = 208;
const MAX_RANKS_NAMED = 16;
// With more files than MAX_COLORS the stripes get too thin, so neighbouring files share one of GROUPS colours.
const [MAX_COLORS, GROUPS] = [32, 8];
const product = (sizes) => sizes.reduce((a, b) => a * b, 1);

/** The files that hold one tensor, each with its rectangles as fractions of the map. */
export class TensorFiles {
  constructor(fragments, shape) {
    // A state may have another shape than its weight. Then only its length is known.
    const count = fragments.reduce((sum, { start, stop }) => sum + stop - start, 0);
    this.shape = count === product(shape) ? shape : [count];
    const files = [...Map.groupBy(fragments, (fragment) => fragment.file)];
    const ranks = new Set(files.map(([, [first]]) => first.rank));
    this.byRank = ranks.size === files.length && !ranks.has(null); // under model parallelism, files share a rank
    const common = commonParts(files.map(([file]) => file));
    const perGroup = files.length > MAX_COLORS ? 2 ** Math.ceil(Math.log2(files.length / GROUPS)) : 1;
    this.list = files.map(([file, own], index) => {
      const group = Math.floor((this.byRank ? own[0].rank : index) / perGroup);
      return {
        file,
        group,
        rank: own[0].rank,
        label: this.byRank ? `rank ${own[0].rank}` : escaped(distinctParts(file, common)),
        color: rankColor(group),
        count: own.reduce((sum, { start, stop }) => sum + stop - start, 0),
        rectangles: own.flatMap((fragment) => rectangles(fragment, this.shape)),
      };
    });
    this.count = count;
  }

  /** The files grouped by colour, each group with the area for its label. */
  groups() {
    return [...Map.groupBy(this.list, (holder) => holder.group).values()].map((holders) => {
      const areas = holders.flatMap((holder) => holder.rectangles);
      const count = holders.reduce((sum, holder) => sum + holder.count, 0);
      const [{ label, color, rank }, last] = [holders[0], holders.at(-1)];
      if (holders.length === 1) return { label, color, count, areas, labelArea: areas.reduce(larger) };
      const all = this.byRank ? `ranks ${integer(rank)} to ${integer(last.rank)}` : counted(holders.length, "file");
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

const numberedParts = (file) => file.match(/(?:[a-z]+_)?[a-z]+_\d+/g) ?? [];
const commonParts = (files) => numberedParts(files[0] ?? "").filter((part) => files.every((f) => f.includes(part)));

/** The numbered parts of a file's name that set it apart from the others, such as mp_rank_01. */
function distinctParts(file, common) {
  const own = numberedParts(file).filter((part) => !common.includes(part));
  return own.join(", ") || file;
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

export function fragmentMap(holders, worldSize) {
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
      const texts = [`${group.label} · ${compact(group.count)} values`, group.label];
      const text = area.height >= 15 && texts.find((text) => text.length * 7 < area.width);
      return text && svg("text.holder", { x: area.x + area.width / 2, y: area.y + area.height / 2 }, text);
    });
    const about = `${integer(holders.count)} values in ${counted(holders.list.length, "file")}`;
    return svg("svg.fragments", { width, height, role: "img", "aria-label": about }, shapes, labels);
  });
  withTip(map, (x, y) => describe(holders.at(x, y), holders));
  return [map, rankStrip(holders, worldSize)];
}

function describe(holder, holders) {
  if (!holder) return [];
  return [
    h("strong", holder.label),
    `${integer(holder.count)} values, ${percent(holder.count / holders.count)}`,
    escaped(holder.file),
  ];
}

/** A strip with every rank of the run, including those that hold none of this tensor. */
function rankStrip(holders, worldSize) {
  if (!holders.byRank || !worldSize) return h("p.caption", `In ${counted(holders.list.length, "file")}`);
  const byRank = new Map(holders.list.map((holder) => [holder.rank, holder]));
  const count = holders.list.reduce((most, holder) => Math.max(most, holder.rank + 1), worldSize);
  const cell = (_, rank) => {
    const holder = byRank.get(rank);
    const node = h(
      "span",
      { class: !holder && "idle", style: { "--color": holder?.color ?? "var(--line)" } },
      count <= MAX_RANKS_NAMED && String(rank),
    );
    return withTip(node, () => (holder ? describe(holder, holders) : [`rank ${rank} holds none of it`]));
  };
  const strip = h("span.ranks", { class: count > MAX_RANKS_NAMED && "many" }, Array.from({ length: count }, cell));
  return h("div.caption", h("span", `On ${integer(byRank.size)} of ${counted(count, "rank")}`), strip);
}
