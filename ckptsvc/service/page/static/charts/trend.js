// One tensor's norm over the steps of its run.

import { h, responsive, svg, withTip } from "../dom.js";
import { figure, integer } from "../format.js";
import { following } from "../route.js";
import { scaleOf, stateColor } from "./palette.js";

const HEIGHT = 150;
const MARGIN = { left: 58, right: 28, top: 22, bottom: 22 };
const LABEL_WIDTH = 56;

export function trend({ points, state }, jumps, currentStep, linkTo, rankNoun) {
  const scale = scaleOf(points.map((point) => point.norm));
  const [first, last] = [points[0].step, points.at(-1).step];
  const valueAt = (share) =>
    scale.logarithmic ? scale.low * (scale.high / scale.low) ** share : scale.low + share * (scale.high - scale.low);
  const digits = Math.min(7, 2 + Math.ceil(Math.log10(scale.high / (scale.high - scale.low) || 1) + 0.3));

  return responsive(HEIGHT, (width, height) => {
    const floor = height - MARGIN.bottom;
    const x = (step) =>
      MARGIN.left + 12 + ((step - first) / (last - first || 1)) * (width - MARGIN.left - 12 - MARGIN.right);
    const y = (share) => floor - 6 - share * (floor - 6 - MARGIN.top);
    const place = (point) => [x(point.step), y(scale.share(point.norm ?? 0))];
    const grid = [0, 0.5, 1].map((share) => [
      svg("line.grid", { x1: MARGIN.left, x2: width, y1: y(share), y2: y(share) }),
      svg("text.tick", { x: MARGIN.left - 8, y: y(share) + 4, "text-anchor": "end" }, figure(valueAt(share), digits)),
    ]);
    let free = 0;
    const ticks = points.map(({ step }) => {
      if (x(step) < free) return null;
      free = x(step) + LABEL_WIDTH;
      return svg("text.tick", { x: x(step), y: height - 3, "text-anchor": "middle" }, integer(step));
    });
    const known = points.filter((point) => point.norm !== null);
    const line = known.map((point) => place(point).join()).join(" ");
    const area = known.length > 1 && `${x(known[0].step)},${floor} ${line} ${x(known.at(-1).step)},${floor}`;
    const marks = points.map((point) =>
      mark(
        point,
        place(point),
        jumps.find((jump) => jump.step === point.step),
      ),
    );
    return svg(
      "svg.trend",
      { width, height, role: "group", "aria-label": "Norm by step", style: { "--color": stateColor(state) } },
      grid,
      ticks,
      area && svg("polygon", { points: area }),
      svg("polyline", { points: line }),
      marks,
    );
  });

  function mark(point, [cx, cy], jump) {
    const change = jump?.factor === null ? "not finite" : jump && `${jump.figure} ×${figure(jump.factor)}`;
    const on = (rank) => (rank === null ? "" : ` on ${rankNoun} ${rank}`);
    const lines = [
      `step ${integer(point.step)}`,
      `norm ${figure(point.norm, 5)}`,
      `peak ${figure(point.peak)}${on(point.peak_rank)}`,
      point.non_finite_count > 0 && `${integer(point.non_finite_count)} not finite${on(point.non_finite_rank)}`,
      change,
    ].filter(Boolean);
    const node = svg(
      "a.point",
      { class: (jump || point.non_finite_count > 0) && "jump", "aria-label": lines.join(", ") },
      svg("circle.reach", { cx, cy, r: 12 }),
      point.step === currentStep && svg("circle.here", { cx, cy, r: 8 }),
      svg("circle.spot", { cx, cy, r: 4 }),
      change && svg("text", { x: cx - 12, y: cy - 8, "text-anchor": "end" }, change),
    );
    return withTip(
      following(() => linkTo(point.step), node),
      () => [h("strong", lines[0]), ...lines.slice(1)],
    );
  }
}
