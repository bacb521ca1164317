// Draws the lanes that are in sight.

import { tickStep } from "d3-array";
import type { ScaleLinear } from "d3-scale";
import { INK, themed } from "../colours";
import { at, type Device } from "../data";
import { duration, instant, percent } from "../format";
import type { Match } from "../stacks";
import { label, type Size } from "../surface";
import { firstAfter, type Lane, type Spot } from "./lanes";
import { type Event, launchOf, model, type Span } from "./model";

export const AXIS = 22;

export interface Scene {
  size: Size;
  /** From time to pixels. The lanes' titles are left of its range. */
  x: ScaleLinear<number, number>;
  scrollTop: number;
  lanes: Lane[];
  /** What does not match is dimmed. */
  match?: Match;
  outlined: Spot[];
  /** The GPU work whose launch gets an arrow. */
  work?: Event;
}

type Pen = CanvasRenderingContext2D;

export function draw(pen: Pen, scene: Scene) {
  const { size, x, scrollTop, lanes } = scene;
  const gutter = at(x.range(), 0);
  const visible = lanes.filter((it) => it.top + it.height > scrollTop && it.top < scrollTop + size.height);
  const count = Math.max(2, (size.width - gutter) / 130);
  const ticks = x.ticks(count);

  pen.save();
  pen.beginPath();
  pen.rect(gutter, AXIS, size.width, size.height);
  pen.clip();
  pen.fillStyle = themed("--line");
  for (const tick of ticks) pen.fillRect(Math.round(x(tick)), AXIS, 1, size.height);
  pen.translate(0, AXIS - scrollTop);
  const stripes = stripesOf(pen);
  for (const lane of visible) {
    if (lane.role === "events") drawMissing(pen, scene, lane, stripes);
    if (lane.device) drawBusy(pen, scene, lane, lane.device);
    drawItems(pen, scene, lane);
  }
  pen.restore();

  pen.save();
  pen.translate(0, AXIS - scrollTop);
  for (const lane of visible) drawTitle(pen, scene, lane);
  pen.beginPath();
  pen.rect(gutter, scrollTop, size.width, size.height);
  pen.clip();
  drawMarks(pen, scene);
  pen.restore();

  pen.fillStyle = themed("--card");
  pen.fillRect(0, 0, size.width, AXIS);
  pen.fillStyle = themed("--soft");
  const step = tickStep(x.invert(gutter), x.invert(size.width), count);
  for (const tick of ticks) pen.fillText(instant(tick, step), x(tick) + 3, AXIS / 2);
  label(pen, `↔ ${duration(x.invert(size.width) - x.invert(gutter))}`, 6, AXIS / 2, gutter - 6);
}

function drawTitle(pen: Pen, { size, x }: Scene, { title, top, height, role }: Lane) {
  const isHeading = role === "heading";
  if (isHeading) {
    pen.fillStyle = themed("--page");
    pen.fillRect(0, top + 2, size.width, height - 4);
  }
  pen.fillStyle = themed(isHeading ? "--ink" : "--soft");
  label(pen, title, 6, top + height / 2, (isHeading ? size.width : at(x.range(), 0)) - 6);
}

function stripesOf(pen: Pen): CanvasPattern | string {
  const tile = new OffscreenCanvas(8, 8).getContext("2d");
  if (!tile) return themed("--line");
  tile.fillStyle = themed("--line");
  for (let at = 0; at < 8; at++) tile.fillRect(at, 7 - at, 1.5, 1);
  return pen.createPattern(tile.canvas, "repeat") ?? themed("--line");
}

/** The part of `span` that is on the canvas, as its left edge and width. */
function extent({ x, size }: Scene, { start, end }: Span): [number, number] {
  const clamp = (pixel: number) => Math.max(at(x.range(), 0) - 2, Math.min(size.width + 2, pixel));
  return [clamp(x(start)), clamp(x(end)) - clamp(x(start))];
}

/** Stripes the times whose events the page does not have. */
function drawMissing(pen: Pen, scene: Scene, lane: Lane, stripes: CanvasPattern | string) {
  const { end } = model().whole;
  pen.fillStyle = stripes;
  let start = 0;
  for (const kept of [...lane.process.detailed, { start: end, end }]) {
    const [left, width] = extent(scene, { start, end: kept.start });
    pen.fillRect(left, lane.top, width, lane.height);
    start = kept.end;
  }
}

