// The URL holds the state of a view, so any view can be shared: #/c/ID/VIEW?name=value

export function current() {
  const [path, query = ""] = location.hash.slice(2).split(/\?(.*)/s);
  const [section, id, view = "overview"] = path.split("/");
  return { section, id, view, query: Object.fromEntries(new URLSearchParams(query)) };
}

export function link(id, view = "overview", query = {}) {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#/c/${id}/${view}${text && `?${text}`}`;
}

export function parameterLink(id, name, state) {
  return link(id, "parameter", { name, state: state === "weight" ? "" : state, q: current().query.q });
}

/** Stores a choice in the URL without redrawing the view. */
export function remember(changes) {
  const { id, view, query } = current();
  history.replaceState(null, "", link(id, view, { ...query, ...changes }));
}
