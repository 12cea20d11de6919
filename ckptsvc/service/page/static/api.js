// The HTTP API. Paths are relative, so that the page also works behind a proxy's prefix.

const TOKEN = "ckptsvc.token";

export class Problem extends Error {
  constructor(status, code, detail, option) {
    super(detail);
    Object.assign(this, { status, code, option });
  }
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  clear: () => sessionStorage.removeItem(TOKEN),
};

/** url(["checkpoints", id], {dtype}) encodes each segment, so a name may hold any character. A list repeats its key. */
export function url(segments, query = {}) {
  const pairs = Object.entries(query).flatMap(([key, value]) => [value].flat().map((each) => [key, each]));
  const text = new URLSearchParams(pairs.filter(([, value]) => value)).toString();
  return `v1/${segments.map(encodeURIComponent).join("/")}${text && `?${text}`}`;
}

/** `fetch` with the token. It throws a Problem unless the answer is a success. */
export async function send(href, { headers, ...options } = {}) {
  const sent = token.get();
  let response;
  try {
    response = await fetch(href, {
      ...options,
      headers: { ...(sent && { Authorization: `Bearer ${sent}` }), ...headers },
    });
  } catch (error) {
    throw options.signal?.aborted ? error : unreachable();
  }
  if (response.ok) return response;
  if (response.status === 401 && href !== url(["session"]) && sent === token.get())
    dispatchEvent(new Event("signed-out"));
  const { code, detail, option } = await response.json().catch(() => ({}));
  if (!code && response.status > 501) throw unreachable(); // from a proxy
  throw new Problem(response.status, code, detail ?? `The server answered ${response.status}.`, option);
}

const unreachable = () => new Problem(0, "unreachable", "The server does not answer. Check that it is still running.");

export async function call(segments, { query, method = "GET", body, headers, signal } = {}) {
  const json = body && { body: JSON.stringify(body), headers: { "Content-Type": "application/json", ...headers } };
  const response = await send(url(segments, query), { method, headers, signal, ...json });
  if (response.status === 204) return null;
  return response.json().catch((error) => Promise.reject(signal?.aborted ? error : unreachable()));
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
