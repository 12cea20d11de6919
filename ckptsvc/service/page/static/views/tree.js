// The searchable parameter tree. Only the visible lines are in the DOM, so it handles any number of parameters.

import { callAll } from "../api.js";
import { fill, h } from "../dom.js";
import { compact, counted, escaped, integer, shape } from "../format.js";
import { Loader } from "../loader.js";
import { versionOf } from "../registry.js";
import { following, parameterLink, remember } from "../route.js";
import { button, empty } from "../widgets.js";
import { ancestors, Outline } from "./outline.js";

const LINE_HEIGHT = 28; // as in layout.css
const SPARE_LINES = 8;
const LINES_WORTH_OPENING = 40;

export class ParameterTree {
  outline = new Outline();
  lines = [];
  cursor = 0;
  selected = null;
  open = new Set();
  closing = new AbortController();
  listing = new Loader(this.closing.signal);

  constructor() {
    this.search = h("input", {
      type: "search",
      placeholder: "Find a parameter",
      "aria-label": "Find a parameter",
      spellcheck: "false",
      oninput: () => this.onSearch(),
      onkeydown: (event) => this.onSearchKey(event),
    });
    this.scroller = h("div.scroller", { role: "presentation" });
    const handlers = { onscroll: () => this.draw(), onkeydown: (event) => this.onKey(event) };
    this.list = h("div.tree", { role: "tree", tabindex: 0, "aria-label": "Parameters", ...handlers }, this.scroller);
    this.message = h("div");
    this.count = h("footer", { role: "status" });
    // On a phone, the list is folded away until it is wanted.
    this.browse = button("Browse", () => this.unfold(this.browse.ariaExpanded !== "true"), "browse");
    const search = h("div.search", this.search, h("kbd", "/"), this.browse);
    this.node = h("aside", search, h("div", this.listing.node, this.message), this.list, this.count);
    this.resizing = new ResizeObserver(() => this.draw());
    this.resizing.observe(this.list);
  }

  unfold(isOpen) {
    this.browse.ariaExpanded = isOpen;
  }

  close() {
    this.closing.abort();
    this.resizing.disconnect();
  }

  /** Empties the tree until the next `load`. The open groups and the search carry over. */
  clear() {
    this.listing.show(null, null);
    this.outline = new Outline();
    this.more = true;
    this.update();
  }

  load(item, key) {
    this.listing.load(versionOf(item, key), "Listing parameters", async (signal) => {
      Object.assign(this, { id: item.id, outline: new Outline(), more: true, sought: this.selected });
      this.update();
      const onPage = (rows, more) => {
        if (signal.aborted) return;
        const first = !this.outline.leaves.length;
        this.more = more;
        this.outline.extend(rows);
        if (first) this.openLargestGroups();
        fill(this.listing.node);
        this.update();
      };
      await callAll(["checkpoints", item.id, "parameters"], { query: { key }, signal, onPage });
    });
  }

  openLargestGroups() {
    for (let node = this.outline.root; node?.children && node.children.length <= LINES_WORTH_OPENING;) {
      if (/^\d+$/.test(node.label)) return;
      this.open.add(node.path);
      node = node.children.reduce((a, b) => (b.children && b.size > (a?.size ?? -1) ? b : a), null);
    }
  }

  /** Shows the parameter that the URL names. */
  follow(name, text) {
    this.search.value = text;
    this.unfold(false);
    this.selected = this.sought = name;
    for (const path of ancestors(name ?? "")) this.open.add(path);
    this.update();
  }

  update() {
    const text = this.search.value.trim();
    const total = this.outline.leaves.length;
    this.lines = text ? this.outline.matches(text) : this.outline.lines(this.open);
    this.scroller.style.height = `${this.lines.length * LINE_HEIGHT}px`;
    this.list.classList.toggle("flat", Boolean(text));
    fill(this.message, !this.lines.length && !this.more && empty(text ? "No name matches" : "No parameters"));
    const of = text ? `${integer(this.lines.length)} of ` : "";
    this.count.textContent =
      total || !this.more ? `${of}${counted(total, "tensor")}${this.more ? " so far…" : ""}` : "";
    const at = this.sought ? this.lines.findIndex(({ node }) => node.row?.name === this.sought) : -1;
    if (at < 0) return this.draw();
    this.sought = null;
    this.moveTo(at);
  }

