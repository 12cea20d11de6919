// Building elements. Strings only ever become text nodes: names come from checkpoints, and must never be markup.

function build(node, classes, rest) {
  const first = rest[0];
  const properties = first?.constructor === Object ? rest.shift() : {};
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(properties)) {
    if (value === undefined || value === null || value === false) continue;
    if (key === "style") for (const entry of Object.entries(value)) node.style.setProperty(...entry);
    else if (key === "class") node.classList.add(value);
    else if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else node.setAttribute(key, value === true ? "" : value);
  }
  return fill(node, rest);
}

/** h("a.quiet", {href}, children...) */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

/** Replaces the children. Lists are flattened, and null, undefined and false are left out. */
export function fill(node, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (child || child === 0) fragment.append(child);
  node.replaceChildren(fragment);
  return node;
}

let lastFocused = null;
addEventListener("focusin", (event) => (lastFocused = event.target.closest("[data-keeps]")?.dataset.keeps));
addEventListener("pointerdown", () => (lastFocused = null));

/** When a control is redrawn, the new element with the same key gets the focus. */
export function keepsFocus(key, node) {
  node.dataset.keeps = key;
  requestAnimationFrame(() => {
    if (lastFocused !== key || document.activeElement !== document.body) return;
    (node.querySelector("[aria-current], [aria-pressed=true]") ?? node).focus({ preventScroll: true });
  });
  return node;
}

/** A box that is redrawn when its width changes, so that a chart's text keeps its size. */
export function responsive(height, draw) {
  const box = h("div.chart", { style: { height: `${height}px` } });
  let drawn = 0;
  const observer = new ResizeObserver(() => {
    if (!box.isConnected) return observer.disconnect();
    if (box.clientWidth && box.clientWidth !== drawn) fill(box, draw((drawn = box.clientWidth), height));
  });
  observer.observe(box);
  return box;
}

/** Shows the lines that `describe(x, y)` gives for the pointer's position in the node. x and y are from 0 to 1. */
export function withTip(node, describe) {
  const tip = document.getElementById("tip");
  node.addEventListener("pointermove", (event) => {
    const box = node.getBoundingClientRect();
    const share = (offset, size) => Math.min(Math.max(offset / size, 0), 0.999999);
    const lines = describe(share(event.clientX - box.left, box.width), share(event.clientY - box.top, box.height));
    fill(
      tip,
      lines.map((line) => line && h("div", line)),
    ).hidden = false;
    tip.style.left = `${Math.max(4, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8))}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
  });
  node.addEventListener("pointerleave", hideTip);
  return node;
}

export function hideTip() {
  document.getElementById("tip").hidden = true;
}
