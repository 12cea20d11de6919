// One step at a glance: its settings, its health, its outliers, and the jumps that led to it.

import { call } from "../api.js";
import { sparkHistogram } from "../charts/histogram.js";
import { h } from "../dom.js";
import { bytes, compact, counted, escaped, figure, integer } from "../format.js";
import { verifications } from "../registry.js";
import { parameterLink, remember } from "../route.js";
import { badge, button, card, corruption, empty, facts, load, name, notice, paginated, segmented, table } from "../widgets.js";

const READ_AUTOMATICALLY = { bytes: 200e6, tensors: 5000 };
const OUTLIERS = 12;
const ORDERS = [
  ["outlier", "Outlier"],
  ["peak", "Peak"],
  ["norm", "Norm"],
  ["update", "Update"],
  ["zeros", "Zeros"],
];
const CODES = {
  nan: "NaN",
  inf: "infinity",
  negative_second_moment: "negative second moment",
  copy_mismatch: "differs from the model's copy",
  replica_mismatch: "differs between ranks",
};

export function overview(context) {
  const { item } = context;
  if (item.health !== "ok") {
    const faulty = item.health === "damaged" || item.health === "incomplete";
    return faulty ? health(context) : card("This step does not open", notice(item.problem.detail));
  }
  return [
    settings(item),
    item.warnings.map((text) => notice(text)),
    health(context),
    outliers(context),
    jumps(context),
  ];
}

function settings(item) {
  const devices = { optimizer: item.offload_optimizer, parameters: item.offload_param };
  const offloaded = Object.entries(devices).filter(([, device]) => device && device !== "none");
  const offload = offloaded.map(([what, device]) => `${what} to ${device}`).join(", ") || item.offload_optimizer;
  return facts(
    [
      ["Parameters", compact(item.element_count)],
      ["Size", bytes(item.size)],
      ["Format", item.format],
      ["ZeRO stage", item.stage],
      ["Ranks", item.world_size],
      ["Precision", item.precision],
      ["Offload", offload],
      ["Skipped steps", item.skipped_steps],
    ],
    "tiles",
  );
}

/** Small steps are read immediately. For large ones, a button is shown. */
function onRequest(body, signal, steps, offer, label, make) {
  const total = (key) => steps.reduce((sum, step) => sum + (step[key] ?? 0), 0);
  const size = total("size");
  const start = () => load(body, signal, label, make);
  if (size <= READ_AUTOMATICALLY.bytes && total("tensor_count") <= READ_AUTOMATICALLY.tensors) return start();
  body.replaceChildren(
    h("div.offer", h("p.muted", `${offer[0]} This reads ${bytes(size)}.`), button(offer[1], start, "primary")),
  );
  return body;
}

const parameterCell = (id) => (row) => h("a", { href: parameterLink(id(row), row.name, row.state) }, name(row.name));

function health({ item, signal, showHealth }) {
  const verify = async () => {
    verifications.set(item.id, await call(["checkpoints", item.id, "verify"], { signal }));
    showHealth();
    return findings(item, verifications.get(item.id));
  };
  const body = h("div.stack");
  const known = verifications.get(item.id);
  const label = "Checking every checksum and value";
  if (known) body.append(findings(item, known));
  else onRequest(body, signal, [item], ["Only the metadata has been checked.", "Verify"], label, verify);
  return card("Health", body, known && button("Verify again", () => load(body, signal, label, verify)));
}

function findings(item, result) {
  const located = result.findings.filter((finding) => finding.first_position);
  const others = new Map(result.findings.filter((finding) => !finding.first_position).map((f) => [f.message, f]));
  const errors = result.findings.filter((finding) => finding.severity === "fault").length;
  const tone = (finding) => (finding.severity === "fault" ? "bad" : "warn");
  const unchecked = result.unchecked_bytes ? ` ${bytes(result.unchecked_bytes)} of it has no checksum.` : "";
  const read = `${counted(result.tensor_count, "tensor")}, ${bytes(result.checked_bytes + result.unchecked_bytes)}`;
  const columns = [
    ["Finding", (finding) => badge(CODES[finding.code] ?? finding.code, tone(finding))],
    ["Parameter", (finding) => parameterCell(() => item.id)({ name: finding.parameter, state: finding.state })],
    ["State", (finding) => name(finding.state)],
    ["Count", (finding) => integer(finding.count), "number"],
    ["First at", (finding) => `[${finding.first_position.join(", ")}]`, "number"],
    ["Rank", (finding) => finding.rank, "number"],
    ["File", (finding) => finding.file && name(finding.file)],
  ];
  const sentences = h("div.stack");
  const more = paginated(sentences, [...others.values()], (finding) => notice(finding.message, tone(finding)));
  return h(
    "div.stack",
    result.verdict === "intact" && notice(`Intact. No errors in ${read}.${unchecked}`, "good"),
    errors > 0 &&
      notice(`${item.health === "ok" ? "Not intact" : "This step does not open"}: ${counted(errors, "error")}.`, "bad"),
    located.length > 0 && table(columns, located),
    sentences,
    more,
  );
}

