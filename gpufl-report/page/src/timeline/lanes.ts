// Arranges the timeline into lanes. Each process has its steps, then its GPUs, then its threads.

import { bisector } from "d3-array";
import { colourOf, phaseColour, WAIT } from "../colours";
import { at, type Device, type Frames, NONE } from "../data";
import { duration } from "../format";
import { fullName, leafOf, lineOf, type Match, nameOf } from "../stacks";
import {
  type Event,
  type Gap,
  length,
  matchesEvent,
  matchesGap,
  model,
  type Process,
  processTitle,
  type Span,
  type Step,
  stepAddress,
  stepTitle,
} from "./model";
import { onThread, type Slice, stackRows } from "./threads";

/** How to present one sort of item. */
interface Style<T> {
  text(item: T): string;
  colour(item: T): string;
  /** Whether to leave out its length, which its text has or which is a guess. */
  omitsLength?(item: T): boolean;
  /** More lines for its tooltip. */
  about?(item: T): string[];
  /** What `show` is in the address of its detail. */
  show?(item: T): string;
  matches?(match: Match, item: T): boolean;
}

export interface Lane<T extends Span = Span> {
  title: string;
  top: number;
  height: number;
  process: Process;
  /** In order, and none overlaps another. */
  items: T[];
  style: Style<T>;
  /** A lane of `events` is known only where its process is detailed. */
  role: "heading" | "summary" | "events";
  /** The GPU whose busy share it shows. */
  device?: Device;
  /** For the lane of a thread's calls, its events. Arrows to GPU work start here. */
  launcher?: { process: number; tid: number };
}

const eventName = (event: Event) => (event.kind === "range" ? event.site : leafOf(event.site));
const lineText = (site: number) => nameOf(lineOf(site)).short;
const causeName = (gap: Gap) => leafOf(at(gap.causes, 0)[0]);

const PHASE: Style<Process["phases"][number]> = {
  text: (it) => it.phase,
  colour: (it) => phaseColour(it.phase),
};
const STEP: Style<Step> = {
  text: (step) => `${step.number}: ${duration(length(step))}`,
  colour: (step) => phaseColour(step.phase),
  omitsLength: () => true,
  about: (step) => [`${stepTitle(step)}, ${step.phase}`],
  show: stepAddress,
};
const EVENT: Style<Event> = {
  text: (event) => nameOf(eventName(event)).short,
  colour: (event) => colourOf(eventName(event)),
  about: (event) => (event.kind === "range" ? [] : [`Launched by ${lineText(event.site)}`]),
  show: (event) => `event:${event.index}`,
  matches: matchesEvent,
};
const GAP: Style<Gap> = {
  text: (gap) =>
    `${nameOf(causeName(gap)).short.slice("[idle: ".length, -1)}: ${lineText(at(gap.causes, 0)[0])}`,
  colour: (gap) => colourOf(causeName(gap)),
  show: (gap) => `gap:${gap.index}`,
  matches: matchesGap,
};
const SLICE: Style<Slice> = {
  text: (slice) => nameOf(slice.name).short,
  colour: (slice) => colourOf(slice.name),
  about: (slice) => (nameOf(slice.name).full ? [fullName(slice.name)] : []),
  show: (slice) => `name:${slice.name}`,
  matches: (match, slice) => match.names.has(slice.name),
};
const CALL: Style<Span & { event: Event }> = {
  text: ({ event }) => (event.kind === "work" ? `launch ${EVENT.text(event)}` : EVENT.text(event)),
  colour: ({ event }) => (event.kind === "wait" ? WAIT : EVENT.colour(event)),
  omitsLength: ({ event }) => event.kind === "work" || length(event) === 0,
  about: ({ event }) => [`Called by ${lineText(event.site)}`],
  show: ({ event }) => `event:${event.index}`,
  matches: (match, { event }) => match.has(event.site),
};

/** Puts each span in the first row that has room, so that nested ones stand under their parents. */
function pack<T extends Span>(spans: T[]): T[][] {
  const rows: T[][] = [];
  for (const span of spans) {
    const row = rows.find((it) => (it.at(-1)?.end ?? 0) <= span.start);
    if (row) row.push(span);
    else rows.push([span]);
  }
  return rows;
}

