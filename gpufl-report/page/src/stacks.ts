// Names, and the stacks that are made of them. A site is a stack that something is charged to.

import { at, data, type Frames, type Name, NONE, type Profile } from "./data";

export const nameOf = (id: number): Name => at(data.names, id);
export const fullName = (id: number) => nameOf(id).full ?? nameOf(id).short;
export const lineOf = (site: number) => at(data.sites.line, site);
export const operatorOf = (site: number) => at(data.sites.operator, site);
/** The kernel or the cause of idle time, or else the deepest frame. */
export const leafOf = (site: number) => at(data.nodes.name, at(data.sites.node, site));
export const isOperation = (id: number) => ["gpu", "idle"].includes(nameOf(id).kind);

/** The names from root to leaf. PyTorch's operator stands after the CPU's frames. */
export function stackOf(site: number): number[] {
  const stack = [];
  let operator = operatorOf(site);
  for (let node = at(data.sites.node, site); node !== NONE; node = at(data.nodes.parent, node)) {
    const id = at(data.nodes.name, node);
    if (operator !== NONE && !isOperation(id)) {
      stack.push(operator);
      operator = NONE;
    }
    stack.push(id);
  }
  return stack.reverse();
}

export const FRAMES: [Frames, string][] = [
  ["own", "Your code"],
  ["python", "All Python frames"],
  ["all", "Python and native frames"],
  ["native", "Native frames"],
];

export const framesIn = (text: string | undefined) =>
  FRAMES.find(([key]) => key === text)?.[0] ?? data.frames;

export const isPython = (site: number) => stackOf(site).some((id) => nameOf(id).kind === "python");

/** Says which names show. Without Python, any native code may be the user's. */
export function frameFilter(frames: Frames, hasPython: boolean): (id: number) => boolean {
  return (id) => {
    const { kind, own = false } = nameOf(id);
    switch (kind) {
      case "python":
        return frames === "own" ? own : frames !== "native";
      case "native":
        return frames === "own" ? own || !hasPython : frames !== "python";
      case "module":
        return frames !== "native";
      case "operator":
        return frames === "own" || frames === "python";
      default:
        return true;
    }
  };
}

/** Some names, and the sites that have any of them. */
export class Match {
  readonly names: Set<number>;
  private readonly nodes = new Uint8Array(data.nodes.name.length);

  constructor(ids: number[]) {
    this.names = new Set(ids.flatMap((id) => nameOf(id).members ?? [id]));
    data.nodes.name.forEach((id, node) => {
      this.nodes[node] = this.names.has(id) ? 1 : (this.nodes[at(data.nodes.parent, node)] ?? 0);
    });
  }

  /** The names that hold `query`. If none does, it is taken as a regular expression. */
  static search(query: string): Match {
    const where = (test: (text: string) => boolean) =>
      data.names.flatMap(({ short, full }, id) => (test(short) || (full && test(full)) ? [id] : []));
    const wanted = query.trim().toLowerCase();
    const literal = where((text) => text.toLowerCase().includes(wanted));
    if (literal.length) return new Match(literal);
    try {
      const pattern = new RegExp(query, "i");
      return new Match(where((text) => pattern.test(text)));
    } catch {
      return new Match([]);
    }
  }

  has(site: number): boolean {
    const inStack = this.nodes[at(data.sites.node, site)] === 1;
    return inStack || this.names.has(lineOf(site)) || this.names.has(operatorOf(site));
  }
}

export const profileOf = (type: string | undefined) => data.profiles.find((profile) => profile.type === type);

export function total(profile: Profile, test: (site: number) => boolean = () => true): number {
  return profile.sums.reduce((sum, [site, value]) => (test(site) ? sum + value : sum), 0);
}

/** Sums values by key, with the greatest first. */
export function ranked(pairs: Iterable<readonly [key: number, value: number]>): [number, number][] {
  const sums = new Map<number, number>();
  for (const [key, value] of pairs) if (key !== NONE) sums.set(key, (sums.get(key) ?? 0) + value);
  return [...sums].sort((a, b) => b[1] - a[1]);
}
