// The timeline: what is in sight, and what the pointer and the keys do.

import { scaleLinear } from "d3-scale";
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { amend, go, useAddress } from "../address";
import type { Frames } from "../data";
import { duration, percent } from "../format";
import { framesIn, Match } from "../stacks";
import { subjectName } from "../subject";
import { blank, hideTip, onKey, showTip, useSize } from "../surface";
import { Controls, Notes, Overview } from "./controls";
import { AXIS, draw } from "./draw";
import { confined, listen, scaled, shifted } from "./gestures";
import { arrange, describe, firstAfter, type Lane, nearest, type Spot, spotOf } from "./lanes";
import { length, opening, type Span, showing, subjectEvent, subjectGap, subjectStep } from "./model";

/** How far a click may miss, in pixels. */
const REACH = 4;
/** A browser limits how often the address may change. */
const ADDRESS_DELAY_MS = 150;

const arranged = new Map<Frames, Lane[]>();

function lanesFor(frames: Frames): Lane[] {
  const lanes = arranged.get(frames) ?? arrange(frames);
  arranged.set(frames, lanes);
  return lanes;
}

/** The time in sight. It follows the address, and the address follows it. */
function useSpan(from: string | undefined, to: string | undefined) {
  const asked = useMemo(() => {
    const span = { start: Number(from), end: Number(to) };
    return confined(Number.isFinite(length(span)) && length(span) > 0 ? span : opening());
  }, [from, to]);
  const [moved, setMoved] = useState<{ asked: Span; span: Span }>();
  const span = moved?.asked === asked ? moved.span : asked;
  useEffect(() => {
    if (span === asked) return;
    const timer = setTimeout(() => amend(showing(span, 0)), ADDRESS_DELAY_MS);
    return () => clearTimeout(timer);
  }, [span, asked]);
  return [span, (next: Span) => setMoved({ asked, span: confined(next) })] as const;
}

