// What the current choices would give, with the buttons that download it or start its job.

import { call, url } from "../api.js";
import { fill, h } from "../dom.js";
import { downloadLink, randomId } from "../download.js";
import { bytes, counted, escaped, stepLabel } from "../format.js";
import { Loader } from "../loader.js";
import { session } from "../session.js";
import { card, loading, name, notice, paginated, serverNotice, table } from "../widgets.js";
import { inPageWords } from "../wording.js";
import { Commands } from "./export-commands.js";

const TYPING_MILLISECONDS = 150; // planning a large model is slow, so not every keystroke starts it

export class ExportResult {
  #commands = new Commands();

  /** `onRefused` gets the name of the option that the server objects to, or nothing. */
  constructor(choices, signal, onRefused) {
    Object.assign(this, { choices, viewSignal: signal, onRefused, loader: new Loader(signal) });
    this.node = this.loader.node;
  }

  show() {
    const { choices, loader } = this;
    if (!choices.isOneStep && !choices.isRunKnown) return loader.show(null, loading("Listing the run's steps"));
    // The choices as they are now. Everything below is made from this value, so a late answer cannot mix two.
    const { aim, given, job, paths, offer, item } = choices;
    const request = { aim, given, job, paths, offer, item, ...choices.steps };
    const versions = (given.last ? choices.runSteps : request.steps).map(({ version }) => version);
    const key = [aim, job, request.unopened, request.tooEarly, versions];
    loader.load(key, "Planning the export", (signal) => this.#content(request, signal));
  }

  async #content(request, signal) {
    const refused = (said) => card("Result", h("div.stack", serverNotice(said, "bad"), caveats(request, null)));
    this.onRefused();
    if (!request.steps.length) return refused("None of the chosen steps can be exported.");
    if (request.aim === "average" && !request.given.last) {
      this.onRefused("last");
      return refused("Give the number of steps to average.");
    }
    await new Promise((resolve) => setTimeout(resolve, TYPING_MILLISECONDS));
    try {
      const route = ["checkpoints", request.steps.at(-1).id, request.aim === "resume" ? "reshard" : "export"];
      const preview = request.paths.length ? null : await call(route, { query: request.given, signal });
      return [this.#summary(request, preview), await this.#commands.card(request, preview, signal)];
    } catch (error) {
      if (signal.aborted || ![403, 404, 409, 422].includes(error.status)) throw error;
      this.onRefused(error.option);
      return refused(error);
    }
  }

  #summary(request, preview) {
    const { steps, given } = request;
    const complaint = h("div", { role: "alert" });
    const onRefused = (error) => {
      fill(complaint, error && serverNotice(error, "bad"));
      if (complaint.isConnected) this.onRefused(error?.option);
      if (error) complaint.scrollIntoView({ block: "nearest" });
    };
    const canDownload = steps.length === 1 && Boolean(preview?.files);
    const link = (selector, path, ...children) =>
      downloadLink(selector, { href: url(["checkpoints", steps[0].id, ...path], given), onRefused }, children);
    const file = (file) => (canDownload ? link("a", ["files", file.name], name(file.name)) : name(file.name));
    const columns = [
      ["File", file],
      ["Size", ({ size }) => bytes(size), "number"],
    ];
    const body = h(
      "div.stack",
      caveats(request, preview),
      h(
        "div.actions",
        canDownload && link("a.button.primary", ["export.tar"], "Download as one archive"),
        jobButton(request.job, !canDownload, this.viewSignal, onRefused),
      ),
      complaint,
      h("p.help", aboutJob(request)),
      steps.length > 1 && preview && h("p.muted", `The last one, ${stepLabel(steps.at(-1))}, gives:`),
      preview?.files && table(columns, preview.files),
      preview?.settings && settingsTable(preview.settings),
      preview?.notes.map((text) => h("p.help", escaped(inPageWords(text)))),
    );
    return card("Result", body, h("span.muted", amount(request, preview)));
  }
}

