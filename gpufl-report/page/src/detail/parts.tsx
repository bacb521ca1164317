// The pieces that details are made of.

import type { ComponentChildren } from "preact";
import { useRef, useState } from "preact/hooks";
import { Link } from "../address";
import { colourOf } from "../colours";
import type { Unit } from "../data";
import { counted, format } from "../format";
import { frameFilter, fullName, isPython, nameOf, ranked, stackOf } from "../stacks";

const ROWS = 6;

export function NameLink({ name }: { name: number }) {
  return (
    <Link class="code" to={{ show: `name:${name}` }} title={fullName(name)}>
      {nameOf(name).short}
    </Link>
  );
}

export function Heading({ kind, children }: { kind: string; children: ComponentChildren }) {
  return (
    <h2>
      <small>{kind}</small>
      {children}
    </h2>
  );
}

export type Fact = [title: string, value: ComponentChildren];

/** It leaves out the facts that have no value. */
export function Facts({ facts }: { facts: Fact[] }) {
  const known = facts.filter(([, value]) => value);
  return (
    <dl>
      {known.flatMap(([title, value]) => [<dt key={title}>{title}</dt>, <dd key={`${title}:`}>{value}</dd>])}
    </dl>
  );
}

export function FullName({ name }: { name: number }) {
  const text = useRef<HTMLPreElement>(null);
  const [outcome, setOutcome] = useState("Copy");
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(fullName(name));
      setOutcome("Copied");
    } catch {
      // A notebook's frame may not use the clipboard.
      if (text.current) getSelection()?.selectAllChildren(text.current);
      setOutcome("Selected");
    }
  };
  return (
    <div class="full-name">
      <pre ref={text}>{fullName(name)}</pre>
      <button type="button" onClick={copy}>
        {outcome}
      </button>
    </div>
  );
}

/** The first items of a list, which opens to the rest. */
export function Some({ items }: { items: ComponentChildren[] }) {
  const [limit, setLimit] = useState(ROWS);
  return (
    <>
      {items.slice(0, limit)}
      {items.length > limit && (
        <button type="button" class="more" onClick={() => setLimit(limit * 10)}>
          … and {format(items.length - limit, "count")} more
        </button>
      )}
    </>
  );
}

/** Values summed by name, with the greatest first. */
export function Ranking(props: {
  title: string;
  unit: Unit;
  values: (readonly [name: number, value: number])[];
}) {
  const rows = ranked(props.values);
  if (!rows.length) return null;
  const whole = rows.reduce((sum, [, value]) => sum + value, 0);
  const items = rows.map(([name, value]) => (
    <div key={name} class="ranked" style={{ "--share": `${(100 * value) / whole}%` }}>
      <NameLink name={name} />
      <span>{format(value, props.unit)}</span>
    </div>
  ));
  return (
    <section aria-label={props.title}>
      <h3>{props.title}</h3>
      <Some items={items} />
    </section>
  );
}

function Frame({ name }: { name: number }) {
  return (
    <div class="frame" style={{ borderColor: colourOf(name) }}>
      <NameLink name={name} />
    </div>
  );
}

/** From leaf to root. Each run of frames that are not the user's is folded. */
export function Stack({ site }: { site: number }) {
  const stack = stackOf(site).reverse();
  const shows = frameFilter("own", isPython(site));
  const runs: number[][] = [];
  stack.forEach((name, index) => {
    const before = stack[index - 1];
    if (index > 1 && before !== undefined && !shows(name) && !shows(before)) runs.at(-1)?.push(name);
    else runs.push([name]);
  });
  const frames = (run: number[]) => run.map((name) => <Frame key={name} name={name} />);
  const fold = (run: number[]) => (
    <details>
      <summary>{counted(run.length, "frame")}</summary>
      {frames(run)}
    </details>
  );
  return <div class="stack">{runs.map((run) => (run.length > 1 ? fold(run) : frames(run)))}</div>;
}
