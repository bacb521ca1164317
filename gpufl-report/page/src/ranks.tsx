// A map of the steps of a loop that several processes run, with a row for each rank.

import { median, quantile } from "d3-array";
import { scaleLinear } from "d3-scale";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { Choice, go, useAddress } from "./address";
import { themed } from "./colours";
import { at, data } from "./data";
import { duration } from "./format";
import { blank, hideTip, label, onKey, showTip, useSize } from "./surface";
import { type Loop, length, model, type Step, stepAddress, stepTitle, subjectStep } from "./timeline/model";

const [GUTTER, AXIS, MIN_CELL] = [84, 22, 3];
const COLOURS = ["#e3f1ea", "#f6cf8b", "#d9382c"];

const MEASURES: Record<string, [title: string, of: (step: Step) => number]> = {
  own: ["Time outside collectives", (step) => Math.max(0, length(step) - step.collective)],
  collectives: ["Time in collectives", (step) => step.collective],
  step: ["Step time", length],
  idle: ["Idle time", (step) => Math.max(0, length(step) - step.busy)],
};

const shared = (data.timeline?.loops ?? []).flatMap(({ steps }, loop) =>
  new Set(steps.process).size > 1 ? [loop] : [],
);
export const hasRanks = shared.length > 0;

function rankTitle(process: number): string {
  const { rank, title } = at(model().processes, process);
  return rank === null ? title : `rank ${rank}`;
}

/** Where there are more steps than columns, a cell has the step with the greatest value. */
function chart(loop: Loop, value: (step: Step) => number, maxColumns: number) {
  const count = loop.steps.reduce((most, step) => Math.max(most, step.number + 1), 0);
  const perColumn = Math.ceil(count / maxColumns / loop.stride) * loop.stride;
  const rows = [...Map.groupBy(loop.steps, (step) => step.process)].map(([process, steps]) => {
    const cells: (Step | undefined)[] = [];
    for (const step of steps) {
      const column = Math.floor(step.number / perColumn);
      const known = cells[column];
      if (!known || value(step) > value(known)) cells[column] = step;
    }
    return { title: rankTitle(process), cells, usual: median(steps, value) ?? 0 };
  });
  // One stall must not pale the rest, and differences of under a tenth must not glare.
  const values = rows.flatMap((row) => row.cells.flatMap((step) => (step ? [value(step)] : [])));
  const low = quantile(values, 0.02) ?? 0;
  const high = Math.max(quantile(values, 0.98) ?? 0, ...rows.map((row) => row.usual), low * 1.1, low + 1);
  const colour = scaleLinear([low, (low + high) / 2, high], COLOURS).clamp(true);
  return { rows, perColumn, columns: Math.ceil(count / perColumn), low, high, colour };
}

