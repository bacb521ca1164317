// The timeline's steps, events and gaps, unpacked from their columns when they are first needed.

import { shown } from "../address";
import { at, type Columns, type Device, data, NONE, type StoredTimeline } from "../data";
import type { Match } from "../stacks";

/** In nanoseconds from the timeline's start. */
export interface Span {
  start: number;
  end: number;
}

const EVENT_KINDS = ["work", "wait", "call", "sample", "range"] as const;

/** `site` is a name for a range. `queued` is the time from the launch of GPU work to its start. */
export type Event = Row<"process" | "tid" | "site" | "device" | "stream" | "queued" | "size"> & {
  kind: (typeof EVENT_KINDS)[number];
};
export type Gap = Row<"process" | "device"> & { causes: [site: number, ns: number][] };
export type Step = Row<"process" | "number" | "busy" | "collective" | "operations"> & {
  loop: Loop;
  phase: string;
};

export interface Loop {
  index: number;
  noun: string;
  stride: number;
  steps: Step[];
  typical: Step;
  slowest: Step[];
}

export interface Process {
  title: string;
  rank: string | null;
  devices: number[];
  phases: (Span & { phase: string })[];
  /** The times whose events the page has. */
  detailed: Span[];
}

interface Model {
  whole: Span;
  /** From the first steady step to the last. */
  steady?: Span;
  processes: Process[];
  devices: Device[];
  loops: Loop[];
  events: Event[];
  gaps: Gap[];
  texts: string[];
}

type Row<Key extends string> = Span & Record<Key | "index", number>;

/** Calls `make` with each row's span and a reader of its other columns. */
function rows<Key extends string, T>(
  columns: Columns<Key>,
  make: (start: number, end: number, index: number, value: (key: Key) => number) => T,
): T[] {
  let [start, row] = [0, 0];
  const value = (key: Key) => at(columns[key], row);
  return columns.start.map((since, index) => {
    [start, row] = [start + since, index];
    return make(start, start + at(columns.ns, index), index, value);
  });
}

function unpack(stored: StoredTimeline): Model {
  const { texts } = stored;
  const processes = stored.processes.map((process) => ({
    ...process,
    phases: rows(process.phases, (start, end, _, value) => ({
      start,
      end,
      phase: at(texts, value("phase")),
    })),
    detailed: rows(process.detailed, (start, end) => ({ start, end })),
  }));
  const loops = stored.loops.map(({ noun, stride, typical, slowest, steps: columns }, index) => {
    const loop = { index, noun, stride } as Loop;
    loop.steps = rows(columns, (start, end, index, value) => ({
      start,
      end,
      index,
      loop,
      process: value("process"),
      number: value("number"),
      busy: value("busy"),
      collective: value("collective"),
      operations: value("operations"),
      phase: at(texts, value("phase")),
    }));
    loop.typical = at(loop.steps, typical);
    loop.slowest = slowest.map((step) => at(loop.steps, step));
    return loop;
  });
  const events = rows(stored.events, (start, end, index, value) => ({
    start,
    end,
    index,
    kind: at(EVENT_KINDS, value("kind")),
    process: value("process"),
    tid: value("tid"),
    site: value("site"),
    device: value("device"),
    stream: value("stream"),
    queued: value("queued"),
    size: value("size"),
  }));
  let next = 0;
  const gaps = rows(stored.gaps, (start, end, index, value) => {
    const causes: Gap["causes"] = [];
    for (const last = next + value("causes"); next < last; next++) {
      causes.push([at(stored.causes.site, next), at(stored.causes.ns, next)]);
    }
    // The first cause has the time that the others leave.
    at(causes, 0)[1] = causes.reduce((left, [, ns]) => left - ns, end - start);
    return { start, end, index, process: value("process"), device: value("device"), causes };
  });
  const main = processes[loops[0]?.typical.process ?? NONE];
  const phases = main?.phases.filter(({ phase }) => phase === "steady state") ?? [];
  const [first, last] = [phases[0], phases.at(-1)];
  const steady = first && last && { start: first.start, end: last.end };
  return {
    whole: { start: 0, end: stored.ns },
    steady,
    processes,
    devices: stored.devices,
    loops,
    events,
    gaps,
    texts,
  };
}