/** A thread's calls, which end before the next begins. A graph's kernels share one. */
function calls(events: Event[]): (Span & { event: Event })[] {
  const all = events.flatMap((event) => {
    const { start, end } = onThread(event);
    return event.kind === "sample" ? [] : [{ start, end, event }];
  });
  all.sort((a, b) => a.start - b.start || b.end - a.end);
  const distinct = all.filter((call, index) => call.start !== all[index - 1]?.start);
  distinct.forEach((call, index) => {
    call.end = Math.min(call.end, distinct[index + 1]?.start ?? Infinity);
  });
  return distinct;
}

export function arrange(frames: Frames): Lane[] {
  const { processes, devices, loops, events, gaps } = model();
  const byProcess = <T extends { process: number }>(list: T[]) => Map.groupBy(list, (it) => it.process);
  const [eventsOf, gapsOf, stepsOf] = [
    byProcess(events),
    byProcess(gaps),
    loops.map((it) => byProcess(it.steps)),
  ];
  const lanes: Lane[] = [];
  let top = 0;
  processes.forEach((process, index) => {
    const add = <T extends Span>(title: string, items: T[], style: Style<T>, more: Partial<Lane<T>> = {}) => {
      const lane: Lane<T> = { title, top, height: 20, process, items, style, role: "events", ...more };
      lanes.push(lane);
      top += lane.height;
    };
    const addRows = <T extends Span>(
      title: string,
      rows: T[][],
      style: Style<T>,
      more?: Partial<Lane<T>>,
    ) => {
      for (const [depth, row] of rows.entries()) add(depth ? "" : title, row, style, more);
    };
    const heading = (title: string, height: number) => add(title, [], PHASE, { role: "heading", height });
    const own = eventsOf.get(index) ?? [];

    heading(processTitle(index), 28);
    addRows("Phases", pack(process.phases), PHASE, { role: "summary" });
    loops.forEach(({ noun }, loop) => {
      addRows(noun, pack(stepsOf[loop]?.get(index) ?? []), STEP, { role: "summary" });
    });
    for (const id of process.devices) {
      const device = at(devices, id);
      heading(device.name, 22);
      add("Busy share", [], PHASE, { role: "summary", device });
      const work = own.filter((event) => event.kind === "work" && event.device === id);
      const streams = [...Map.groupBy(work, (event) => event.stream)].sort(([a], [b]) => a - b);
      for (const [stream, list] of streams) addRows(`Stream ${stream}`, pack(list), EVENT);
      add("Idle", gapsOf.get(index)?.filter((gap) => gap.device === id) ?? [], GAP);
    }
    const seen = own.filter(
      (event) => event.tid !== NONE && (event.kind !== "work" || event.queued !== NONE),
    );
    // The threads that use the GPU most come first.
    const weight = (list: Event[]) => list.filter((event) => event.kind !== "sample").length;
    const threads = [...Map.groupBy(seen, (event) => event.tid)].map(([tid, list]) => ({
      tid,
      list,
      calls: weight(list),
    }));
    for (const { tid, list } of threads.sort((a, b) => b.calls - a.calls)) {
      const [ranges, others] = [
        list.filter((it) => it.kind === "range"),
        list.filter((it) => it.kind !== "range"),
      ];
      const made = calls(others);
      heading(`Thread ${tid}`, 22);
      addRows("Ranges", pack(ranges), EVENT);
      if (made.length) add("CUDA calls", made, CALL, { launcher: { process: index, tid } });
      addRows("Stack", stackRows(others, frames), SLICE);
    }
  });
  return lanes;
}

const byEnd = bisector((span: Span) => span.end);

/** The index of the first item that ends at `time` or later. */
export const firstAfter = (lane: Lane, time: number) => byEnd.left(lane.items, time);

/** The item that is nearest to `time`, and how far it is. */
export function nearest(lane: Lane, time: number): { item: Span; distance: number } | undefined {
  const index = firstAfter(lane, time);
  const near = lane.items.slice(Math.max(0, index - 1), index + 1);
  const measured = near.map((item) => ({ item, distance: Math.max(0, item.start - time, time - item.end) }));
  return measured.sort((a, b) => a.distance - b.distance)[0];
}

/** An item in its lane. */
export interface Spot {
  lane: Lane;
  item: Span;
}

export function spotOf(lanes: Lane[], item: Span | undefined): Spot | undefined {
  const lane = item && lanes.find((it) => it.items.includes(item, firstAfter(it, item.end)));
  return lane && item && { lane, item };
}

export function describe({ lane: { style }, item }: Spot): string[] {
  const time = style.omitsLength?.(item) ? [] : [duration(length(item))];
  return [style.text(item), ...time, ...(style.about?.(item) ?? [])];
}
