// The controls of the export form. Each option's is made from its declaration.

import { callAll } from "../api.js";
import { fill, h, keepsFocus } from "../dom.js";
import { escaped, stepLabel } from "../format.js";
import { Loader } from "../loader.js";
import { segmented } from "../widgets.js";

const SCOPES = [
  ["one", "This step"],
  ["range", "A range"],
  ["run", "The whole run"],
];

export class OptionControls {
  node = h("div.fields");
  #fields = new Map();
  #more = null;

  constructor(choices, signal, onChange) {
    Object.assign(this, { choices, signal, onChange });
  }

  draw() {
    const { declared, prominent } = this.choices;
    this.#fields = new Map(declared.map((option) => [option.name, this.#field(option)]));
    const others = declared.filter(({ name }) => !prominent.includes(name));
    others.sort((a, b) => a.needsJob - b.needsJob);
    const given = this.choices.given;
    const open = this.#more?.open || others.some(({ name }) => name in given);
    const fields = others.map(({ name }) => this.#fields.get(name));
    this.#more = h("details.more-options", { open }, h("summary", "More options"), h("div.fields", fields));
    fill(
      this.node,
      prominent.map((name) => this.#fields.get(name)),
      this.#more,
    );
  }

  /** Marks the control that the server's refusal is about. Without a name, it clears the mark. */
  pointTo(name) {
    for (const [other, field] of this.#fields) field.classList.toggle("refused", other === name);
    if (this.#more.contains(this.#fields.get(name) ?? null)) this.#more.open = true;
  }

  #field(option) {
    const { name, label, kind } = option;
    const value = this.choices.value(option);
    const set = (chosen) => {
      this.choices.set(name, chosen);
      if (this.choices.declared.length !== this.#fields.size) this.draw();
      this.onChange();
    };
    const about = { id: `option-${name}`, "aria-describedby": `help-${name}` };
    const extra = [
      kind === "list" && !option.isModel && " One on each line.",
      option.needsJob && " A path on the server.",
    ];
    const help = h("p.help", { id: `help-${name}` }, option.help, extra);
    if (kind === "switch") {
      const onchange = (event) => set(event.target.checked);
      return h(
        "div.field",
        h("label.check", h("input", { ...about, type: "checkbox", checked: value, onchange }), label),
        help,
      );
    }
    if (kind === "choice") {
      const choices = option.default === null ? [["", "default"], ...option.choices] : option.choices;
      return h("div.field", h("span.label", label), keepsFocus(about.id, segmented(label, choices, value, set)), help);
    }
    const control = option.isModel ? this.#modelPicker(option, about, value, set) : textBox(option, about, value, set);
    return h("div.field", h("label.label", { for: about.id }, label), control, help);
  }

  #modelPicker({ kind }, about, value, set) {
    return new Loader(this.signal, h("div.picker")).load([], "Listing the models", async (signal) => {
      const { items: runs } = await callAll(["runs"], { signal });
      const chosen = value.split("\n").filter(Boolean);
      const entry = (id, text) => h("option", { value: id, selected: chosen.includes(id) }, escaped(text));
      const ofRun = ({ name, checkpoints: ids }) =>
        ids.length === 1
          ? entry(ids[0], name)
          : h(
              "optgroup",
              { label: escaped(name) },
              ids.map((id) => entry(id, id.replace(/-\w+$/, ""))),
            );
      const gone = chosen.filter((id) => !runs.some((run) => run.checkpoints.includes(id)));
      const onchange = (event) => set([...event.target.selectedOptions].map((each) => each.value).join("\n"));
      return h(
        "select",
        { ...about, multiple: kind === "list", onchange },
        kind !== "list" && entry("", "None"),
        gone.map((id) => entry(id, id)),
        runs.map(ofRun),
      );
    });
  }
}

function textBox({ kind, metavar }, about, value, set) {
  const oninput = (event) => set(event.target.value);
  const common = { ...about, placeholder: metavar, spellcheck: "false", autocapitalize: "off", oninput };
  if (kind === "list") return h("textarea", { ...common, rows: 1 }, value);
  return h("input", { ...common, value, inputmode: kind === "number" && "numeric" });
}

/** Nothing for a run of one step. */
export function stepControls(choices, onChange) {
  if (choices.runSteps.length < 2) return null;
  const ends = h("div.ends");
  const end = (which, label) => {
    const onchange = (event) => {
      choices.chooseSteps("range", { [which]: event.target.value });
      onChange();
    };
    const at = choices.range[which];
    const entry = (step, index) => h("option", { value: step.id, selected: index === at }, stepLabel(step));
    const select = h("select", { id: `end-${which}`, onchange }, choices.runSteps.map(entry));
    return h("div", h("label.muted", { for: select.id }, label), keepsFocus(select.id, select));
  };
  const showEnds = () => fill(ends, choices.scope === "range" && [end("first", "From"), end("final", "To")]);
  const choose = (scope) => {
    choices.chooseSteps(scope);
    showEnds();
    onChange();
  };
  showEnds();
  const scopes = keepsFocus("scope", segmented("Steps", SCOPES, choices.scope, choose));
  return h("div.field", h("span.label", "Steps"), scopes, ends);
}
