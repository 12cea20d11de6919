// Formatting numbers and names.

export const integer = (value) => value.toLocaleString("en-US");
export const counted = (count, noun) => `${integer(count)} ${noun}${count === 1 ? "" : "s"}`;
export const shape = (sizes) => (sizes.length ? sizes.map(integer).join(" × ") : "scalar");
export const percent = (share) => (share === null ? "–" : `${+(100 * share).toPrecision(3)}%`);

export function figure(value, digits = 3) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  const text =
    size && (size < 1e-3 || size >= 1e5) ? value.toExponential(digits - 1) : String(+value.toPrecision(digits));
  return text.replace(/\.?0*e\+?/, "e").replaceAll("-", "−");
}

function scaled(value, units) {
  let at = 0;
  for (; value >= 999.5 && at < units.length - 1; at++) value /= 1000;
  return `${+value.toPrecision(3)}${units[at]}`;
}

export const bytes = (size) => scaled(size, [" B", " kB", " MB", " GB", " TB"]);
export const compact = (count) => scaled(count, ["", "K", "M", "B", "T"]);

const FORMATS = {
  dcp: "DCP",
  deepspeed: "DeepSpeed",
  megatron: "Megatron",
  native: "ckptsvc runtime",
  torch: "torch.save",
};
export const formatName = (format) => FORMATS[format] ?? format;

/** The axes along which there is more than one rank. None if all ranks are data parallel. */
export function axesOf(mesh) {
  const axes = Object.keys(mesh).filter((axis) => mesh[axis] > 1);
  return axes.length === 1 && ["data", "fsdp"].includes(axes[0]) ? [] : axes;
}

export const meshText = (mesh) =>
  axesOf(mesh)
    .map((axis) => `${axis} ${mesh[axis]}`)
    .join(" × ");
/** Under model parallelism, DeepSpeed and the runtime number only the data-parallel ranks. */
export const rankNoun = (item) => (item.rank_count === item.world_size ? "rank" : "data rank");

/** Control and direction characters could disguise one name as another, so they are spelled out. */
export const escaped = (text) => text.replace(/\p{C}/gu, (sign) => `\\u{${sign.codePointAt(0).toString(16)}}`);

/** "step 100", followed by the folder's name if that lacks the number, as `best` does. */
export function stepLabel({ step, name }) {
  const folders = name.split("/").slice(-2);
  if (step === null) return escaped(folders.at(-1));
  const isNamed = (folders.join().match(/\d+/g) ?? []).some((digits) => Number(digits) === step);
  const folder = folders.findLast((folder) => folder !== "checkpoint");
  return `step ${integer(step)}${isNamed || !folder ? "" : ` (${escaped(folder)})`}`;
}
