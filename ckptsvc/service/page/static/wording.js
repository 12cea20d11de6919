// The server words its messages for programs: they advise query parameters and routes. This rewords them for the page.

import { OPTIONS, RUN_OPTIONS } from "./options.js";

const DECLARED = { ...OPTIONS, ...RUN_OPTIONS };
const NAMES = Object.keys(DECLARED).join("|");
const OPTION = new RegExp(`\`(${NAMES})\`|(?<=^|[ (&])(${NAMES})=([^\\s&]*[^\\s&.,;:)])(&?)`, "g");
// Advice that only a program or a terminal can follow.
const ADVICE_FOR_PROGRAMS = /(^|[ (`])(--[a-z]|\/v1\/|\/parameters route|\/openapi\.json|ckptsvc [a-z]+`|tag=|`(tag|states)`)/;
const SHARD_FOLDERS = "add their folders with `shard_dirs`"; // the page opens a step from one folder
const BY_CODE = {
  unauthorized: "Sign in again.",
  read_only_token: "This token may only read. Sign out, and sign in with one that may write.",
  foreign_host: "This server does not answer under this host name. Open it at the address that it printed.",
  foreign_origin: "This server does not answer under this host name. Open it at the address that it printed.",
};

/** The text of an error from `call`, of a `problem` inside an answer, of a finding, or of a warning. */
export function inPageWords(said) {
  if (Object.hasOwn(BY_CODE, said.code)) return BY_CODE[said.code];
  const text = (said.detail ?? said.message ?? said).replace(SHARD_FOLDERS, "copy them into its folder");
  const [cause, ...rest] = text.split(/(?<=\.) (?=[A-Z`/])/);
  const kept = [cause, ...rest.filter((sentence) => !ADVICE_FOR_PROGRAMS.test(sentence))];
  return kept.join(" ").replace(OPTION, (_, bare, name, value, more) => {
    const { label } = DECLARED[bare ?? name];
    return `“${bare || value === "true" ? label : `${label}: ${value}`}”${more ? " and " : ""}`;
  });
}
