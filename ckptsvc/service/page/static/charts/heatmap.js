// A tensor's magnitudes, with the same axes as its fragment map.

import { h, withTip } from "../dom.js";
import { figure, integer } from "../format.js";
import { corruption } from "../widgets.js";
import { MAP_HEIGHT } from "./fragments.js";
import { heatChannels, heatLegend, scaleOf } from "./palette.js";

const NOT_FINITE = [46, 230, 214]; // --not-finite in base.css

export function heatMap({ cells, row_edges, column_edges, corrupt }, holders) {
  const values = cells.flat();
  const scale = scaleOf(values, 0.02);
  const [rows, columns] = [cells.length, cells[0].length];
  const label = `Root mean square in ${rows} by ${columns} cells, from ${figure(scale.low)} to ${figure(scale.high)}`;
  const canvas = h("canvas.heat", {
    width: columns,
    height: rows,
    role: "img",
    "aria-label": label,
    style: { height: `${MAP_HEIGHT}px` },
  });
  const image = new ImageData(columns, rows);
  values.forEach((value, at) =>
    image.data.set([...(value === null ? NOT_FINITE : heatChannels(scale.share(value))), 255], 4 * at),
  );
  canvas.getContext("2d").putImageData(image, 0, 0);

  const span = (noun, edges, at) =>
    edges[at + 1] - edges[at] > 1
      ? `${noun}s ${integer(edges[at])} to ${integer(edges[at + 1] - 1)}`
      : `${noun} ${integer(edges[at])}`;
  withTip(canvas, (x, y) => {
    const [row, column] = [Math.floor(y * rows), Math.floor(x * columns)];
    const value = cells[row][column];
    return [
      h("strong", value === null ? "not finite" : figure(value)),
      `${span("row", row_edges, row)}, ${span("column", column_edges, column)}`,
      holders.at(x, y)?.label,
    ];
  });
  const nonFinite =
    values.includes(null) && h("span", h("i.swatch", { style: { background: "var(--not-finite)" } }), "not finite");
  return [
    canvas,
    h("div.caption", h("span", "Root mean square"), nonFinite, heatLegend(scale)),
    corruption({ corrupt }),
  ];
}
