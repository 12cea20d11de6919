// Colours, and the scale that maps a magnitude to a colour.

import { h } from "../dom.js";
import { figure } from "../format.js";

const HUES = [275, 185, 70, 355, 235, 145, 35, 315];
// Each is lighter than the last, so that the order is visible in greyscale and with colour blindness.
const HEAT = [
  [22, 20, 66],
  [66, 40, 130],
  [134, 54, 150],
  [206, 74, 124],
  [248, 132, 88],
  [253, 200, 110],
  [253, 246, 190],
];
const STATES = new Map([
  ["weight", 0],
  ["exp_avg", 1],
  ["momentum_buffer", 1],
  ["exp_avg_sq", 2],
]);
const LOGARITHMIC_FROM = 10;

export function rankColor(index) {
  const hue = HUES[index % HUES.length] + 17 * Math.floor(index / HUES.length);
  return `oklch(var(--mark-lightness) 0.13 ${hue % 360})`;
}

export const stateColor = (state) => rankColor(STATES.get(state) ?? 3);

export function heatChannels(share) {
  const position = share * (HEAT.length - 1);
  const at = Math.min(Math.floor(position), HEAT.length - 2);
  return HEAT[at].map((channel, index) => Math.round(channel + (HEAT[at + 1][index] - channel) * (position - at)));
}

export const heatColor = (share) => `rgb(${heatChannels(share).join(" ")})`;

/**
 * A scale for the positive values, without the lowest fraction `ignored`. Logarithmic if the maximum is far above
 * the median.
 * `share(value)` is from 0 to 1.
 */
export function scaleOf(values, ignored = 0) {
  const positive = Float64Array.from(values.filter((value) => value > 0)).sort();
  const [least, median, high] = [ignored, 0.5, 1].map((at) => positive[Math.floor(at * (positive.length - 1))] ?? 0);
  const logarithmic = high / median > LOGARITHMIC_FROM;
  const low = !logarithmic && (least === high || values.includes(0)) ? 0 : least;
  const measure = logarithmic ? Math.log : (value) => value;
  const span = measure(high) - measure(low) || 1;
  return { low, high, logarithmic, share: (value) => (value > low ? (measure(value) - measure(low)) / span : 0) };
}

export function heatLegend(scale) {
  const background = `linear-gradient(to right, ${HEAT.map((channels) => `rgb(${channels.join(" ")})`)})`;
  return h(
    "span.legend",
    figure(scale.low, 2),
    h("i", { style: { background } }),
    figure(scale.high, 2),
    scale.logarithmic && " (log)",
  );
}
