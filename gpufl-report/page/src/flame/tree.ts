// A profile as a tree, and the boxes that show it.

import { data, type Frames, NONE, type Profile } from "../data";
import { frameFilter, isOperation, isPython, stackOf } from "../stacks";

export interface Node {
  name: number;
  /** `SITE.INDEX` of one frame in it. Another choice of frames has that frame too, or one above it. */
  address: string;
  depth: number;
  parent?: Node;
  children: Map<number, Node>;
  /** For each profile of the page that the tree was made from. */
  totals: number[];
}

export interface Tree {
  root: Node;
  depth: number;
  /** The node at an address, or the nearest above it. */
  find(address: string | undefined): Node;
}

/** The names in `revealed` show whatever `frames` says. */
export function grow(profiles: Profile[], frames: Frames, revealed: Set<number>): Tree {
  const make = (name: number, address: string, parent?: Node): Node => {
    const depth = parent ? parent.depth + 1 : 0;
    return { name, address, depth, parent, children: new Map(), totals: profiles.map(() => 0) };
  };
  const visible = (site: number) => {
    const shows = frameFilter(frames, isPython(site));
    return [...stackOf(site).entries()].filter(([, name]) => shows(name) || revealed.has(name));
  };
  const root = make(NONE, "");
  let depth = 0;
  profiles.forEach((profile, side) => {
    for (const [site, value] of profile.sums) {
      let node = root;
      for (const [index, name] of visible(site)) {
        const child = node.children.get(name) ?? make(name, `${site}.${index}`, node);
        node.children.set(name, child);
        node = child;
      }
      depth = Math.max(depth, node.depth);
      for (let it: Node | undefined = node; it; it = it.parent)
        it.totals[side] = (it.totals[side] ?? 0) + value;
    }
  });
  const find = (address = "") => {
    const [site = NONE, last = NONE] = address.split(".").map(Number);
    let node = root;
    for (const [index, name] of address && site in data.sites.node ? visible(site) : []) {
      const child = node.children.get(name);
      if (!child || index > last) break;
      node = child;
    }
    return node;
  };
  return { root, depth, find };
}

export interface Box {
  node: Node;
  /** As shares of the graph's width. */
  left: number;
  width: number;
  /** Whether it is a kernel or a cause of idle time. Those stand in one row, which stays in sight. */
  isPinned: boolean;
}

/** The boxes of `focus`, of what is above it, and of what is under it and at least `narrowest` wide. */
export function layOut(focus: Node, side: number, narrowest: number): Box[] {
  const size = (node: Node) => node.totals[side] ?? 0;
  const boxes: Box[] = [];
  for (let node = focus.parent; node; node = node.parent)
    boxes.unshift({ node, left: 0, width: 1, isPinned: false });
  const descend = (node: Node, start: number) => {
    const width = size(node) / size(focus);
    if (!(width >= narrowest)) return;
    const isPinned = node.children.size === 0 && node.name !== NONE && isOperation(node.name);
    boxes.push({ node, left: start, width, isPinned });
    let left = start;
    for (const child of [...node.children.values()].sort((a, b) => size(b) - size(a))) {
      descend(child, left);
      left += size(child) / size(focus);
    }
  };
  descend(focus, 0);
  return boxes;
}
