// The details of what has a place in the timeline: an event, a gap or a step.

import { Link } from "../address";
import { at, NONE } from "../data";
import { change, counted, duration, instant, percent } from "../format";
import { Excerpt } from "../source";
import { leafOf, lineOf, nameOf, operatorOf, ranked } from "../stacks";
import {
  type Event,
  type Gap,
  isDetailed,
  launchOf,
  length,
  model,
  overlap,
  processTitle,
  type Span,
  type Step,
  selecting,
  showing,
  stepAddress,
  stepTitle,
} from "../timeline/model";
import { type Fact, Facts, FullName, Heading, NameLink, Ranking, Stack } from "./parts";

const KINDS: Record<Event["kind"], string> = {
  work: "One GPU operation",
  wait: "One wait for the GPU",
  call: "One call",
  sample: "One CPU sample",
  range: "One range",
};

function StepLink({ step }: { step: Step }) {
  return <Link to={{ show: stepAddress(step) }}>{stepTitle(step)}</Link>;
}

function Zoom({ span, text }: { span: Span; text: string }) {
  return (
    <Link class="button" to={showing(span, 0.1)}>
      {text}
    </Link>
  );
}

function when(it: Event | Gap): Fact[] {
  const steps = model().loops.flatMap((loop) => loop.steps);
  const around = steps.filter(
    (step) => step.process === it.process && step.start <= it.start && it.start < step.end,
  );
  return [
    ["Duration", length(it) > 0 && duration(length(it))],
    ["Start", instant(it.start, 1e3)],
    [
      "In",
      around.length > 0 &&
        around.flatMap((step, index) => [index ? ", " : "", <StepLink key={step.loop.index} step={step} />]),
    ],
    ["Process", processTitle(it.process)],
    ["GPU", model().devices[it.device]?.name],
  ];
}

export function EventDetail({ event }: { event: Event }) {
  const { kind, site, queued, stream, tid, size } = event;
  const hasStack = kind !== "range";
  const name = hasStack ? leafOf(site) : site;
  const facts: Fact[] = [
    [kind === "work" ? "Launched by" : "Called by", hasStack && <NameLink name={lineOf(site)} />],
    ["Operator", hasStack && operatorOf(site) !== NONE && <NameLink name={operatorOf(site)} />],
    ["Launch to start", queued !== NONE && duration(queued)],
    ["Size", model().texts[size]],
    ...when(event),
    ["Stream", stream !== NONE && String(stream)],
    ["Thread", tid !== NONE && String(tid)],
  ];
  return (
    <>
      <Heading kind={KINDS[kind]}>{nameOf(name).short}</Heading>
      <FullName name={name} />
      <div class="controls">
        <Zoom span={event} text="Zoom to it" />
        {queued > 0 && <Zoom span={{ start: launchOf(event), end: event.end }} text="Zoom to its launch" />}
        <Link class="button" to={{ show: `name:${name}` }}>
          All of this name
        </Link>
      </div>
      <Facts facts={facts} />
      {hasStack && (
        <>
          <Excerpt name={lineOf(site)} />
          <h3>Stack</h3>
          <Stack site={site} />
        </>
      )}
    </>
  );
}

export function GapDetail({ gap }: { gap: Gap }) {
  const [site] = at(gap.causes, 0);
  const by = (key: (site: number) => number) => gap.causes.map(([site, ns]) => [key(site), ns] as const);
  const [cause] = at(ranked(by(leafOf)), 0);
  const next = model().events.find(
    (it) => it.kind === "work" && it.device === gap.device && it.start === gap.end,
  );
  const endedBy = next && (
    <Link class="code" to={{ show: `event:${next.index}` }}>
      {nameOf(leafOf(next.site)).short}
    </Link>
  );
  return (
    <>
      <Heading kind="One gap">{nameOf(cause).short}</Heading>
      <p>{nameOf(cause).about}</p>
      <div class="controls">
        <Zoom span={gap} text="Zoom to it" />
        <Link
          class="button"
          to={{ view: "flame", type: "gpu-idle", zoom: undefined, show: `name:${lineOf(site)}` }}
        >
          Show in the flame graph
        </Link>
      </div>
      <Facts facts={[["Ended by", endedBy], ...when(gap)]} />
      <Ranking title="Causes" unit="nanoseconds" values={by(leafOf)} />
      <Ranking title="Lines" unit="nanoseconds" values={by(lineOf)} />
      <Excerpt name={lineOf(site)} />
      <h3>Heaviest stack</h3>
      <Stack site={site} />
    </>
  );
}

export function StepDetail({ step }: { step: Step }) {
  const { events, gaps } = model();
  const { typical, steps } = step.loop;
  const inside = <T extends Event | Gap>(list: T[]) =>
    list.filter((it) => it.process === step.process && overlap(it, step) > 0);
  const work = inside(events).flatMap((it) =>
    it.kind === "work" ? [[it.site, overlap(it, step)] as const] : [],
  );
  const idle = inside(gaps).flatMap((gap) =>
    gap.causes.map(([site, ns]) => [site, (ns * overlap(gap, step)) / length(gap)] as const),
  );
  const ranking = (title: string, values: typeof work, key: (site: number) => number) => (
    <Ranking title={title} unit="nanoseconds" values={values.map(([site, ns]) => [key(site), ns])} />
  );
  const neighbour = (by: number, text: string) => {
    const other = steps[step.index + by];
    const to = other?.process === step.process && { ...showing(other), show: stepAddress(other) };
    return (
      to && (
        <Link class="button" to={to}>
          {text}
        </Link>
      )
    );
  };
  const facts: Fact[] = [
    ["Duration", duration(length(step))],
    ["Against a typical one", step !== typical && change(length(typical), length(step))],
    ["GPU busy", `${duration(step.busy)} (${percent(Math.min(1, step.busy / length(step) || 0))})`],
    ["In collectives", step.collective > 0 && duration(step.collective)],
    ["Work", counted(step.operations, "operation")],
    ["Phase", step.phase],
    ["Start", instant(step.start, 1e6)],
    ["Process", processTitle(step.process)],
  ];
  return (
    <>
      <Heading kind={step === typical ? "A typical step" : "One step"}>{stepTitle(step)}</Heading>
      <div class="controls">
        <Zoom span={step} text="Show in the timeline" />
        {neighbour(-1, "Previous")}
        {neighbour(1, "Next")}
      </div>
      <Facts facts={facts} />
      {isDetailed(step.process, step) ? (
        <>
          {ranking("GPU time by line", work, lineOf)}
          {ranking("Idle time by line", idle, lineOf)}
          {ranking("Idle time by cause", idle, leafOf)}
          {ranking("Kernels and copies", work, leafOf)}
        </>
      ) : (
        <p class="warning">
          The page does not have all of this step's events. For those, run the report with{" "}
          <code>{selecting(step)}</code>.
        </p>
      )}
    </>
  );
}