function outliers({ item, query, signal }) {
  let sort = ORDERS.some(([order]) => order === query.sort) ? query.sort : "outlier";
  const score = (row) => {
    const nonFinite = row.nan_count + row.inf_count;
    if (nonFinite) return badge(`${integer(nonFinite)} not finite`, "bad");
    return row.outlier === null ? null : badge(`${figure(+row.outlier.toFixed(1))} σ`, row.outlier >= 5 && "warn");
  };
  const columns = [
    ["Tensor", parameterCell(() => item.id)],
    ["State", (row) => name(row.state)],
    ["Values", (row) => row.histogram && sparkHistogram(row.histogram, row.state)],
    ["Peak", (row) => figure(row.peak), "number"],
    ["On rank", (row) => row.peak_rank, "number"],
    ["Norm", (row) => figure(row.norm), "number"],
    ["Zeros", (row) => (row.zero_share === null ? null : `${figure(100 * row.zero_share)}%`), "number"],
    ["Update", (row) => figure(row.update_ratio), "number"],
    ["Outlier score", score, "number"],
  ];
  const list = async () => {
    const stats = await call(["checkpoints", item.id, "stats"], { query: { sort, page_size: OUTLIERS }, signal });
    return [corruption(stats), stats.items.length ? table(columns, stats.items) : empty("This step holds no tensors")];
  };
  const body = h("div.stack");
  const label = "Reading every tensor";
  const choose = (order) => {
    remember({ sort: (sort = order) });
    load(body, signal, label, list);
  };
  onRequest(
    body,
    signal,
    [item],
    ["Compare every tensor with the same tensor in the other layers.", "Find outliers"],
    label,
    list,
  );
  return card("Outliers", body, segmented("Sort by", ORDERS, sort, choose));
}

function jumps({ item, run: pending, signal }) {
  const body = h("div.stack");
  const section = card("Jumps in this run", body);
  section.hidden = true;
  const offer = (run) => {
    if (!run || run.steps.filter((step) => step.step !== null).length < 2) return;
    const idOf = (jump) => (run.steps.find((step) => step.step === jump.step) ?? item).id;
    const factor = (jump) =>
      jump.factor === null ? badge("not finite", "bad") : badge(`${figure(jump.factor)}×`, "warn");
    const columns = [
      ["Steps", (jump) => `${integer(jump.from_step)} → ${integer(jump.step)}`],
      ["Tensor", parameterCell(idOf)],
      ["State", (jump) => name(jump.state)],
      ["Statistic", (jump) => escaped(jump.figure.replace("_", "-"))],
      ["Before", (jump) => figure(jump.before), "number"],
      ["After", (jump) => figure(jump.after), "number"],
      ["On rank", (jump) => jump.peak_rank, "number"],
      ["Change", factor, "number"],
    ];
    section.hidden = false;
    onRequest(
      body,
      signal,
      run.steps,
      ["Follow every tensor across the steps.", "Find jumps"],
      "Reading every step",
      async () => {
        const series = await call(["runs", run.id, "stats"], { query: { page_size: 1 }, signal });
        const noJumps = notice(`No tensor jumps over ${counted(series.steps.length, "step")}.`, "good");
        const skipped = series.skipped.map((step) => notice(`Skipped: ${step.message}`));
        return [corruption(series), series.jumps.length ? table(columns, series.jumps) : noJumps, skipped];
      },
    );
  };
  pending.then(offer, () => {}); // without the run, the section stays hidden
  return section;
}