let unpacked: Model | undefined;

export function model(): Model {
  const whole = { start: 0, end: 0 };
  const empty = () => ({ whole, processes: [], devices: [], loops: [], events: [], gaps: [], texts: [] });
  unpacked ??= data.timeline ? unpack(data.timeline) : empty();
  return unpacked;
}

export const length = ({ start, end }: Span) => end - start;
export const overlap = (a: Span, b: Span) => Math.max(0, Math.min(a.end, b.end) - Math.max(a.start, b.start));
export const launchOf = (event: Event) => event.start - Math.max(event.queued, 0);
export const stepTitle = (step: Step) => `${step.loop.noun} ${step.number}`;
export const stepAddress = (step: Step) => `step:${step.loop.index}:${step.index}`;

export function processTitle(index: number): string {
  const { rank, title } = at(model().processes, index);
  return rank === null ? title : `Rank ${rank}: ${title}`;
}

/** Whether the page has all events of a process in `span`. */
export function isDetailed(process: number, span: Span): boolean {
  return at(model().processes, process).detailed.some((it) => it.start <= span.start && it.end >= span.end);
}

/** The steady state. Of a long one, it is the part around the typical step that has single events. */
export function opening(): Span {
  const { steady, whole, loops, processes } = model();
  const typical = loops[0]?.typical;
  const kept = typical && at(processes, typical.process).detailed.find((it) => overlap(it, typical) > 0);
  const usual = steady ?? whole;
  if (!kept || !overlap(kept, usual)) return usual;
  return { start: Math.max(kept.start, usual.start), end: Math.min(kept.end, usual.end) };
}

/** The options of `gpufl report` that select `span`. */
export function selecting({ start, end }: Span): string {
  const seconds = (ns: number) => Math.max(0, ns + (data.timeline?.offset_ns ?? 0)) / 1e9;
  return `--since +${seconds(start - 1e6).toFixed(3)}s --until +${seconds(end + 1e6).toFixed(3)}s`;
}

/** The address of the timeline, with `span` in sight and a margin around it. */
export function showing(span: Span, margin = 0.05) {
  const extra = Math.max(length(span), 1000) * margin;
  return { view: "timeline", from: Math.floor(span.start - extra), to: Math.ceil(span.end + extra) };
}

export const subjectEvent = (show?: string) => model().events[shown(show, "event")[0] ?? NONE];
export const subjectGap = (show?: string) => model().gaps[shown(show, "gap")[0] ?? NONE];

export function subjectStep(show?: string | null): Step | undefined {
  const [loop = NONE, step = NONE] = shown(show ?? undefined, "step");
  return model().loops[loop]?.steps[step];
}

export const matchesEvent = (match: Match, event: Event) =>
  event.kind === "range" ? match.names.has(event.site) : match.has(event.site);
export const matchesGap = (match: Match, gap: Gap) => gap.causes.some(([site]) => match.has(site));

/** The event or gap that shows `match` best: the longest in a typical step, or else the longest of all. */
export function bestPlace(match: Match): Event | Gap | undefined {
  const { events, gaps, loops } = model();
  const all = [
    ...events.filter((event) => event.kind !== "sample" && matchesEvent(match, event)),
    ...gaps.filter((gap) => matchesGap(match, gap)),
  ];
  const inStep = (step: Step) => all.filter((it) => it.process === step.process && overlap(it, step) > 0);
  const usual = loops.map((loop) => inStep(loop.typical)).find((list) => list.length > 0);
  const places = usual ?? (all.length ? all : events.filter((event) => matchesEvent(match, event)));
  return places.reduce<Event | Gap | undefined>(
    (best, it) => (best && length(best) >= length(it) ? best : it),
    undefined,
  );
}
