// The page's state is the part of its address after `#`. So each view can be linked to, and Back works.

import type { ComponentChildren } from "preact";
import { useEffect, useState } from "preact/hooks";

export type Address = Readonly<Record<string, string | undefined>>;
export type Changes = Record<string, string | number | undefined>;

const read = (): Address => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const listeners = new Set<(address: Address) => void>();
let current = read();

function refresh() {
  current = read();
  for (const listener of listeners) listener(current);
}
addEventListener("hashchange", refresh);

/** It always names the view, since a bare `#` would scroll to the top. */
function href(changes: Changes): string {
  const pairs = Object.entries<Changes[string]>({ view: "summary", ...current, ...changes });
  const set = pairs.filter(([, value]) => value !== undefined && value !== "");
  const query = new URLSearchParams(set.map(([key, value]) => [key, String(value)]));
  return `#${query.toString().replaceAll("%3A", ":")}`;
}

/** Moves to another address, from which Back returns. */
export function go(changes: Changes) {
  location.hash = href(changes);
  refresh();
}

/** Changes the address in place, as for each letter of a search. */
export function amend(changes: Changes) {
  location.replace(href(changes));
  refresh();
}

/** Calls `listener` now and after each change, until the result is called. */
export function follow(listener: (address: Address) => void): () => void {
  listeners.add(listener);
  listener(current);
  return () => listeners.delete(listener);
}

export function useAddress(): Address {
  const [, setAddress] = useState(current);
  useEffect(() => follow(setAddress), []);
  return current;
}

interface LinkProps {
  to: Changes;
  children: ComponentChildren;
  class?: string;
  title?: string;
  current?: boolean;
}

export function Link({ to, current, ...rest }: LinkProps) {
  useAddress();
  return <a href={href(to)} aria-current={current ? "page" : undefined} {...rest} />;
}

/** The numbers in `show=KIND:1:2`, if it is of this kind. */
export function shown(show: string | undefined, kind: string): number[] {
  const [found, ...numbers] = (show ?? "").split(":");
  return found === kind ? numbers.map(Number) : [];
}

interface ChoiceProps {
  label: string;
  /** Its key in the address. */
  name: string;
  /** A key that means nothing after another choice. */
  resets?: string;
  value: string;
  options: [value: string, text: string][];
}

/** A selector whose choice is a part of the address. */
export function Choice(props: ChoiceProps) {
  return (
    <select
      aria-label={props.label}
      autocomplete="off"
      value={props.value}
      onChange={(event) =>
        go({ [props.resets ?? props.name]: undefined, [props.name]: event.currentTarget.value })
      }
    >
      {props.options.map(([value, text]) => (
        <option key={value} value={value}>
          {text}
        </option>
      ))}
    </select>
  );
}
