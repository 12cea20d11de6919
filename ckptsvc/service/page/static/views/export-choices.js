// What the user has chosen on the export form. The URL holds it, and requests and commands are made from it.

import { OPTIONS, RUN_OPTIONS } from "../options.js";
import { remember } from "../route.js";

const AVERAGING = ["last", "weights", "average_with"];
/** The options in `first` are always shown, those in `without` never, and all others under "More options". */
export const AIMS = {
  model: {
    title: "Model to serve",
    about: "The weights, with the config and tokenizer",
    first: ["to", "dtype"],
    without: ["merge_lora", "last"],
  },
  adapter: {
    title: "Adapter",
    about: "Only what PEFT trained, to load onto its base",
    first: ["dtype"],
    without: ["merge_lora", "trainable_only", "allow_missing", ...AVERAGING],
  },
  merged: {
    title: "Merged model",
    about: "The base model with the LoRA adapter merged in",
    first: ["base", "to", "dtype"],
    without: ["merge_lora", "trainable_only", "last"],
  },
  average: {
    title: "Average",
    about: "The mean of this step and those before it",
    first: ["last", "weights", "to", "dtype"],
    without: ["merge_lora", "average_with"],
  },
  state: {
    title: "Full state",
    about: "The weights and the optimizer's state, by name",
    first: ["dtype"],
    without: ["merge_lora", ...AVERAGING],
  },
  resume: {
    title: "Checkpoint to resume",
    about: "For DeepSpeed or FSDP, on any number of ranks",
    first: ["to", "world_size", "stage"],
    without: [],
  },
};
const SET_ELSEWHERE = ["adapter", "optimizer", "key"]; // by the aim, and in the heading
const FOR_DEEPSPEED = ["stage", "ds_config"];
const KEPT_ACROSS_AIMS = ["dtype", "assets_from", "shard_dirs", "tp_rules"];

export class Choices {
  #typed;
  #key;

  /** `offer` is the answer of the aims route. */
  constructor(item, offer, query, key) {
    Object.assign(this, { item, offer, runSteps: [] });
    this.#key = key;
    const isOffered = offer.aims.some(({ name }) => name === query.aim);
    this.aim = isOffered ? query.aim : offer.aims[0].name;
    this.#typed = isOffered || !query.aim ? parsed(query.options) : {};
    this.scope = ["range", "run"].includes(query.steps) ? query.steps : "one";
    this.ends = { first: query.first, final: query.final };
  }

  chooseAim(aim) {
    this.aim = aim;
    this.#typed = Object.fromEntries(Object.entries(this.#typed).filter(([name]) => KEPT_ACROSS_AIMS.includes(name)));
    this.#remember();
  }

  chooseSteps(scope, ends = {}) {
    this.scope = scope;
    Object.assign(this.ends, ends);
    this.#remember();
  }

  /** `value` is a boolean for a switch, and otherwise text. A list has one entry on each line. */
  set(name, value) {
    this.#typed[name] = value;
    this.#remember();
  }

  value({ name, kind, default: usual }) {
    const preset = this.#preset[name] ?? usual;
    const start = kind === "switch" ? preset : [preset ?? ""].flat().join("\n");
    return typeof this.#typed[name] === typeof start ? this.#typed[name] : start;
  }

  /** Takes the run's current steps, and tells whether they differ from before. */
  follow(run) {
    const before = JSON.stringify([this.isRunKnown, this.runSteps]);
    Object.assign(this, { isRunKnown: true, runSteps: run?.steps ?? [] });
    return before !== JSON.stringify([this.isRunKnown, this.runSteps]);
  }

  /** All options that may be given for this aim. */
  get declared() {
    if (this.aim === "resume") {
      const isDcp = this.value(RUN_OPTIONS.to) === "dcp";
      const ofRun = Object.values(RUN_OPTIONS).filter(({ name }) => !(isDcp && FOR_DEEPSPEED.includes(name)));
      return [...ofRun, ...Object.values(OPTIONS).filter(({ name, forReshard }) => forReshard && name !== "key")];
    }
    const without = [...SET_ELSEWHERE, ...AIMS[this.aim].without, !this.offer.quantized && "dequantize"];
    return Object.values(OPTIONS)
      .filter(({ name }) => !without.includes(name))
      .map((option) => (option.name === "to" && this.aim === "state" ? withoutChoice(option, "torch") : option));
  }

