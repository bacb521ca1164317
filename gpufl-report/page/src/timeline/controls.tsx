// What stands around the timeline's canvas: the places to go to, the map of the run, and the notes.

import { Choice, go, Link } from "../address";
import type { Frames } from "../data";
import { duration } from "../format";
import { FRAMES } from "../stacks";
import { scaled } from "./gestures";
import {
  isDetailed,
  length,
  model,
  type Span,
  type Step,
  selecting,
  showing,
  stepAddress,
  stepTitle,
  subjectStep,
} from "./model";

interface Props {
  span: Span;
  show(span: Span): void;
}

function StepOption({ step, note }: { step: Step; note: string }) {
  const { rank } = model().processes[step.process] ?? {};
  return (
    <option value={stepAddress(step)}>
      {`${stepTitle(step)}${rank ? ` of rank ${rank}` : ""}: ${duration(length(step))}, ${note}`}
    </option>
  );
}

export function Controls({ span, show, frames }: Props & { frames: Frames }) {
  const { whole, steady, loops } = model();
  const typical = loops[0]?.typical;
  const toStep = (step: Step) => ({ ...showing(step), show: stepAddress(step) });
  const choose = (select: HTMLSelectElement) => {
    const step = subjectStep(select.value);
    select.value = "";
    if (step) go(toStep(step));
  };
  return (
    <div class="controls">
      <Link class="button" to={showing(whole, 0)}>
        Whole run
      </Link>
      {steady && (
        <Link class="button" to={showing(steady, 0)}>
          Steady state
        </Link>
      )}
      {typical && (
        <>
          <Link class="button" to={toStep(typical)}>
            Typical step
          </Link>
          <select aria-label="Slowest steps" class="menu" onChange={(event) => choose(event.currentTarget)}>
            <option value="">Slowest steps</option>
            {loops.map((loop) => (
              <optgroup key={loop.index} label={loop.noun}>
                {loop.slowest.map((step) => (
                  <StepOption key={step.index} step={step} note={step.phase} />
                ))}
                <StepOption step={loop.typical} note="typical" />
              </optgroup>
            ))}
          </select>
        </>
      )}
      <button type="button" aria-label="Zoom out" onClick={() => show(scaled(span, 2))}>
        −
      </button>
      <button type="button" aria-label="Zoom in" onClick={() => show(scaled(span, 0.5))}>
        +
      </button>
      <Choice label="Frames" name="frames" value={frames} options={FRAMES} />
    </div>
  );
}

/** The process that the notes are about. */
const mainProcess = () => model().loops[0]?.typical.process ?? 0;

/** The whole run, with the part that is in sight and the parts that have single events. */
export function Overview({ span, show }: Props) {
  const { whole, processes } = model();
  const place = (it: Span) => ({
    left: `${(100 * it.start) / whole.end}%`,
    width: `${(100 * length(it)) / whole.end}%`,
  });
  const centre = (event: PointerEvent, bar: HTMLElement) => {
    if (!event.buttons) return;
    const { left, width } = bar.getBoundingClientRect();
    const start = ((event.clientX - left) / width) * whole.end - length(span) / 2;
    show({ start, end: start + length(span) });
  };
  return (
    <div
      id="overview"
      title="The whole run. The frame is the part in sight."
      onPointerDown={(event) => centre(event, event.currentTarget)}
      onPointerMove={(event) => centre(event, event.currentTarget)}
    >
      {processes[mainProcess()]?.detailed.map((it) => (
        <i key={it.start} style={place(it)} />
      ))}
      <b style={place(span)} />
    </div>
  );
}

export function Notes({ span }: { span: Span }) {
  const { loops, processes } = model();
  const stride = Math.max(1, ...loops.map((loop) => loop.stride));
  return (
    <p class="hint">
      {processes.some((_, process) => !isDetailed(process, span)) && (
        <span id="missing">
          The page has no single events where the lanes are striped. For those, zoom in on them, and run the
          report with <code>{selecting(span)}</code>.{" "}
        </span>
      )}
      {stride > 1 && `Only the longest of every ${stride} steps is drawn. `}
      Drag to pan, and pinch or Ctrl+scroll to zoom. Stacks are joined up from launches, waits and CPU
      samples.
      <span class="keys"> Keys: arrows choose, Enter opens, F fits, W and S zoom, A and D pan.</span>
    </p>
  );
}
