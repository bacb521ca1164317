// Zooms and pans the timeline by wheel, drag and pinch.

import type { ScaleLinear } from "d3-scale";
import { select } from "d3-selection";
import { type D3ZoomEvent, zoom, zoomIdentity, zoomTransform } from "d3-zoom";
import { length, model, type Span } from "./model";

const MIN_NS = 100;

/** `span`, moved and cut so that it lies in the run. */
export function confined(span: Span): Span {
  const { end } = model().whole;
  const ns = Math.min(Math.max(length(span), MIN_NS), end);
  const start = Math.max(0, Math.min((span.start + span.end - ns) / 2, end - ns));
  return { start, end: start + ns };
}

/** `span`, `factor` times as long, with the instant `fixed` where it was. */
export function scaled(span: Span, factor: number, fixed = (span.start + span.end) / 2): Span {
  return { start: fixed + (span.start - fixed) * factor, end: fixed + (span.end - fixed) * factor };
}

export function shifted(span: Span, share: number): Span {
  return { start: span.start + length(span) * share, end: span.end + length(span) * share };
}

export interface Viewport {
  /** From the times in sight to pixels. */
  x(): ScaleLinear<number, number>;
  show(span: Span): void;
  scroll(pixels: number): void;
}

/**
 * d3 recognizes the gestures. Only each step's change is taken from it, since the address, the keys
 * and the window's size also change what is in sight.
 */
export function listen(canvas: HTMLCanvasElement, viewport: Viewport) {
  const spanOf = (x: ScaleLinear<number, number>) => {
    const [start = 0, end = 0] = x.domain();
    return { start, end };
  };
  let last = zoomIdentity;
  const behaviour = zoom<HTMLCanvasElement, unknown>()
    .clickDistance(4)
    // A plain wheel scrolls the lanes. A pinch on a touchpad comes as a wheel with Ctrl.
    .filter((event: MouseEvent) => (event.type === "wheel" ? event.ctrlKey || event.metaKey : !event.button))
    .wheelDelta((event) => Math.max(-0.6, Math.min(0.6, -event.deltaY * (event.deltaMode ? 0.2 : 0.02))))
    .on("start", () => {
      last = zoomTransform(canvas);
    })
    .on("zoom", ({ transform }: D3ZoomEvent<HTMLCanvasElement, unknown>) => {
      const k = transform.k / last.k;
      const step = zoomIdentity.translate(transform.x - last.x * k, 0).scale(k);
      if (k === 1) viewport.scroll(last.y - transform.y);
      last = transform;
      viewport.show(spanOf(step.rescaleX(viewport.x())));
    });
  select(canvas).call(behaviour).on("dblclick.zoom", null);
  canvas.addEventListener(
    "wheel",
    (event) => {
      if (event.ctrlKey || Math.abs(event.deltaX) <= Math.abs(event.deltaY)) return;
      event.preventDefault();
      viewport.show(shifted(spanOf(viewport.x()), event.deltaX / canvas.clientWidth));
    },
    { passive: false },
  );
}
