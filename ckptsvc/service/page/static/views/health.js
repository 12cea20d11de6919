// Verifying one step, and what that found.

import { call } from "../api.js";
import { h } from "../dom.js";
import { bytes, counted, integer, rankNoun } from "../format.js";
import { LargeRead } from "../large-read.js";
import { keepVerification, verificationOf } from "../registry.js";
import { badge, button, card, name, notice, paginated, parameterAnchor, serverNotice, table } from "../widgets.js";

const CODES = {
  nan: "NaN",
  inf: "infinity",
  negative_second_moment: "negative second moment",
  copy_mismatch: "differs from the model's copy",
  replica_mismatch: "differs between ranks",
};
const SHOWN_ABOVE = ["metadata", "weights_not_stored", "optimizer_unavailable"];

export function healthCard({ item, key, signal, showHealth }) {
  const label = "Checking every checksum and value";
  const offer = item.not_checked
    ? "Only part of the metadata has been checked."
    : "Only the metadata has been checked.";
  const read = new LargeRead(signal, { offer, action: "Verify", label, key });
  const verify = async (signal) => {
    const result = await call(["checkpoints", item.id, "verify"], { query: { key }, signal });
    keepVerification(item, key, result);
    showHealth();
    again.hidden = false;
    return findings(item, result);
  };
  const known = verificationOf(item, key);
  const again = button(known || item.health !== "incomplete" ? "Verify again" : "Verify", () =>
    read.loader.reload([], label, verify),
  );
  if (known) read.loader.show([], findings(item, known));
  else if (item.health === "incomplete") {
    // It waits for a click: by the time of the request, a large step may be complete.
    const saving = h("p.muted", "If the trainer is still saving this step, it opens here when that is done.");
    read.loader.show([], [serverNotice(item.problem), saving]);
  } else {
    again.hidden = true;
    read.load([item], null, verify);
  }
  return card("Health", read.node, again);
}

function findings(item, result) {
  const located = result.findings.filter((finding) => finding.first_position);
  const isNew = (finding) => !finding.first_position && !SHOWN_ABOVE.includes(finding.code);
  const others = new Map(result.findings.filter(isNew).map((finding) => [finding.message, finding]));
  const errors = result.findings.filter((finding) => finding.severity === "fault").length;
  const tone = (finding) => (finding.severity === "fault" ? "bad" : "warn");
  const unchecked = !result.checked_bytes
    ? " The format has no checksums, so only the values were checked."
    : result.unchecked_bytes
      ? ` ${bytes(result.unchecked_bytes)} of it has no checksum.`
      : "";
  const read = `${counted(result.tensor_count, "tensor")}, ${bytes(result.checked_bytes + result.unchecked_bytes)}`;
  const columns = [
    ["Finding", (finding) => badge(CODES[finding.code] ?? finding.code, tone(finding))],
    ["Parameter", (finding) => parameterAnchor(item.id, finding.parameter, finding.state)],
    ["State", (finding) => name(finding.state)],
    ["Count", (finding) => integer(finding.count), "number"],
    ["First at", (finding) => `[${finding.first_position.join(", ")}]`, "number"],
    [`On ${rankNoun(item)}`, (finding) => finding.rank, "number"],
    ["File", (finding) => finding.file && name(finding.file), "wrap"],
  ];
  const sentences = h("div.stack");
  const more = paginated(sentences, [...others.values()], (finding) => serverNotice(finding, tone(finding)));
  return [
    result.verdict === "intact" && notice(`Intact. No errors in ${read}.${unchecked}`, "good"),
    errors > 0 &&
      notice(`${item.health === "ok" ? "Not intact" : "This step does not open"}: ${counted(errors, "error")}.`, "bad"),
    located.length > 0 && table(columns, located),
    sentences,
    more,
  ];
}
