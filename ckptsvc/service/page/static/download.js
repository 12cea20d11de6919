// Download links. The browser fetches them itself, with a cookie in place of the token, and shows no reason if it fails.

import { send } from "./api.js";
import { h } from "./dom.js";
import { refresh } from "./session.js";

/**
 * A link such as `downloadLink("a.button", { href, onRefused }, "Download")`. A click renews the cookie, which a
 * restart of the server voids, and awaits `check` before the download starts. `onRefused` gets the error, or null when
 * another attempt begins.
 */
export function downloadLink(selector, { href, onRefused, check = firstByte }, ...children) {
  const onclick = async (event) => {
    event.preventDefault();
    if (link.ariaBusy) return;
    link.ariaBusy = "true";
    onRefused(null);
    try {
      if (!(await refresh())) return;
      await check(href);
      h("a", { href, download: true }).click();
    } catch (error) {
      onRefused(error);
    } finally {
      link.ariaBusy = null;
    }
  };
  const link = h(selector, { href, download: true, onclick }, children);
  return link;
}

export async function firstByte(href) {
  try {
    const response = await send(href, { headers: { Range: "bytes=0-0" } });
    await response.body?.cancel();
  } catch (error) {
    if (error.status !== 416) throw error; // an empty file has no first byte
  }
}
