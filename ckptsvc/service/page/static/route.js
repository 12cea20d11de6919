// The URL holds the state of a view, so any view can be shared: #/c/ID/VIEW?name=value

const CARRIED = ["key", "name", "state", "q", "sort", "with", "with_key"];
const targets = new WeakMap();

export function current() {
  const [path, query = ""] = location.hash.slice(2).split(/\?(.*)/s);
  const [section, id, view = "overview"] = path.split("/");
  return { section, id, view, query: Object.fromEntries(new URLSearchParams(query)) };
}

export function link(id, view = "overview", query = {}) {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#/c/${id}/${view}${text && `?${text}`}`;
}

/** A link that carries the user's current choices. What a step is compared with does not apply to another step. */
export function linkWithChoices(id, view, changes = {}) {
  const here = current();
  const names = CARRIED.filter((name) => id === here.id || !name.startsWith("with"));
  return link(id, view, { ...Object.fromEntries(names.map((name) => [name, here.query[name]])), ...changes });
}

/** Without a `state`, the chosen one is kept. */
export function parameterLink(id, name, state = current().query.state) {
  return linkWithChoices(id, "parameter", { name, state: state === "weight" ? "" : state });
}

/** Keeps the anchor's href equal to `target()` as the user's choices change. */
export function following(target, anchor) {
  targets.set(anchor, target);
  anchor.setAttribute("href", target());
  return anchor;
}

function updateLinks() {
  for (const anchor of document.querySelectorAll("a")) {
    if (targets.has(anchor)) anchor.setAttribute("href", targets.get(anchor)());
  }
}
addEventListener("hashchange", updateLinks);

/** Stores a choice in the URL without redrawing the view. */
export function remember(changes) {
  const { id, view, query } = current();
  history.replaceState(null, "", link(id, view, { ...query, ...changes }));
  updateLinks();
}
