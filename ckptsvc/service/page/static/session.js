// Signing in with a token. It is kept for this tab only, and is never put in the URL.

import { call, token } from "./api.js";
import { fill, h } from "./dom.js";
import { button } from "./widgets.js";

export const session = { access: null, tokens: false };

/** Whether the server accepts the session. It also sets the cookie that download links need. */
export async function refresh() {
  try {
    Object.assign(session, await call(["session"]));
  } catch (error) {
    if (error.status !== 401) throw error;
    forget();
  }
  showStatus();
  return session.access !== null;
}

export function forget() {
  token.clear();
  Object.assign(session, { access: null, tokens: true });
  showStatus();
}

function showStatus() {
  const signOut = async () => {
    await call(["session"], { method: "DELETE" });
    dispatchEvent(new Event("signed-out"));
  };
  const signedIn = session.tokens && session.access;
  fill(
    document.getElementById("session"),
    signedIn && [session.access === "read" && h("span.badge", "read only"), button("Sign out", signOut, "quiet")],
  );
}

export function signInForm(done) {
  const input = h("input", { id: "token", type: "password", autocomplete: "current-password", required: true });
  const complaint = h("div", { role: "alert" });
  const complain = (text) => fill(complaint, h("p.notice.bad", text));
  const onsubmit = async (event) => {
    event.preventDefault();
    const typed = input.value.trim();
    if (/[^ -~]/.test(typed)) return complain("A token has ASCII characters only. Copy it again.");
    token.set(typed);
    try {
      if (await refresh()) return done();
      complain("The server does not know this token.");
      input.select();
    } catch (error) {
      complain(error.message);
    }
  };
  queueMicrotask(() => input.focus());
  return h(
    "main.gate",
    h(
      "form.card",
      { onsubmit },
      h("img", { src: "static/logo.svg", alt: "", width: 40, height: 40 }),
      h("h1", "Sign in"),
      h("p.muted", "This server asks for the token that it was started with."),
      h("label", { for: "token" }, "Token"),
      input,
      complaint,
      h("button.primary", "Sign in"),
    ),
  );
}
