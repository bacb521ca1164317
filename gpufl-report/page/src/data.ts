// What gpufl wrote into the page. The modules in `src/html` of this crate declare the same fields.

export type Unit = "nanoseconds" | "bytes" | "count" | "share" | "watts";
export type Frames = "own" | "python" | "native" | "all";
export type Kind =
  "process" | "python" | "native" | "marker" | "module" | "gpu" | "idle" | "operator" | "range";

export interface Name {
  kind: Kind;
  short: string;
  full?: string;
  place?: [file: string, line: number | null];
  own?: true;
  members?: number[];
  about?: string;
}

export interface Profile {
  type: string;
  unit: Unit;
  sums: [site: number, value: number, count: number][];
  estimated: boolean;
}

export interface Chart {
  title: string;
  unit: Unit;
  step_ns: number;
  series: { name: string; values: (number | null)[] }[];
}

export interface Finding {
  title: string;
  evidence: string;
  advice: string;
  line: number | null;
  step: string | null;
}

export interface SourceFile {
  path: string;
  found: string | null;
  lines: string[];
  warning: string | null;
}

/** Each `start` is counted from the one before it. */
export type Columns<Key extends string> = Record<Key | "start" | "ns", number[]>;

export interface Device {
  name: string;
  step_ns: number;
  busy: (number | null)[];
}

export interface StoredTimeline {
  ns: number;
  offset_ns: number;
  processes: {
    title: string;
    rank: string | null;
    devices: number[];
    phases: Columns<"phase">;
    detailed: Columns<never>;
  }[];
  devices: Device[];
  loops: {
    noun: string;
    stride: number;
    typical: number;
    slowest: number[];
    steps: Columns<"process" | "number" | "busy" | "collective" | "operations" | "phase">;
  }[];
  events: Columns<"kind" | "process" | "tid" | "site" | "device" | "stream" | "queued" | "size">;
  gaps: Columns<"process" | "device" | "causes">;
  causes: { site: number[]; ns: number[] };
  texts: string[];
}

interface Data {
  frames: Frames;
  names: Name[];
  nodes: { parent: number[]; name: number[] };
  sites: { node: number[]; line: number[]; operator: number[] };
  profiles: Profile[];
  compared: boolean;
  charts: Chart[];
  findings: Finding[];
  memory: Record<number, number>;
  timeline: StoredTimeline | null;
  files: SourceFile[] | null;
}

/** Stands for no parent, no operator, no thread and so on. */
export const NONE = -1;

/** An element that the data promises. */
export function at<T>(list: ArrayLike<T>, index: number): T {
  const element = list[index];
  if (element === undefined) throw new RangeError(`the page's data has no element ${index}`);
  return element;
}

async function unpack(base64: string): Promise<Data> {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

export const data = await unpack(document.getElementById("data")?.textContent ?? "");
