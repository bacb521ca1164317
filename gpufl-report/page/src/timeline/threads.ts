// Works out a thread's stacks over time, from the moments at which gpufl saw it: launches, calls and CPU samples.

import type { Frames } from "../data";
import { frameFilter, isOperation, isPython, nameOf, stackOf } from "../stacks";
import { type Event, launchOf, type Span } from "./model";

/** A launch's length is not recorded. It takes about this long. */
export const LAUNCH_NS = 4000;
/** A frame that is seen twice within this time is taken to have run in between. It is two CPU samples. */
const MAX_UNSEEN_NS = 21e6;
/** What follows these markers ran at another time: as the graph was captured, or the model compiled. */
const NOT_RUNNING = ["[graph]", "[compiled]"];

export interface Slice extends Span {
  name: number;
}

function runningFrames(site: number): number[] {
  const stack = stackOf(site).filter((id) => nameOf(id).kind !== "process" && !isOperation(id));
  const end = stack.findIndex((id) => NOT_RUNNING.includes(nameOf(id).short));
  return end < 0 ? stack : stack.slice(0, end);
}

/** When a thread was in the call or the sample that `event` stands for. */
export function onThread(event: Event): Span {
  if (event.kind !== "work" && event.end > event.start) return event;
  const start = launchOf(event);
  return { start, end: start + LAUNCH_NS };
}

/** A row of slices for each depth of the stack. */
export function stackRows(events: Event[], frames: Frames): Slice[][] {
  const seen = events
    .map((event) => ({ event, span: onThread(event) }))
    .sort((a, b) => a.span.start - b.span.start);
  const sites = [...new Set(events.map((event) => event.site))];
  const shows = frameFilter(frames, sites.some(isPython));
  const stacks = new Map(sites.map((site) => [site, runningFrames(site).filter(shows)]));
  const rows: Slice[][] = [];
  const open: Slice[] = [];
  let [lastEnd, blockedUntil] = [0, 0];
  for (const { event, span } of seen) {
    // A thread that spins in a wait is sampled too.
    if (event.kind === "sample" && span.start < blockedUntil) continue;
    if (event.kind === "wait") blockedUntil = span.end;
    const stack = stacks.get(event.site) ?? [];

    let same = 0;
    while (span.start - lastEnd <= MAX_UNSEEN_NS && same < stack.length && open[same]?.name === stack[same])
      same++;
    lastEnd = Math.max(span.end, blockedUntil);
    open.forEach((slice, depth) => {
      slice.end = depth < same ? lastEnd : Math.min(slice.end, span.start);
    });
    open.length = same;
    for (const name of stack.slice(same)) {
      const slice = { start: span.start, end: lastEnd, name };
      rows[open.length] ??= [];
      rows[open.length]?.push(slice);
      open.push(slice);
    }
  }
  return rows;
}
