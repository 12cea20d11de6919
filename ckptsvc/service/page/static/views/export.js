// Exporting a step: downloads that are assembled on the fly, or a conversion job on the server.

import { call, callAll, url } from "../api.js";
import { fill, h } from "../dom.js";
import { bytes, counted } from "../format.js";
import { session } from "../session.js";
import { card, load, name, notice, segmented, table } from "../widgets.js";

const DTYPES = ["fp32", "bf16", "fp16"];

export function exportView({ item, signal }) {
  const lacking = `The trainer never stored ${counted(item.missing.length, "weight")} of this model, so these files lack them.`;
  return [item.missing.length > 0 && notice(lacking), h("div.pair", downloads(item, signal), conversion(item))];
}

function downloads(item, signal) {
  const body = h("div");
  const show = (dtype) =>
    load(body, signal, "Planning the files", async () => {
      const query = { dtype, allow_missing: item.missing.length > 0 };
      const files = await callAll(["checkpoints", item.id, "files"], { query, signal });
      const href = (file) => url(["checkpoints", item.id, "files", file.name], query);
      const columns = [
        ["File", (file) => h("a", { href: href(file), download: true }, name(file.name))],
        ["Size", (file) => bytes(file.size), "number"],
      ];
      return table(columns, files.items);
    });
  return card("Download", show("fp32"), segmented("Type of the downloaded weights", DTYPES, "fp32", show));
}

function conversion(item) {
  if (session.access !== "write") {
    return card(
      "Convert on the server",
      h("p.muted", "This token may only read. Sign out, and in again with one that may write."),
    );
  }
  let dtype = "fp32";
  const choice = (key, label) => h("label.check", h("input", { type: "checkbox", name: key }), label);
  const complaint = h("div", { role: "alert" });
  const submit = h("button.primary", "Start the job");
  const onsubmit = async (event) => {
    event.preventDefault();
    const ticked = [...new FormData(event.target).keys()].map((key) => [key, true]);
    submit.disabled = true;
    try {
      await call(["jobs"], {
        method: "POST",
        body: { checkpoints: [item.id], options: { dtype, ...Object.fromEntries(ticked) } },
      });
      location.hash = "#/jobs";
    } catch (error) {
      fill(complaint, notice(error.message, "bad"));
      submit.disabled = false;
    }
  };
  const form = h(
    "form.stack",
    { onsubmit },
    h("p.muted", "Writes a safetensors folder under the server's output root, and goes on if you close this page."),
    item.states.length > 0 && choice("optimizer", "With the optimizer's state"),
    item.groups.length > 0 && choice("trainable_only", "Only the trainable parameters"),
    item.missing.length > 0 && choice("allow_missing", "Even though weights are missing"),
    complaint,
    h("div", submit),
  );
  return card(
    "Convert on the server",
    form,
    segmented("Type of the converted weights", DTYPES, dtype, (type) => (dtype = type)),
  );
}