export function Ranks() {
  const address = useAddress();
  const loop = at(model().loops, shared.find((index) => String(index) === address.loop) ?? at(shared, 0));
  // Ranks wait for one another in collectives, so their step times are alike even if one is slow.
  const offered = loop.steps.some((step) => step.collective) ? Object.keys(MEASURES) : ["step", "idle"];
  const measure = offered.find((key) => key === address.measure) ?? at(offered, 0);
  const [title, value] = MEASURES[measure] ?? ["", length];
  const area = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const size = useSize(area);
  const room = Math.max(size.width - GUTTER, MIN_CELL);
  const map = useMemo(() => chart(loop, value, Math.floor(room / MIN_CELL)), [loop, value, room]);
  const [width, height] = [room / map.columns, map.rows.length > 256 ? 4 : map.rows.length > 24 ? 14 : 28];
  const [[row, column], setCursor] = useState([-1, 0]);
  const [cursor, selected] = [map.rows[row]?.cells[column], subjectStep(address.show)];

  useLayoutEffect(() => {
    const pen = blank(canvas.current, { width: size.width, height: AXIS + map.rows.length * height });
    if (!pen) return;
    pen.fillStyle = themed("--soft");
    pen.fillText("Step", 6, AXIS / 2);
    const numbers = scaleLinear([0, map.columns * map.perColumn], [GUTTER, size.width]);
    for (const tick of numbers.ticks(room / 90).filter(Number.isInteger)) {
      pen.fillText(String(tick), numbers(tick) + 2, AXIS / 2);
    }
    map.rows.forEach(({ title }, y) => {
      if (y % Math.ceil(12 / height) === 0) label(pen, title, 6, AXIS + (y + 0.5) * height, GUTTER - 8);
    });
    pen.strokeStyle = themed("--ink");
    pen.lineWidth = 2;
    map.rows.forEach(({ cells }, y) => {
      cells.forEach((step, x) => {
        if (!step) return;
        const box = [
          GUTTER + x * width,
          AXIS + y * height,
          width > 6 ? width - 1 : width + 0.5,
          height - 1,
        ] as const;
        pen.fillStyle = map.colour(value(step));
        pen.fillRect(...box);
        if (step === cursor || step === selected)
          pen.strokeRect(box[0] + 1, box[1] + 1, box[2] - 2, box[3] - 2);
      });
    });
  });

  const stepAt = ({ offsetX, offsetY }: MouseEvent) =>
    map.rows[Math.floor((offsetY - AXIS) / height)]?.cells[Math.floor((offsetX - GUTTER) / width)];
  const describe = (step?: Step) =>
    step ? [`${stepTitle(step)} of ${rankTitle(step.process)}`, `${title}: ${duration(value(step))}`] : [];
  const open = (step?: Step) => step && go({ show: stepAddress(step) });
  const within = (index: number, count: number) => Math.max(0, Math.min(index, count - 1));
  const move = (down: number, right: number) => () =>
    setCursor([within(row + down, map.rows.length), within(column + right, map.columns)]);
  const highest = map.rows.reduce((most, it) => (it.usual > most.usual ? it : most));

  return (
    <>
      <div class="controls">
        {shared.length > 1 && (
          <Choice
            label="Loop"
            name="loop"
            value={String(loop.index)}
            options={shared.map((index) => [String(index), at(model().loops, index).noun])}
          />
        )}
        <Choice
          label="Measure"
          name="measure"
          value={measure}
          options={offered.map((key) => [key, MEASURES[key]?.[0] ?? key])}
        />
        <span class="scale">
          {duration(map.low)}
          <i style={{ background: `linear-gradient(to right, ${COLOURS.join()})` }} />
          {duration(map.high)}
        </span>
      </div>
      <p id="highest">
        The median is highest in {highest.title}, at {duration(highest.usual)}. In the other ranks it is about{" "}
        {duration(median(map.rows, (it) => (it === highest ? undefined : it.usual)) ?? 0)}.
      </p>
      <div id="rank-map" class="canvas" ref={area}>
        <canvas
          ref={canvas}
          tabIndex={0}
          aria-label="Ranks by step. The arrow keys choose a step, and Enter opens it."
          onPointerMove={(pointer) => showTip(pointer, describe(stepAt(pointer)))}
          onPointerLeave={hideTip}
          onClick={(pointer) => open(stepAt(pointer))}
          onKeyDown={(key) =>
            onKey(key, {
              ArrowUp: move(-1, 0),
              ArrowDown: move(1, 0),
              ArrowLeft: move(0, -1),
              ArrowRight: move(0, 1),
              Enter: () => open(cursor),
            })
          }
        />
      </div>
      <p class="status" aria-live="polite">
        {describe(cursor).join(" · ")}
      </p>
      <p class="hint">
        {measure === "own" && "A slow rank is red here, while the others wait for it in their collectives. "}
        {map.perColumn > 1 && `A cell is the highest of ${map.perColumn} steps. `}
        Click a cell for its step.<span class="keys"> Keys: arrows and Enter.</span>
      </p>
    </>
  );
}
