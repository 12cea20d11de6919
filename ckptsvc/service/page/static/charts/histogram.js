// How a tensor's values are spread.

import { h, responsive, svg, withTip } from "../dom.js";
import { counted, figure } from "../format.js";
import { stateColor } from "./palette.js";

const HEIGHT = 104;
const AXIS = 18;

/** A bar's height is the square root of its count, with a minimum, so that the tails are visible. */
function bars(counts, width, height, state) {
  const tallest = Math.sqrt(Math.max(...counts));
  const step = width / counts.length;
  const gap = step > 3 ? 1 : 0;
  const thickness = Math.min(step - gap, width / 16); // a constant tensor gets a thin bar
  const bar = (count, at) => {
    const size = Math.max(1.5, (height * Math.sqrt(count)) / tallest);
    const x = at * step + (step - thickness) / 2;
    return count > 0 && svg("rect", { x, y: height - size, width: thickness, height: size, rx: gap });
  };
  return svg("g", { style: { fill: stateColor(state) } }, counts.map(bar));
}

export function histogram({ start, width: binWidth, counts }, state) {
  const edge = (at) => start + at * binWidth;
  const [low, high] = [start, edge(counts.length)];
  // Enough digits to tell the ends apart, as for a norm layer's weights, which are all close to 1.
  const digits = Math.min(7, 2 + Math.ceil(Math.log10(Math.max(-low, high) / (high - low) + 1)));
  const chart = responsive(HEIGHT, (width, height) => {
    const floor = height - AXIS;
    const zero = (-low / (high - low)) * width;
    return svg(
      "svg",
      { width, height, role: "img", "aria-label": `Histogram from ${figure(low)} to ${figure(high)}` },
      bars(counts, width, floor, state),
      svg("line.axis", { x1: 0, x2: width, y1: floor + 0.5, y2: floor + 0.5 }),
      svg("text.tick", { x: 0, y: height - 3 }, figure(low, digits)),
      zero > 70 && zero < width - 70 && svg("text.tick", { x: zero, y: height - 3, "text-anchor": "middle" }, "0"),
      svg("text.tick", { x: width, y: height - 3, "text-anchor": "end" }, figure(high, digits)),
    );
  });
  return withTip(chart, (x) => {
    const at = Math.floor(x * counts.length);
    return [
      h("strong", counted(counts[at], "value")),
      `${figure(edge(at), digits + 1)} to ${figure(edge(at + 1), digits + 1)}`,
    ];
  });
}

export function sparkHistogram({ counts }, state) {
  return svg("svg.spark", { width: 96, height: 20, "aria-hidden": "true" }, bars(counts, 96, 20, state));
}
