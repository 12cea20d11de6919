// Download links. The browser fetches them itself, with a cookie in place of the token, and shows no reason if it fails.

import { call, send } from "./api.js";
import { h } from "./dom.js";
import { refresh } from "./session.js";
import { button, serverNotice } from "./widgets.js";

const WATCH_MILLISECONDS = 700;
const ATTEMPTS_BEFORE_IT_STARTS = 40;

/**
 * A link such as `downloadLink("a.button", { href, onRefused }, "Download")`. A click renews the cookie, which a
 * restart of the server voids, and tries the first byte before the download starts. `onRefused` gets the error, also
 * one that ends the download later, or null when another attempt begins.
 */
export function downloadLink(selector, { href, onRefused }, ...children) {
  const onclick = async (event) => {
    event.preventDefault();
    if (link.ariaBusy) return;
    link.ariaBusy = "true";
    onRefused(null);
    try {
      if (!(await refresh())) return;
      await firstByte(href);
      const id = randomId();
      h("a", { href: `${href}${href.includes("?") ? "&" : "?"}download_id=${id}`, download: true }).click();
      failureOf(id).then((problem) => problem && (link.isConnected ? onRefused : tellAnywhere)(problem));
    } catch (error) {
      onRefused(error);
    } finally {
      link.ariaBusy = null;
    }
  };
  const link = h(selector, { href, download: true, onclick }, children);
  return link;
}

/** Waits for the download's end. A corrupt shard or an overflow may show only at its last byte. */
async function failureOf(id) {
  for (let unknown = 0; unknown < ATTEMPTS_BEFORE_IT_STARTS;) {
    await new Promise((resolve) => setTimeout(resolve, WATCH_MILLISECONDS));
    const outcome = await call(["downloads", id]).catch((error) => ({ error }));
    if (outcome.error?.code === "download_not_found") unknown++;
    else if (outcome.problem) return { ...outcome.problem, detail: `The download failed. ${outcome.problem.detail}` };
    else if (outcome.state !== "sending") return null;
  }
  return null;
}

/** For a failure that comes after the user has moved on. */
function tellAnywhere(problem) {
  const box = serverNotice(problem, "bad");
  box.role = "alert";
  box.classList.add("late-failure", "bar");
  box.append(button("Dismiss", () => box.remove()));
  document.body.append(box);
}

/** crypto.randomUUID exists only with HTTPS or on localhost. */
export const randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

async function firstByte(href) {
  try {
    const response = await send(href, { headers: { Range: "bytes=0-0" } });
    await response.body?.cancel();
  } catch (error) {
    if (error.status !== 416) throw error; // an empty file has no first byte
  }
}
