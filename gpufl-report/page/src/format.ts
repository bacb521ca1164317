// Numbers as the report's tables write them.

import type { Unit } from "./data";

const SCALES: Record<"nanoseconds" | "bytes", [size: number, suffix: string, from?: number][]> = {
  nanoseconds: [
    [1, "ns"],
    [1e3, "µs"],
    [1e6, "ms"],
    [1e9, "s"],
    [6e10, "min", 6e11],
    [3.6e12, "h", 7.2e12],
  ],
  bytes: [
    [1, "B"],
    [2 ** 10, "KiB"],
    [2 ** 20, "MiB"],
    [2 ** 30, "GiB"],
    [2 ** 40, "TiB"],
  ],
};

export function format(value: number, unit: Unit): string {
  if (unit === "count") return Math.round(value).toLocaleString("en-US");
  if (unit === "watts") return `${value.toFixed(0)} W`;
  if (unit === "share") return value > 0 && value < 0.0005 ? "<0.1%" : `${(value * 100).toFixed(1)}%`;
  const scales = SCALES[unit];
  const fitting = scales.findLast(([size, , from = size * 0.9995]) => Math.abs(value) >= from);
  const [size, suffix] = fitting ?? [1, scales[0]?.[1]];
  const scaled = Math.abs(value / size);
  const decimals = size === 1 || scaled >= 99.95 ? 0 : scaled >= 9.995 ? 1 : 2;
  return `${(value / size).toFixed(decimals)} ${suffix}`;
}

export const duration = (ns: number) => format(ns, "nanoseconds");
export const percent = (share: number) => format(share, "share");

export function counted(count: number, noun: string): string {
  return `${format(count, "count")} ${noun}${count === 1 ? "" : "s"}`;
}

/** How `after` differs from `before`, as `+12.3%`. */
export function change(before: number, after: number): string {
  if (!before || !after) return before ? "gone" : "new";
  const growth = after / before - 1;
  return Math.abs(growth) < 0.0005 ? "0.0%" : `${growth > 0 ? "+" : ""}${(growth * 100).toFixed(1)}%`;
}

/** An instant, with as many digits as tell it from one that is `step` ns later. */
export function instant(ns: number, step: number): string {
  const decimals = Math.min(9, Math.max(0, 9 - Math.floor(Math.log10(step))));
  return `${(ns / 1e9).toFixed(decimals)} s`;
}

const TITLES: Record<string, string> = {
  "gpu-time": "GPU time",
  "gpu-idle": "Idle time",
  "cpu-time": "CPU time",
  "sync-wait": "Waits",
  launches: "Launches",
  stalls: "Stall samples",
  "transfer-bytes": "Bytes copied",
  "alloc-bytes": "Bytes allocated",
  A: "A, scaled to B's work",
};

export const profileTitle = (type: string) => TITLES[type] ?? type;