  draw() {
    const first = Math.max(0, Math.floor(this.list.scrollTop / LINE_HEIGHT) - SPARE_LINES);
    const count = Math.ceil(this.list.clientHeight / LINE_HEIGHT) + 2 * SPARE_LINES;
    // Reuse the element of an unchanged line. Otherwise a click could begin on one element and end on another.
    const drawn = new Map([...this.scroller.children].map((element) => [element.key, element]));
    this.lines.slice(first, first + count).forEach((line, offset) => {
      const { node, label } = line;
      const at = first + offset;
      const key = [at, label, node.path, node.size, this.open.has(node.path), this.search.value].join("\n");
      const element = drawn.get(key) ?? this.scroller.appendChild(Object.assign(this.line(line, at), { key }));
      drawn.delete(key);
      element.classList.toggle("cursor", at === this.cursor);
      element.setAttribute("aria-selected", Boolean(node.row) && node.path === this.selected);
    });
    for (const element of drawn.values()) element.remove();
    this.list.setAttribute("aria-activedescendant", `line-${this.cursor}`);
  }

  line({ node, label, depth }, at) {
    const properties = {
      id: `line-${at}`,
      role: "treeitem",
      tabindex: node.row && -1,
      title: escaped(node.path),
      "aria-level": depth + 1,
      "aria-expanded": node.children && String(this.open.has(node.path)),
      style: { top: `${at * LINE_HEIGHT}px`, "--depth": depth },
      onclick: () => {
        this.cursor = at;
        this.list.focus();
        if (node.children) this.toggle(node);
      },
    };
    const size = node.row ? shape(node.row.shape).replaceAll(/[ ,]/g, "") : compact(node.size);
    const parts = [properties, h("span.label", h("bdi", escaped(label))), h("span.size", size)];
    return node.row
      ? following(() => parameterLink(this.id, node.path), h("a.line", ...parts))
      : h("div.line", ...parts);
  }

  toggle(node) {
    if (!this.open.delete(node.path)) this.open.add(node.path);
    this.update();
  }

  moveTo(at) {
    this.cursor = Math.max(0, Math.min(at, this.lines.length - 1));
    const top = this.cursor * LINE_HEIGHT;
    const lowest = top + LINE_HEIGHT - this.list.clientHeight;
    this.list.scrollTop = Math.min(top, Math.max(this.list.scrollTop, lowest));
    this.draw();
  }

  activate() {
    const node = this.lines[this.cursor]?.node;
    if (node?.children) this.toggle(node);
    else if (node) location.hash = parameterLink(this.id, node.path);
  }

  onSearch() {
    remember({ q: this.search.value });
    this.unfold(true);
    this.cursor = this.list.scrollTop = 0;
    this.update();
  }

  onSearchKey(event) {
    if (event.key === "Enter") this.activate();
    if (event.key !== "ArrowDown") return;
    event.preventDefault();
    this.list.focus();
  }

  onKey(event) {
    const { node, depth } = this.lines[this.cursor] ?? {};
    if (!node || event.altKey || event.ctrlKey || event.metaKey) return;
    const isOpen = node.children && this.open.has(node.path);
    const page = Math.floor(this.list.clientHeight / LINE_HEIGHT);
    const parent = () => this.lines.findLastIndex((line, at) => at < this.cursor && line.depth < depth);
    const action = {
      ArrowDown: () => this.moveTo(this.cursor + 1),
      ArrowUp: () => this.moveTo(this.cursor - 1),
      PageDown: () => this.moveTo(this.cursor + page),
      PageUp: () => this.moveTo(this.cursor - page),
      Home: () => this.moveTo(0),
      End: () => this.moveTo(Infinity),
      ArrowRight: () => (isOpen ? this.moveTo(this.cursor + 1) : node.children && this.toggle(node)),
      ArrowLeft: () => (isOpen ? this.toggle(node) : depth && this.moveTo(parent())),
      Enter: () => this.activate(),
      " ": () => this.activate(),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}