function drawBusy(pen: Pen, scene: Scene, { top, height }: Lane, { busy, step_ns }: Device) {
  const [back, front] = [themed("--line"), themed("--accent")];
  busy.forEach((share, index) => {
    if (share === null) return;
    const [left, width] = extent(scene, { start: index * step_ns, end: (index + 1) * step_ns });
    const [from, to, full] = [Math.round(left), Math.round(left + width), height - 2];
    // From close up, a bar would pass for the busy time of what is in sight.
    if (scene.x(step_ns) - scene.x(0) > scene.size.width / 3) {
      pen.fillStyle = themed("--soft");
      const text = `${percent(share)} in ${duration(step_ns)}`;
      label(pen, text, from + 5, top + height / 2, to - from - 7);
      return;
    }
    pen.fillStyle = back;
    pen.fillRect(from, top + 1, to - from, full);
    pen.fillStyle = front;
    pen.fillRect(from, top + 1 + full * (1 - share), to - from, full * share);
  });
}

/** Items that are narrower than a pixel share it. It has the colour of the longest, and is as strong as they are long. */
function drawItems(pen: Pen, scene: Scene, lane: Lane) {
  const { x, match } = scene;
  const { items, style, top, height } = lane;
  const [from = 0, to = 0] = x.domain();
  const [gutter = 0, right = 0] = x.range();
  const perNs = (right - gutter) / (to - from);
  const isLit = (item: Span) => !match || (style.matches?.(match, item) ?? true);
  const fill = (item: Span, left: number, width: number, strength: number) => {
    pen.globalAlpha = isLit(item) ? strength : strength * 0.22;
    pen.fillStyle = style.colour(item);
    pen.fillRect(left, top + 1, width, height - 2);
  };

  let shared: { pixel: number; cover: number; item: Span; rank: number } | undefined;
  let lastPixel = -Infinity;
  const flush = () => {
    if (!shared) return;
    // What is searched for, or stands alone, must show however short it is.
    const mustShow = shared.rank > 1 || shared.pixel > lastPixel + 8;
    fill(shared.item, shared.pixel, 1, mustShow ? 1 : Math.min(1, 0.2 + shared.cover));
    lastPixel = shared.pixel;
  };
  for (let index = firstAfter(lane, from); index < items.length; index++) {
    const item = at(items, index);
    if (item.start > to) break;
    const cover = (item.end - item.start) * perNs;
    if (cover >= 1) {
      const [left, width] = extent(scene, item);
      fill(item, left, width > 4 ? width - 1 : width, 1);
      pen.fillStyle = isLit(item) ? INK : themed("--soft");
      pen.globalAlpha = 1;
      if (width > 26) label(pen, style.text(item), left + 5, top + height / 2, width - 7);
      continue;
    }
    const pixel = Math.floor(gutter + (item.start - from) * perNs);
    const rank = cover + (match && style.matches?.(match, item) ? 2 : 0);
    if (shared?.pixel !== pixel) {
      flush();
      shared = { pixel, cover: 0, item, rank };
    }
    shared.cover += cover;
    if (rank > shared.rank) Object.assign(shared, { item, rank });
  }
  flush();
  pen.globalAlpha = 1;
}

function drawMarks(pen: Pen, scene: Scene) {
  const { x, lanes, outlined, work } = scene;
  pen.strokeStyle = themed("--ink");
  pen.lineWidth = 2;
  for (const { lane, item } of outlined) {
    const [left, width] = extent(scene, item);
    pen.strokeRect(left, lane.top + 1, Math.max(width, 1), lane.height - 2);
  }
  const stream = outlined.find(({ item }) => item === work)?.lane;
  const thread = lanes.find(
    ({ launcher }) => launcher?.process === work?.process && launcher?.tid === work?.tid,
  );
  if (!work || !stream || !thread) return;
  const [fromX, fromY] = [x(launchOf(work)), thread.top + thread.height / 2];
  pen.lineWidth = 1.5;
  pen.fillStyle = themed("--ink");
  pen.beginPath();
  pen.arc(fromX, fromY, 3, 0, 2 * Math.PI);
  pen.fill();
  pen.moveTo(fromX, fromY);
  pen.lineTo(x(work.start), stream.top + stream.height - 1);
  pen.stroke();
}
