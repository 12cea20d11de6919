// The HTTP API. Paths are relative, so that the page also works behind a proxy's prefix.

const TOKEN = "ckptsvc.token";

export class Problem extends Error {
  constructor(status, code, detail) {
    super(detail);
    Object.assign(this, { status, code });
  }
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  clear: () => sessionStorage.removeItem(TOKEN),
};

/** url(["checkpoints", id], {dtype}) encodes each segment, so a name may hold any character. */
export function url(segments, query = {}) {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `v1/${segments.map(encodeURIComponent).join("/")}${text && `?${text}`}`;
}

export async function call(segments, { query, method = "GET", body, signal } = {}) {
  const headers = {};
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  if (body) headers["Content-Type"] = "application/json";
  let response;
  try {
    response = await fetch(url(segments, query), { method, headers, signal, body: body && JSON.stringify(body) });
  } catch (error) {
    if (signal?.aborted) throw error;
    throw new Problem(0, "unreachable", "The server does not answer. Check that ckptsvc serve is still running.");
  }
  if (response.ok) return response.status === 204 ? null : response.json();
  if (response.status === 401 && segments[0] !== "session") dispatchEvent(new Event("signed-out"));
  const problem = await response.json().catch(() => ({}));
  throw new Problem(response.status, problem.code, problem.detail ?? `The server answered ${response.status}.`);
}

/** The first page, with the items of all pages. `onPage` gets the items so far, and whether more will come. */
export async function callAll(segments, { query, signal, onPage } = {}) {
  const items = [];
  let first = null;
  for (let page_token = ""; ;) {
    const page = await call(segments, { query: { page_size: 1000, ...query, page_token }, signal });
    first ??= page;
    items.push(...page.items);
    page_token = page.next_page_token;
    onPage?.(items, Boolean(page_token));
    if (!page_token) return { ...first, items };
  }
}
