// Parameter names as a tree of modules. Plain data: tree.js draws it.

const numel = (row) => row.shape.reduce((product, size) => product * size, 1);
const group = (path, label) => ({ path, label, children: [], groups: new Map(), size: 0 });

const byNumbers = new Intl.Collator("en", { numeric: true }).compare;

/** Names that differ only in their numbers go together, 2 before 10. Otherwise the model's order is kept. */
export function inLayerOrder(items, nameOf) {
  const alike = Map.groupBy(items, (item) => nameOf(item).replace(/\d+/g, "0"));
  return [...alike.values()].flatMap((group) => group.sort((a, b) => byNumbers(nameOf(a), nameOf(b))));
}

function childrenOf(node) {
  if (node.ordered?.length !== node.children.length) node.ordered = inLayerOrder(node.children, (child) => child.label);
  return node.ordered;
}

const leavesOf = (node) => (node.children ? childrenOf(node).flatMap(leavesOf) : node);

export class Outline {
  root = group("", "");
  leaves = [];
  #ordered = [];

  /** Adds the rows that it has not seen yet. */
  extend(rows) {
    for (const row of rows.slice(this.leaves.length)) {
      const parts = row.name.split(".");
      const leaf = { path: row.name, label: parts.pop(), row, size: numel(row), lower: row.name.toLowerCase() };
      let node = this.root;
      for (const part of parts) {
        if (!node.groups.has(part)) {
          node.groups.set(part, group(`${node.path}${part}.`, part));
          node.children.push(node.groups.get(part));
        }
        node = node.groups.get(part);
        node.size += row.tied_to ? 0 : leaf.size;
      }
      node.children.push(leaf);
      this.leaves.push(leaf);
    }
  }

  /** The visible lines when the groups in `open` are expanded. Modules with a single child share a line. */
  lines(open) {
    const lines = [];
    const visit = (parent, depth) => {
      for (let node of childrenOf(parent)) {
        let label = node.label;
        while (node.children?.length === 1) label += `.${(node = node.children[0]).label}`;
        lines.push({ node, label, depth });
        if (node.children && open.has(node.path)) visit(node, depth + 1);
      }
    };
    visit(this.root, 0);
    return lines;
  }

  /** The parameters whose names contain every word of the text. */
  matches(text) {
    const words = text.toLowerCase().split(/[\s*]+/);
    if (this.#ordered.length !== this.leaves.length) this.#ordered = leavesOf(this.root);
    const found = this.#ordered.filter((leaf) => words.every((word) => leaf.lower.includes(word)));
    return found.map((node) => ({ node, label: node.path, depth: 0 }));
  }
}

export function ancestors(name) {
  return [...name.matchAll(/\./g)].map((dot) => name.slice(0, dot.index + 1));
}
