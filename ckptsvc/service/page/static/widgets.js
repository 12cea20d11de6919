// The pieces that views share: cards, tables, and the empty, loading and error states.

import { h } from "./dom.js";
import { escaped, integer } from "./format.js";
import { following, parameterLink } from "./route.js";
import { inPageWords } from "./wording.js";

const ROWS_AT_ONCE = 100;

export function card(title, body, ...actions) {
  return h("section.card", h("header", h("h2", title), h("div.actions", actions)), body);
}

export const name = (text) => h("span.name", escaped(text));

/** A name that wraps after a dot or a slash. */
export function longName(text) {
  const parts = escaped(text).split(/(?<=[./])/);
  return h(
    "span.name",
    parts.map((part, at) => [at > 0 && h("wbr"), part]),
  );
}

export const parameterAnchor = (id, parameter, state) =>
  following(() => parameterLink(id, parameter, state), h("a", longName(parameter)));
export const badge = (text, tone) => h("span.badge", { class: tone }, text);
export const notice = (text, tone = "warn") => h("p.notice", { class: tone }, escaped(text));
/** A problem or a warning from the server. */
export const serverNotice = (said, tone) => notice(inPageWords(said), tone);
export const button = (label, onclick, kind) => h("button", { type: "button", class: kind, onclick }, label);
export const empty = (title, ...rest) =>
  h(
    "div.state",
    h("strong", title),
    rest.map((part) => h("div", part)),
  );
export const loading = (label) => h("div.state.loading", { role: "status" }, h("i"), label);

/** A notice of a report's failed checksums. Its statistics are then not reliable. */
export function corruption({ corrupt: [first, ...rest] }) {
  const others = rest.length ? ` So do ${integer(rest.length)} more. The overview's Health lists them.` : "";
  return first && serverNotice(first + others, "bad");
}

export function failure(error, retry) {
  const again = retry && button("Try again", retry);
  return h(
    "div.state.failure",
    { role: "alert" },
    h("strong", "That did not work"),
    h("div", escaped(inPageWords(error))),
    again,
  );
}

/** Renders a long list a few rows at a time. Returns the button that adds more. */
export function paginated(parent, items, render) {
  let shown = 0;
  const more = button("", show, "more");
  function show() {
    parent.append(...items.slice(shown, (shown += ROWS_AT_ONCE)).map(render));
    more.hidden = shown >= items.length;
    more.textContent = more.hidden ? "" : `Show more (${integer(items.length - shown)} left)`;
  }
  show();
  return more;
}

/** Each column is [heading, cell(item), class]. */
export function table(columns, items) {
  const body = h("tbody");
  const more = paginated(body, items, (item) =>
    h(
      "tr",
      columns.map(([, cell, kind]) => h("td", { class: kind }, [cell(item) ?? "–"])),
    ),
  );
  const head = h(
    "tr",
    columns.map(([heading, , kind]) => h("th", { class: kind, scope: "col" }, heading)),
  );
  return h("div.scroll", h("table", h("thead", head), body), more);
}

/** Buttons to choose one of a few values. Each option is a value or [value, label]. */
export function segmented(label, options, chosen, onchoose) {
  const buttons = options.map((option) => {
    const [value, text] = Array.isArray(option) ? option : [option, option];
    const onclick = (event) => {
      for (const other of buttons) other.setAttribute("aria-pressed", other === event.currentTarget);
      onchoose(value);
    };
    return h("button", { type: "button", "aria-pressed": String(value === chosen), onclick }, escaped(text));
  });
  return h("div.segmented", { role: "group", "aria-label": label }, buttons);
}

export function facts(entries, kind = "facts") {
  const known = entries.filter((entry) => entry && entry[1] !== null && entry[1] !== undefined);
  return h(
    "dl",
    { class: kind },
    known.map(([term, value]) => h("div", h("dt", term), h("dd", [value]))),
  );
}
