// What the drawn views share: their size, their canvas and the tooltip.

import type { RefObject } from "preact";
import { useEffect, useLayoutEffect, useState } from "preact/hooks";

export const darkTheme = matchMedia("(prefers-color-scheme: dark)");

export interface Size {
  width: number;
  height: number;
}

/** The inner size of an element. It is a new object after a change of theme too, which calls for a redraw. */
export function useSize(ref: RefObject<HTMLElement | null>): Size {
  const [size, setSize] = useState({ width: 0, height: 0 });
  useLayoutEffect(() => {
    const element = ref.current;
    if (!element) return;
    const measure = () => setSize({ width: element.clientWidth, height: element.clientHeight });
    const observer = new ResizeObserver(measure);
    observer.observe(element);
    darkTheme.addEventListener("change", measure);
    measure();
    return () => {
      observer.disconnect();
      darkTheme.removeEventListener("change", measure);
    };
  }, [ref]);
  useEffect(() => hideTip, []);
  return size;
}

/** Clears a canvas, and gives it this size in CSS pixels. */
export function blank(canvas: HTMLCanvasElement | null, { width, height }: Size) {
  const pen = canvas?.getContext("2d");
  if (!canvas || !pen || width <= 0) return undefined;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  canvas.style.height = `${height}px`;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `11px ${getComputedStyle(canvas).fontFamily}`;
  pen.textBaseline = "middle";
  return pen;
}

/** Writes as much of `text` as fits. The canvases use a font of fixed width. */
export function label(pen: CanvasRenderingContext2D, text: string, x: number, y: number, room: number) {
  const letters = Math.floor(room / 6.7);
  if (letters >= 3) pen.fillText(text.length > letters ? `${text.slice(0, letters - 1)}…` : text, x, y);
}

const tip = document.body.appendChild(
  Object.assign(document.createElement("div"), { id: "tip", hidden: true }),
);
const MAX_TIP_LINE = 400;

export function hideTip() {
  tip.hidden = true;
}

export function showTip(event: PointerEvent, lines: string[]) {
  const cut = (line: string) => (line.length > MAX_TIP_LINE ? `${line.slice(0, MAX_TIP_LINE)}…` : line);
  tip.textContent = lines.map(cut).join("\n");
  tip.hidden = !lines.length || event.pointerType === "touch";
  const place = (from: number, size: number, room: number) =>
    `${Math.max(0, Math.min(from + 14, room - size - 8))}px`;
  tip.style.left = "0";
  tip.style.left = place(event.clientX, tip.offsetWidth, innerWidth);
  const fitsBelow = event.clientY + tip.offsetHeight + 22 < innerHeight;
  tip.style.top = `${event.clientY + (fitsBelow ? 14 : -tip.offsetHeight - 8)}px`;
}

/** Runs what `actions` has for a key that was pressed alone. */
export function onKey(event: KeyboardEvent, actions: Record<string, () => void>) {
  const action = actions[event.key];
  if (!action || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  action();
}
