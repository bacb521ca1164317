// Line charts over time, with a line for each GPU. A null is a time that was not observed.

import "uplot/dist/uPlot.min.css";
import uPlot from "uplot";
import { themed } from "../colours";
import { at, type Chart, data } from "../data";
import { duration, format } from "../format";
import { darkTheme } from "../surface";

const COLOURS = ["#1a9e72", "#3b82f6", "#f59e0b", "#a855f7", "#ef4444", "#06b6d4", "#84cc16", "#ec4899"];
const HEIGHT = 170;

function options({ title, unit, series }: Chart): uPlot.Options {
  const axis = (text: (value: number) => string): uPlot.Axis => ({
    stroke: () => themed("--soft"),
    grid: { stroke: () => themed("--line"), width: 1 },
    ticks: { show: false },
    values: (_, ticks) => ticks.map((tick) => (tick ? text(tick) : "0")),
  });
  // Bytes get round ticks in powers of two.
  const incrs = unit === "bytes" ? Array.from({ length: 50 }, (_, power) => 2 ** power) : undefined;
  return {
    title,
    width: 300,
    height: HEIGHT,
    cursor: { y: false },
    scales: { x: { time: false }, y: { range: (_, __, max) => [0, unit === "share" ? 1 : max * 1.1 || 1] } },
    axes: [
      { ...axis(duration), size: 26, space: 80 },
      { ...axis((value) => format(value, unit)), size: 66, ...(incrs && { incrs }) },
    ],
    series: [
      { label: "At", value: (_, ns) => (ns === null ? "–" : duration(ns)) },
      ...series.map(({ name }, index): uPlot.Series => {
        const stroke = at(COLOURS, index % COLOURS.length);
        const fill = series.length === 1 ? `${stroke}24` : undefined;
        // A reading with none beside it makes no line.
        const isAlone = (values: (number | null)[], at: number) =>
          values[at] !== null && (values[at - 1] ?? null) === null && (values[at + 1] ?? null) === null;
        const alone = at(series, index).values.flatMap((_, at, all) => (isAlone(all, at) ? [at] : []));
        const points = { show: false, size: 4, fill: stroke, filter: alone };
        return {
          label: name,
          stroke,
          fill,
          points,
          value: (_, it) => (it === null ? "–" : format(it, unit)),
        };
      }),
    ],
  };
}

export function drawCharts(area: HTMLElement) {
  for (const chart of data.charts) {
    const panel = area.appendChild(document.createElement("div"));
    const times = at(chart.series, 0).values.map((_, index) => (index + 0.5) * chart.step_ns);
    const plot = new uPlot(options(chart), [times, ...chart.series.map((it) => it.values)], panel);
    const fit = () => plot.setSize({ width: panel.clientWidth, height: HEIGHT });
    new ResizeObserver(() => requestAnimationFrame(fit)).observe(panel);
    darkTheme.addEventListener("change", () => plot.redraw(false));
  }
}
