// The colours of frames and events. They are light in both themes, under dark text.

import { scaleLinear } from "d3-scale";
import { data, type Kind } from "./data";

export const INK = "#12161c";
export const MATCH = "#f9a8e0";
export const WAIT = "#c4b5fd";

/** A hue, how far names spread around it, and a saturation. */
const HUES: Record<Kind, [number, number, number]> = {
  process: [252, 0, 45],
  python: [210, 20, 80],
  module: [188, 10, 60],
  operator: [56, 10, 70],
  native: [38, 14, 85],
  marker: [220, 0, 12],
  gpu: [140, 60, 52],
  idle: [220, 0, 12],
  range: [290, 60, 45],
};
const CAUSES: Record<string, string> = {
  "[idle: on CPU]": "#f8908a",
  "[idle: in a wait]": WAIT,
  "[idle: before launch]": "#fbbf77",
};
const PHASES: Record<string, string> = { "steady state": "#a7dcc4", stall: "#f8908a", compiling: "#fbbf77" };

const known: string[] = [];

export function colourOf(id: number): string {
  const { kind = "marker", short = "" } = data.names[id] ?? {};
  const [hue, spread, saturation] = HUES[kind];
  // Multiples of the golden ratio set neighbours far apart.
  const offset = ((id * 0.618) % 1) - 0.5;
  known[id] ??= CAUSES[short] ?? `hsl(${hue + offset * spread} ${saturation}% ${76 + offset * 8}%)`;
  return known[id];
}

export const phaseColour = (phase: string) => PHASES[phase] ?? "#d3d7de";

const growth = scaleLinear([-1, 0, 1], ["#6ea3f8", "#e8eaee", "#f87a72"]).clamp(true);

/** Red for more and blue for less. A change by half has the full colour. */
export function changeColour(before: number, after: number): string {
  const part = before ? (after / before - 1) / 0.5 : 1;
  return growth(Math.sign(part) * Math.sqrt(Math.abs(part)));
}

/** A colour of the current theme, such as `--soft`. */
export const themed = (name: string) => getComputedStyle(document.documentElement).getPropertyValue(name);