  /** The names of the options that matter most, for this aim and this checkpoint. */
  get prominent() {
    const { missing, quantized } = this.offer;
    const isWholeModel = ["model", "average"].includes(this.aim);
    const needsBase = isWholeModel && (missing || this.#preset.merge_lora);
    const lacks = missing?.names.length && !this.#preset.merge_lora;
    const needed = [
      needsBase && "base",
      lacks && "allow_missing",
      quantized && "dequantize",
      this.item.problem?.option,
    ];
    return [...new Set([...AIMS[this.aim].first, ...needed.filter(Boolean)])];
  }

  /** The options that differ from their defaults, by name. */
  get given() {
    const declared = this.declared;
    const fixed = Object.entries(this.#preset).filter(([, value]) => value === true);
    const given = Object.fromEntries(fixed);
    for (const option of declared) {
      const value = cleaned(option, this.value(option));
      delete given[option.name];
      if (value !== false && String(value) !== "" && value !== option.default) given[option.name] = value;
    }
    return { ...given, ...(this.#key && { key: this.#key }) };
  }

  /** The given options that name a path on the server. Only a job takes those. */
  get paths() {
    const given = this.given;
    return this.declared.filter(({ name, needsJob }) => needsJob && name in given);
  }

  get isOneStep() {
    return this.scope === "one" || (this.isRunKnown && this.runSteps.length < 2);
  }

  /** The positions in the run of a range's two ends, in the order in which they were chosen. */
  get range() {
    const position = (id) => this.runSteps.findIndex((step) => step.id === id);
    const final = position(this.ends.final) < 0 ? position(this.item.id) : position(this.ends.final);
    return { first: Math.max(0, position(this.ends.first)), final: Math.max(0, final) };
  }

  /** The steps to export, oldest first, and how many of those chosen cannot be. */
  get steps() {
    if (this.isOneStep) return { steps: [this.item], unopened: 0, tooEarly: 0 };
    const given = this.given;
    const [low, high] = Object.values(this.range).sort((a, b) => a - b);
    const chosen = this.scope === "run" ? this.runSteps : this.runSteps.slice(low, high + 1);
    const opening = chosen.filter((step) => step.health === "ok" || step.problem?.option in given);
    const numbers = [...new Set(this.runSteps.map(({ step }) => step).filter((step) => step !== null))];
    const earliest = numbers[Number(given.last) - 1] ?? Infinity;
    const steps = given.last > 1 ? opening.filter(({ step }) => step !== null && step >= earliest) : opening;
    return { steps, unopened: chosen.length - opening.length, tooEarly: opening.length - steps.length };
  }

  /** The body of the request that starts the job. */
  get job() {
    const body = { checkpoints: this.steps.steps.map(({ id }) => id), options: {} };
    if (this.aim === "resume") body.reshard = {};
    for (const [name, value] of Object.entries(this.given)) {
      const isOfRun = this.aim === "resume" && name in RUN_OPTIONS;
      const isNumber =
        (name === "stage" || (OPTIONS[name] ?? RUN_OPTIONS[name]).kind === "number") && /^\d+$/.test(value);
      (isOfRun ? body.reshard : body.options)[name] = isNumber ? Number(value) : value;
    }
    return body;
  }

  get #preset() {
    return this.offer.aims.find(({ name }) => name === this.aim).options;
  }

  #remember() {
    const options = Object.keys(this.#typed).length > 0 && JSON.stringify(this.#typed);
    const { first, final } = this.scope === "range" ? this.ends : {};
    remember({ aim: this.aim, options, steps: this.scope !== "one" && this.scope, first, final });
  }
}

const withoutChoice = (option, choice) => ({ ...option, choices: option.choices.filter((each) => each !== choice) });

function cleaned({ kind }, value) {
  if (kind === "switch") return value;
  if (kind !== "list") return value.trim();
  return value
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
}

function parsed(text) {
  try {
    return { ...JSON.parse(text) };
  } catch {
    return {};
  }
}
