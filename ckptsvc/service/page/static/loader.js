// The one way that the page loads data, so that it never shows the answer to an earlier question.
//
//   const files = new Loader(signal);        // put `files.node` in the view; `signal` aborts when the view is left
//   files.load([item.version, dtype], "Planning the files", async (signal) => {
//     const answer = await call([...], { query: { dtype }, signal });
//     return table(columns, answer.items);   // what the node then shows
//   });
//
// The key lists all that the content depends on: the version of each checkpoint, and the user's choices. A new key
// removes the old content at once and cancels its requests. The same key again does nothing, so a caller may simply
// call `load` after every change and every poll.

import { fill, h } from "./dom.js";
import { failure, loading } from "./widgets.js";

export const POLL_MILLISECONDS = 3000;

export class Loader {
  #signal;
  #key;
  #current = new AbortController();

  constructor(signal, node = h("div.stack")) {
    this.#signal = signal;
    this.node = node;
  }

  /** Shows `label` until `make` gives the content, or else the error with a way to try again. Returns the node. */
  load(key, label, make) {
    if (!this.has(key)) this.reload(key, label, make);
    return this.node;
  }

  /** As `load`, even if the key is the same. */
  async reload(key, label, make) {
    const signal = this.show(key, loading(label));
    try {
      const content = await make(signal);
      if (!signal.aborted) fill(this.node, content);
    } catch (error) {
      if (signal.aborted) return;
      const retry = () => this.reload(key, label, make);
      fill(this.node, failure(error, retry));
      if (error.code === "unreachable") addEventListener("reconnected", retry, { signal });
    }
  }

  /**
   * As `load`, for data that may change while it is shown. `get` is polled, and `draw` gets the first answer and each
   * that differs. It may update a node in place and return it again.
   */
  watch(key, label, get, draw) {
    return this.load(key, label, async (signal) => {
      let answer = await get(signal);
      signal.throwIfAborted();
      poll(signal, async () => {
        let next;
        try {
          next = await get(signal);
        } catch (error) {
          if (signal.aborted || error.code === "unreachable") return; // a banner says that the server is away
          answer = undefined;
          return fill(this.node, failure(error));
        }
        if (signal.aborted || JSON.stringify(next) === JSON.stringify(answer)) return;
        const content = draw((answer = next));
        if (content !== this.node.firstChild) fill(this.node, content);
      });
      return draw(answer);
    });
  }

  /** Changes the label, if the content is still loading. */
  progress(label) {
    this.node.querySelector(":scope > .loading")?.lastChild.replaceWith(label);
  }

  /** Shows content that needs no request. Returns a signal that aborts when it is replaced. */
  show(key, content) {
    this.#current.abort();
    this.#current = new AbortController();
    this.#key = JSON.stringify(key);
    fill(this.node, content);
    return AbortSignal.any([this.#signal, this.#current.signal]);
  }

  has(key) {
    return JSON.stringify(key) === this.#key;
  }
}

/**
 * Calls `work` after each pause until `signal` aborts, and at once when the user returns to the tab. A hidden tab
 * does not poll, and a slow server is polled less often. `work` shows its own errors. It may return the next pause.
 */
export async function poll(signal, work, pause = POLL_MILLISECONDS) {
  for (let next = pause; ;) {
    await new Promise((resolve) => {
      const waiting = new AbortController();
      const wake = () => {
        if (document.hidden) return;
        waiting.abort();
        resolve();
      };
      const until = { signal: AbortSignal.any([signal, waiting.signal]) };
      document.addEventListener("visibilitychange", wake, until);
      addEventListener("reconnected", wake, until);
      setTimeout(wake, next);
    });
    if (signal.aborted) return;
    const began = performance.now();
    const asked = await work().catch(() => null);
    next = Math.max(typeof asked === "number" ? asked : pause, Math.min(5 * (performance.now() - began), 20 * pause));
  }
}
