// The server words its messages for programs: they advise query parameters and routes. This rewords them for the page.

/** The page's name for each option that a message may advise. A control for the option has the same label. */
export const OPTION_LABELS = {
  adapter: "Adapter",
  allow_missing: "Allow missing",
  assets_from: "Config and tokenizer from",
  average_with: "Average with",
  base: "Base model",
  dequantize: "Dequantize",
  ds_config: "DeepSpeed config",
  dtype: "Type",
  exclude: "Exclude",
  include: "Include",
  keep_fp32: "Keep in fp32",
  key: "Model",
  last: "Steps to average",
  max_shard_size: "Largest file",
  merge_lora: "Merge LoRA",
  optimizer: "Optimizer state",
  rename: "Rename",
  shard_dirs: "Other shard folders",
  stage: "ZeRO stage",
  strip_prefix: "Strip prefix",
  tied: "Tied weights",
  to: "Format",
  tp_rules: "Tensor-parallel rules",
  trainable_only: "Trainable only",
  weights: "Averaging weights",
  world_size: "Ranks",
};

const NAMES = Object.keys(OPTION_LABELS).join("|");
const OPTION = new RegExp(`\`(${NAMES})\`|(?<=^|[ (&])(${NAMES})=([^\\s&]*[^\\s&.,;:)])(&?)`, "g");
// Advice that only a program or a terminal can follow.
const ADVICE_FOR_PROGRAMS = /(^|[ (`])(--[a-z]|\/v1\/|\/parameters route|\/openapi\.json|ckptsvc [a-z]+`|tag=|`(tag|states)`)/;
const BY_CODE = {
  unauthorized: "Sign in again.",
  read_only_token: "This token may only read. Sign out, and sign in with one that may write.",
  foreign_host: "This server does not answer under this host name. Open it at the address that it printed.",
  foreign_origin: "This server does not answer under this host name. Open it at the address that it printed.",
};

/** The text of an error from `call`, of a `problem` inside an answer, of a finding, or of a warning. */
export function inPageWords(said) {
  if (Object.hasOwn(BY_CODE, said.code)) return BY_CODE[said.code];
  const [cause, ...rest] = (said.detail ?? said.message ?? said).split(/(?<=\.) (?=[A-Z`/])/);
  const kept = [cause, ...rest.filter((sentence) => !ADVICE_FOR_PROGRAMS.test(sentence))];
  return kept.join(" ").replace(OPTION, (_, bare, name, value, more) => {
    const label = OPTION_LABELS[bare ?? name];
    return `“${bare || value === "true" ? label : `${label}: ${value}`}”${more ? " and " : ""}`;
  });
}
