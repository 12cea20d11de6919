// The command line, curl and Python that do what the export form does.

import { call, url } from "../api.js";
import { fill, h } from "../dom.js";
import { OPTIONS, RUN_OPTIONS } from "../options.js";
import { session } from "../session.js";
import { button, card, segmented } from "../widgets.js";

const TOKEN_VARIABLE = "CKPTSVC_TOKEN";
const COPIED_MILLISECONDS = 1500;

export class Commands {
  #chosen = "Command line";

  /** `preview` is null if the options name paths on the server. */
  async card(request, preview, signal) {
    const isDownload = request.steps.length === 1 && preview?.files;
    const token = session.tokens ? ` Set ${TOKEN_VARIABLE} to your token.` : "";
    const texts = {
      "Command line": [await commandLine(request, preview, signal), "Run it where these paths exist."],
      curl: isDownload
        ? [curlDownload(request, preview), `It downloads the archive and unpacks it.${token}`]
        : [curlJob(request), `It starts the job.${token}`],
    };
    if (isDownload && preview.loader && !preview.lacks_weights) {
      const about = preview.revision ? `It downloads from this server.${token}` : "Run the curl command first.";
      texts.from_pretrained = [python(request, preview), about];
    }
    const [code, help] = [h("pre.command", { tabindex: 0 }), h("p.help")];
    const show = (kind) => [code, help].forEach((node, at) => fill(node, texts[kind][at]));
    const shown = this.#chosen in texts ? this.#chosen : "Command line";
    show(shown);
    const kinds = segmented("Kind of command", Object.keys(texts), shown, (kind) => show((this.#chosen = kind)));
    return card("The same as code", h("div.stack", h("div.bar", kinds, copyButton(code)), code, help));
  }
}

function copyButton(code) {
  const copy = button("Copy", () => {
    getSelection().selectAllChildren(code);
    // navigator.clipboard exists only with HTTPS or on localhost.
    if (!document.execCommand("copy")) return;
    getSelection().removeAllRanges();
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), COPIED_MILLISECONDS);
  });
  return copy;
}

/** One word for a POSIX shell, whatever it holds. */
const quoted = (word) => (/^[\w/-][\w@%+=:,./-]*$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`);
const absolute = (href) => new URL(href, location.href).href;

async function commandLine({ aim, given, steps, item, offer }, preview, signal) {
  const pathOf = async (id) => (await call(["checkpoints", id], { signal })).path;
  const flags = [];
  for (const [name, value] of Object.entries(given)) {
    const { flag, isModel } = OPTIONS[name] ?? RUN_OPTIONS[name];
    for (const each of [value].flat()) {
      const word = isModel ? await pathOf(each) : each;
      flags.push(word === true ? flag : `${flag}${word.startsWith("-") ? "=" : " "}${quoted(word)}`);
    }
  }
  // A folder that holds both a model and steps means the newest step, so the server names a file of the model.
  const sourceOf = async ({ id, path, step, format }) => {
    if (id === item.id) return offer.source;
    const mayHoldSteps =
      ["safetensors", "torch"].includes(format) && (step === null || steps.some((s) => s.path.startsWith(`${path}/`)));
    return mayHoldSteps ? (await call(["checkpoints", id, "aims"], { signal })).source : path;
  };
  const lines = [];
  for (const step of steps) {
    const output = steps.length > 1 ? `exports/${step.id}` : (preview?.folder ?? step.id);
    const paths = [await sourceOf(step), output].map(quoted);
    lines.push(["ckptsvc", aim === "resume" ? "reshard" : "convert", ...paths, ...flags].join(" "));
  }
  return lines.join("\n");
}

const curl = () => `curl -f${session.tokens ? ` -H "Authorization: Bearer $${TOKEN_VARIABLE}"` : ""}`;

function curlDownload({ steps: [step], given }, { folder }) {
  const [address, file] = [absolute(url(["checkpoints", step.id, "export.tar"], given)), `${folder}.tar`].map(quoted);
  return `${curl()} -o ${file} ${address} &&\ntar -xf ${file}`;
}

function curlJob({ job }) {
  const address = quoted(absolute(url(["jobs"])));
  return `${curl()} ${address} -H 'Content-Type: application/json' -d ${quoted(JSON.stringify(job))}`;
}

function python({ steps: [step], given, offer }, { loader, revision, folder }) {
  const literal = JSON.stringify; // JSON's strings are Python's too
  const isBaseServed = given.adapter && offer.base;
  const usesHub = revision || isBaseServed;
  const token = session.tokens ? `os.environ[${literal(TOKEN_VARIABLE)}]` : "False"; // or the user's Hub token is sent
  const source = revision
    ? `snapshot_download(\n    ${literal(step.id)},\n    revision=${literal(revision)},\n    **server,\n)`
    : literal(folder);
  const base = isBaseServed
    ? `snapshot_download(${literal(offer.base)}, **server)`
    : literal(offer.base_name ?? "BASE_MODEL");
  const lines = [
    usesHub && session.tokens && "import os",
    usesHub && "from huggingface_hub import snapshot_download",
    given.adapter && "from peft import PeftModel",
    `from ${loader.library} import ${loader.name}\n`,
    usesHub && `server = dict(endpoint=${literal(absolute("hub"))}, token=${token})`,
    `folder = ${source}`,
    given.adapter && `base = ${loader.name}.from_pretrained(${base})`,
    `model = ${given.adapter ? "PeftModel.from_pretrained(base, " : `${loader.name}.from_pretrained(`}folder)`,
  ];
  return lines.filter(Boolean).join("\n");
}