function amount({ steps }, preview) {
  const count = steps.length > 1 && counted(steps.length, "step");
  if (!preview) return count;
  const size = `${count || !preview.files ? "about " : ""}${bytes(preview.size * steps.length)}`;
  return `${count || counted(preview.files?.length ?? preview.file_count, "file")}, ${size}`;
}

function aboutJob({ aim, steps, paths }) {
  const needsJob =
    (paths.length && `Only a job takes “${paths[0].label}”, and it checks the options when it runs. `) ||
    (aim === "resume" && "A checkpoint to resume needs a job. ") ||
    (steps.length > 1 && "Several steps need a job. ");
  const job =
    session.access === "write"
      ? "A job writes to the server's output folder, and goes on if you close this page."
      : "This token may only read. To start a job, sign in with one that may write.";
  return [needsJob, job];
}

function settingsTable(settings) {
  const columns = [
    ["The resuming run's DeepSpeed config needs", ([key]) => name(key)],
    ["Value", ([, value]) => name(JSON.stringify(value)), "number"],
  ];
  return Object.keys(settings).length > 0 && table(columns, Object.entries(settings));
}

function caveats(request, preview) {
  const { offer, unopened, tooEarly, given } = request;
  const leftOut = (count, reason) => count > 0 && notice(`Left out: ${counted(count, "step")} ${reason}.`);
  return [
    offer.missing && missingWeights(request, preview),
    leftOut(unopened, "that cannot be opened"),
    leftOut(tooEarly, `with too few earlier ones for an average of ${given.last}`),
    (preview ?? offer).warnings.map((text) => serverNotice(text)),
  ];
}

function missingWeights({ offer, given, aim }, preview) {
  const { names, all_named: allNamed } = offer.missing;
  const count = names.length
    ? `${allNamed ? "" : "at least "}${counted(names.length, "weight")}`
    : "the frozen weights";
  const isHarmless = preview?.lacks_weights === false;
  let consequence = "";
  if (given.adapter) consequence = "An adapter does not need them.";
  else if (isHarmless) consequence = given.base ? "They come from the base model." : "This export does not need them.";
  else if (aim === "resume") consequence = "The resuming script must load them itself.";
  else if (preview) consequence = "So does this export, and from_pretrained would fill them with random values.";
  const list = h("ul");
  const more = paginated(list, names, (each) => h("li", name(each)));
  const unserved =
    offer.base_name && !offer.base && ` Its base model, ${escaped(offer.base_name)}, was not found on this server.`;
  return h(
    "div.notice.missing",
    { class: isHarmless ? "plain" : "warn" },
    h("p", h("strong", `The checkpoint lacks ${count} of the model.`), " ", consequence, !isHarmless && unserved),
    names.length > 0 && h("details", h("summary", allNamed ? "Their names" : "The names that are known"), list, more),
  );
}

function jobButton(body, isPrimary, viewSignal, onRefused) {
  const onclick = async () => {
    start.disabled = true;
    onRefused(null);
    try {
      const job = await submit(body);
      if (!viewSignal.aborted) location.hash = `#/jobs/${job.id}`;
    } catch (error) {
      const isLost = error.code === "unreachable";
      onRefused(isLost ? "No answer came, so the job may have started. Try again: it will not start twice." : error);
      start.disabled = false;
    }
  };
  const about = { type: "button", class: isPrimary && "primary", disabled: session.access !== "write", onclick };
  const start = h("button", about, "Start a job");
  return start;
}

/** The same request keeps its Idempotency-Key until the server has answered it, also across a reload. */
async function submit(body) {
  const slot = `ckptsvc.job ${JSON.stringify(body)}`;
  const key = sessionStorage.getItem(slot) ?? randomId();
  sessionStorage.setItem(slot, key);
  const job = await call(["jobs"], { method: "POST", body, headers: { "Idempotency-Key": key } });
  sessionStorage.removeItem(slot);
  return job;
}
