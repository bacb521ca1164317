// The detail of a line, kernel, module or other name, over the whole selected time.

import { useMemo, useState } from "preact/hooks";
import { Link } from "../address";
import { at, data, type Finding, type Kind, NONE, type Profile } from "../data";
import { change, counted, format, percent, profileTitle } from "../format";
import { Excerpt } from "../source";
import { isOperation, leafOf, lineOf, Match, nameOf, operatorOf, profileOf, stackOf, total } from "../stacks";
import { bestPlace, length, showing, stepAddress, stepTitle, subjectStep } from "../timeline/model";
import { type Fact, Facts, FullName, Heading, NameLink, Ranking, Some, Stack } from "./parts";

const KINDS: Record<Kind, string> = {
  process: "Process",
  python: "Line",
  native: "Native code",
  marker: "Marker",
  module: "Module",
  gpu: "GPU operation",
  idle: "Cause of idle time",
  operator: "Operator",
  range: "Range",
};

const moduleOf = (site: number) => stackOf(site).findLast((name) => nameOf(name).kind === "module") ?? NONE;

/** A line's own figures are those of the tables. Other names have only those of all that is under them. */
function figures(name: number, match: Match): Fact[] {
  const sums = data.profiles.map((profile) => ({
    profile,
    all: total(profile, (site) => match.has(site)),
    own: total(profile, (site) => lineOf(site) === name),
  }));
  const isLine = sums.some(({ own }) => own > 0);
  const charged = (it: (typeof sums)[number]) => (isLine ? it.own : it.all);
  const facts = sums.map((sum): Fact => {
    const { profile, all } = sum;
    const amount = (value: number) => (profile.estimated ? "~" : "") + format(value, profile.unit);
    const calls = profile.sums.reduce(
      (count, [site, , calls]) => (match.has(site) ? count + calls : count),
      0,
    );
    const parts = [
      `${amount(charged(sum))} (${percent(charged(sum) / total(profile))})`,
      charged(sum) !== all && `${amount(all)} with what it calls`,
      charged(sum) === all && profile.type === "gpu-time" && counted(calls, "operation"),
    ];
    return [profileTitle(profile.type), all > 0 && parts.filter(Boolean).join(", ")];
  });
  if (data.compared) facts.push(["Change", change(charged(at(sums, 1)), charged(at(sums, 0)))]);
  const held = data.memory[name];
  return [...facts, ["Memory at the peak", held && format(held, "bytes")]];
}

/** A stack is drawn only once it is opened, since a kernel can have thousands. */
function StackEntry({ site, amount, isFirst }: { site: number; amount: string; isFirst: boolean }) {
  const [isOpen, setOpen] = useState(isFirst);
  return (
    <details open={isOpen} onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>
        {amount}: {nameOf(lineOf(site)).short} → {nameOf(leafOf(site)).short}
      </summary>
      {isOpen && <Stack site={site} />}
    </details>
  );
}

function Breakdown({ name, profile, match }: { name: number; profile: Profile; match: Match }) {
  const sums = profile.sums.filter(([site]) => match.has(site));
  const by = (title: string, key: (site: number) => number) => {
    const values = sums.map(([site, value]) => [key(site), value] as const);
    const isItself = values.every(([other]) => other === name);
    return isItself ? null : <Ranking title={title} unit={profile.unit} values={values} />;
  };
  const operation = (site: number) => (isOperation(leafOf(site)) ? leafOf(site) : NONE);
  if (profile.type === "gpu-idle") {
    return (
      <>
        {by("Idle time by cause", operation)}
        {by("Idle time by line", lineOf)}
      </>
    );
  }
  return (
    <>
      {by(isOperation(name) ? "Launched by" : "Lines", lineOf)}
      {by("Kernels and copies", operation)}
      {by("Operators", operatorOf)}
      {by("Modules", moduleOf)}
    </>
  );
}

function About({ name, finding }: { name: number; finding?: Finding }) {
  const match = useMemo(() => new Match([name]), [name]);
  const place = useMemo(() => bestPlace(match), [match]);
  const weight = (profile?: Profile) => (profile ? total(profile, (site) => match.has(site)) : 0);
  const [time, idle] = [profileOf("gpu-time"), profileOf("gpu-idle")];
  const present = data.profiles.filter(weight);
  // A finding about a line that mostly leaves the GPU idle leads to the idle time.
  const main = finding && weight(idle) > weight(time) ? idle : present[0];
  const stacks = main?.sums.filter(([site]) => match.has(site)).sort((a, b) => b[1] - a[1]) ?? [];
  const step = subjectStep(finding?.step);
  return (
    <>
      <div class="controls">
        {step && (
          <Link class="button" to={{ ...showing(step), show: stepAddress(step) }}>
            Go to {stepTitle(step)}
          </Link>
        )}
        {place && (
          <Link
            class="button"
            to={{
              ...showing(place, length(place) > 1e6 ? 0.5 : 3),
              at: `${"causes" in place ? "gap" : "event"}:${place.index}`,
            }}
          >
            Show in the timeline
          </Link>
        )}
        {main && (
          <Link class="button" to={{ view: "flame", type: main.type, zoom: undefined, search: undefined }}>
            Show in the flame graph
          </Link>
        )}
      </div>
      <Facts facts={figures(name, match)} />
      <Excerpt name={name} />
      {[...new Set([main, time, idle])].map(
        (profile) => profile && <Breakdown key={profile.type} name={name} profile={profile} match={match} />,
      )}
      {main && (
        <section aria-label="Stacks">
          <h3>Stacks ({profileTitle(main.type)})</h3>
          <Some
            items={stacks.map(([site, value], index) => (
              <StackEntry key={site} site={site} amount={format(value, main.unit)} isFirst={index === 0} />
            ))}
          />
        </section>
      )}
    </>
  );
}

export function NameDetail({ name }: { name: number }) {
  const { kind, short, about, own } = nameOf(name);
  return (
    <>
      <Heading kind={kind === "native" && own ? KINDS.python : KINDS[kind]}>{short}</Heading>
      {about ? <p>{about}</p> : <FullName name={name} />}
      <About name={name} />
    </>
  );
}

export function FindingDetail({ finding }: { finding: Finding }) {
  const { title, evidence, advice, line } = finding;
  const facts: Fact[] = [
    ["Line", line !== null && <NameLink name={line} />],
    ["Evidence", evidence],
    ["Fix", advice],
  ];
  return (
    <>
      <Heading kind="Finding">{title}</Heading>
      <Facts facts={facts} />
      {line !== null && <About name={line} finding={finding} />}
    </>
  );
}