export function Timeline() {
  const address = useAddress();
  const frames = framesIn(address.frames);
  const lanes = lanesFor(frames);
  const [span, show] = useSpan(address.from, address.to);
  const scroller = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const size = useSize(scroller);
  const [scrollTop, setScrollTop] = useState(0);
  const x = scaleLinear([span.start, span.end], [size.width < 600 ? 78 : 112, size.width]);

  const name = subjectName(address.show);
  const match = useMemo(() => (name === undefined ? undefined : new Match([name])), [name]);
  const event = subjectEvent(address.show);
  const subject = event ?? subjectGap(address.show) ?? subjectStep(address.show);
  const selected = useMemo(() => spotOf(lanes, subject), [lanes, subject]);
  // A link to a name says by `at` which of its events to bring into sight.
  const pointed = useMemo(
    () => spotOf(lanes, subjectEvent(address.at) ?? subjectGap(address.at)),
    [lanes, address.at],
  );
  const [visited, setCursor] = useState<Spot>();
  const cursor = visited && lanes.includes(visited.lane) ? visited : undefined;

  const reveal = (lane?: Lane) => {
    const area = scroller.current;
    if (!area || !lane) return;
    const isInSight =
      lane.top >= area.scrollTop && lane.top + lane.height + AXIS <= area.scrollTop + area.clientHeight;
    if (!isInSight) area.scrollTop = lane.top - Math.min(area.clientHeight / 3, 100);
  };
  // In a store of many jobs, the first ones may have ended before this time.
  const hasItemInSight = (lane: Lane) =>
    (lane.items[firstAfter(lane, span.start)]?.start ?? Infinity) <= span.end;
  useLayoutEffect(() => reveal(lanes.find(hasItemInSight)), []);
  useLayoutEffect(() => reveal((selected ?? (match && pointed))?.lane), [selected, pointed, match]);
  useLayoutEffect(() => {
    const pen = blank(canvas.current, size);
    const outlined = [selected, cursor].filter((spot) => spot !== undefined);
    const work = event?.kind === "work" ? event : undefined;
    if (pen) draw(pen, { size, x, scrollTop, lanes, match, outlined, work });
  });

  const latest = useRef({ x, show });
  latest.current = { x, show };
  useLayoutEffect(() => {
    if (!canvas.current) return;
    listen(canvas.current, {
      x: () => latest.current.x,
      show: (next) => latest.current.show(next),
      scroll: (pixels) => scroller.current?.scrollBy(0, pixels),
    });
  }, []);

  const laneAt = ({ offsetX, offsetY }: MouseEvent) => {
    const y = offsetY - AXIS + scrollTop;
    const isInside = offsetY > AXIS && x.invert(offsetX) >= span.start;
    return isInside ? lanes.find((lane) => y >= lane.top && y < lane.top + lane.height) : undefined;
  };
  const spotAt = (pointer: MouseEvent): Spot | undefined => {
    const [lane, time] = [laneAt(pointer), x.invert(pointer.offsetX)];
    const near = lane && nearest(lane, time);
    return near && near.distance <= x.invert(pointer.offsetX + REACH) - time
      ? { lane, item: near.item }
      : undefined;
  };
  const hover = (pointer: PointerEvent) => {
    const [spot, device] = [spotAt(pointer), laneAt(pointer)?.device];
    const share = device?.busy[Math.floor(x.invert(pointer.offsetX) / device.step_ns)] ?? null;
    const busy = device
      ? [share === null ? "Not observed" : `${percent(share)} busy in ${duration(device.step_ns)}`]
      : [];
    showTip(pointer, spot ? describe(spot) : busy);
  };
  const open = (spot?: Spot) => {
    const detail = spot?.lane.style.show?.(spot.item);
    if (detail && detail !== address.show) go({ ...showing(span, 0), show: detail, at: undefined });
  };
  const fit = (spot?: Spot) => spot && go(showing(spot.item, 0.1));

  const middle = (it: Span) => (Math.max(it.start, span.start) + Math.min(it.end, span.end)) / 2;
  const moveTo = (lane?: Lane, item?: Span) => {
    if (!lane || !item) return;
    setCursor({ lane, item });
    reveal(lane);
    if (item.end < span.start || item.start > span.end) {
      show(shifted(span, ((item.start + item.end) / 2 - middle(span)) / length(span)));
    }
  };
  const here = cursor ?? selected;
  const across = (by: number) => {
    const time = middle(here?.item ?? span);
    const inSight = lanes.filter(
      (lane) => (nearest(lane, middle(span))?.distance ?? Infinity) <= length(span) / 2,
    );
    const ahead = inSight.filter((lane) => !here || Math.sign(lane.top - here.lane.top) === by);
    const lane = here && by < 0 ? ahead.at(-1) : ahead[0];
    moveTo(lane, lane && nearest(lane, time)?.item);
  };
  const along = (by: number) =>
    here ? moveTo(here.lane, here.lane.items[here.lane.items.indexOf(here.item) + by]) : across(1);
  const zoomBy = (factor: number) => () => {
    const isInSight = here && here.item.end >= span.start && here.item.start <= span.end;
    show(scaled(span, factor, middle(isInSight ? here.item : span)));
  };
  const keys = {
    ArrowLeft: () => along(-1),
    ArrowRight: () => along(1),
    ArrowUp: () => across(-1),
    ArrowDown: () => across(1),
    Enter: () => open(here),
    f: () => fit(here),
    w: zoomBy(0.6),
    s: zoomBy(1 / 0.6),
    "+": zoomBy(0.6),
    "-": zoomBy(1 / 0.6),
    a: () => show(shifted(span, -0.2)),
    d: () => show(shifted(span, 0.2)),
  };
  const last = lanes.at(-1);

  return (
    <>
      <Controls span={span} show={show} frames={frames} />
      <Overview span={span} show={show} />
      <div
        id="timeline"
        class="canvas"
        ref={scroller}
        onScroll={(it) => setScrollTop(it.currentTarget.scrollTop)}
      >
        <div style={{ height: `${AXIS + (last ? last.top + last.height : 0)}px` }}>
          <canvas
            ref={canvas}
            tabIndex={0}
            aria-label="Timeline. The arrow keys choose an event, and Enter opens it."
            onPointerMove={hover}
            onPointerLeave={hideTip}
            onClick={(pointer) => {
              // The first click of two has opened the panel, which moved what is under the pointer.
              if (pointer.detail > 1) return;
              canvas.current?.focus({ preventScroll: true });
              setCursor(undefined);
              open(spotAt(pointer));
            }}
            onDblClick={(pointer) => fit(selected ?? spotAt(pointer))}
            onKeyDown={(key) => onKey(key, keys)}
            onBlur={() => setCursor(undefined)}
          />
        </div>
      </div>
      <p class="status" aria-live="polite">
        {here && [here.lane.title, ...describe(here)].filter(Boolean).join(" · ")}
      </p>
      <Notes span={span} />
    </>
  );
}
