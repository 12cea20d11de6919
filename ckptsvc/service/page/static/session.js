// Signing in with a token. The open tabs share it, and it is gone when the last one closes. It is never in a URL.

import { call, token } from "./api.js";
import { fill, h } from "./dom.js";
import { poll } from "./loader.js";
import { button, notice, serverNotice } from "./widgets.js";

const AWAY_MILLISECONDS = 15_000;

export const session = { access: null, tokens: false };
const tabs = new BroadcastChannel(`ckptsvc ${location.pathname}`);
let isAway = false;
let cookieRemains = false; // after signing out while the server was away

/** Whether the server accepts this tab. It also renews the cookie that download links need. */
export async function refresh({ quietly = false, signal } = {}) {
  const sent = token.get();
  let answer = { access: null, tokens: true };
  try {
    answer = await call(["session"], { signal });
  } catch (error) {
    if (error.status !== 401) throw error;
  }
  if (sent !== token.get()) {
    if (!token.get() && answer.access) await clearCookie(); // this answer renewed it after the user signed out
    return refresh({ quietly, signal });
  }
  // Without a token the server accepts the cookie, but that says nothing about what the user's token allows.
  if (answer.tokens && !sent) answer.access = null;
  change(answer, quietly);
  return session.access !== null;
}

function change({ access, tokens }, quietly) {
  if (!access) token.clear();
  const isNew = access !== session.access;
  if (!isNew && tokens === session.tokens) return;
  Object.assign(session, { access, tokens });
  fill(
    document.getElementById("session"),
    tokens && access && [access === "read" && h("span.badge", "read only"), button("Sign out", signOut, "quiet")],
  );
  if (isNew && !quietly) dispatchEvent(new Event("session-changed"));
}

const forget = () => change({ access: null, tokens: true });

async function signOut() {
  tabs.postMessage({ kind: "signed-out" });
  token.clear();
  cookieRemains = true;
  await clearCookie().catch(() => {});
  forget();
}

async function clearCookie() {
  await call(["session"], { method: "DELETE", signal: AbortSignal.timeout(3000) });
  cookieRemains = false;
  document.getElementById("cookie-remains")?.remove();
}

async function checkServer() {
  const wasAway = isAway;
  try {
    if (cookieRemains && !token.get()) await clearCookie();
    await refresh({ signal: AbortSignal.timeout(AWAY_MILLISECONDS) });
    isAway = false;
  } catch {
    isAway = true;
  }
  document.getElementById("away").hidden = !isAway;
  if (wasAway && !isAway) dispatchEvent(new Event("reconnected"));
}

tabs.onmessage = ({ data }) => {
  if (data.kind === "signed-out") forget();
  if (data.kind === "opened" && session.access && token.get()) shareToken();
  if (data.kind === "signed-in" && !token.get()) {
    token.set(data.token);
    checkServer();
  }
};
const shareToken = () => tabs.postMessage({ kind: "signed-in", token: token.get() });
if (!token.get()) tabs.postMessage({ kind: "opened" });
addEventListener("signed-out", forget);
poll(new AbortController().signal, checkServer);

export function signInForm() {
  const input = h("input", { id: "token", type: "password", autocomplete: "current-password", required: true });
  const complaint = h("div", { role: "alert" });
  const complain = (said) => fill(complaint, serverNotice(said, "bad"));
  const onsubmit = async (event) => {
    event.preventDefault();
    const typed = input.value.trim();
    if (/[^ -~]/.test(typed)) return complain("A token has ASCII characters only. Copy it again.");
    token.set(typed);
    try {
      if (await refresh()) return shareToken();
      complain("The server does not know this token.");
      input.select();
    } catch (error) {
      token.clear();
      complain(error);
    }
  };
  const remains =
    "You are signed out. The server did not answer, so the cookie for downloads is removed when it is back.";
  queueMicrotask(() => input.focus());
  return h(
    "main.gate",
    h(
      "form.card",
      { onsubmit },
      h("img", { src: "static/logo.svg", alt: "", width: 40, height: 40 }),
      h("h1", "Sign in"),
      cookieRemains && h("div", { id: "cookie-remains" }, notice(remains)),
      h("p.muted", "This server asks for the token that it was started with."),
      h("label", { for: "token" }, "Token"),
      input,
      complaint,
      h("button.primary", "Sign in"),
    ),
  );
}
